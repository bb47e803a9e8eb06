"""A stand-in GPU: a CPU build of torch gets one "cuda" device, whose tensors live in host memory.

docs/architecture.md says what is real on it. It is no evidence about a real GPU, and is never shipped.
"""

import hashlib
import os
import subprocess
import tempfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent


@cache
def library():
    """Compiled once for each torch, in about 15 seconds."""
    torch, source = Path(find_spec("torch").origin).resolve().parent, HERE / "device.cpp"
    name = hashlib.sha256(bytes(torch) + (torch / "version.py").read_bytes() + source.read_bytes()).hexdigest()[:16]
    built = HERE.parents[1] / "build" / f"standin-{name}.so"
    if not built.exists():
        built.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=built.parent) as scratch:
            output = Path(scratch, built.name)
            compiler = ["g++", "-std=c++20", "-O1", "-shared", "-fPIC", source, "-o", output, f"-I{torch}/include"]
            subprocess.run([*compiler, f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"], check=True)
            output.replace(built)
    return built


def environment():
    """In it every Python process has the device."""
    paths = filter(None, [str(HERE / "site"), os.environ.get("PYTHONPATH")])
    return {
        **os.environ,
        "STANDIN_LIBRARY": str(library()),
        "PYTHONPATH": os.pathsep.join(paths),
        "CUDA_VISIBLE_DEVICES": "0",
    }
