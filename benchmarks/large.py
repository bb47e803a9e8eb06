"""Peak memory where the weights take it, over the plain run's: `python -m benchmarks.large [adam|lora] [SHARE]`.

`adam` trains 100 million weights in fp16 autocast. `lora` trains adapters on a frozen bf16 base of 250 million.
SHARE scales the model. The plain run is the same script with the emulation alone, in a process of its own. Its
allocator gives each freed tensor back at once, so that the plain run is as small as it can be.
"""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

SCRIPT = """
import torch
from torch import nn
from torch.nn import functional as F

LORA, LAYERS, WIDTH = {lora}, {layers}, 1024


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        dtype = torch.bfloat16 if LORA else torch.float32
        self.norm, self.base = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH, dtype=dtype).requires_grad_(not LORA)
        self.adapter = nn.Sequential(nn.Linear(WIDTH, 4, bias=False), nn.Linear(4, WIDTH, bias=False)) if LORA else None

    def forward(self, x):
        h = self.norm(x)
        return x + 0.1 * F.gelu(self.base(h) + (self.adapter(h) if LORA else 0))


torch.manual_seed(0)
X = torch.randn(64, WIDTH)
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(X, X[:, :10].argmax(1)), 8, shuffle=True)
model = nn.Sequential(*(Layer() for _ in range(LAYERS)), nn.Linear(WIDTH, 10)).cuda()
optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], 1e-4)
scaler = torch.amp.GradScaler(enabled=not LORA)
for epoch in range({epochs}):
    for x, y in loader:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16 if LORA else torch.float16):
            loss = F.cross_entropy(model(x.cuda()), y.cuda())
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
"""
EMULATED = """
from amptune.emulation import arithmetic, devices, policy
from amptune.training.script.replay.scalers import emulate_scalers

policy.install()
devices.pretend_gpus(1, lambda: None)
emulate_scalers(lambda scaler: None, True)
arithmetic.HalfArithmetic().__enter__()
"""
SPEC = "workload: {kind: script, command: python train.py}\nbudget: {steps: 8, scan_seconds: 5}\n"
LAYERS = {"adam": 96, "lora": 238}
MB = 2**10


def descendants(pid: int) -> list[int]:
    children = [
        int(child) for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split()
    ]
    return [pid, *(inner for child in children for inner in descendants(child))]


def kilobytes(pid: int, file: str, key: str) -> int:
    lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
    return next((int(line.split()[1]) for line in lines if line.startswith(key)), 0)


def peaks(command: list[str], folder: Path, **variables: str) -> tuple[float, float]:
    """In MB: the highest peak of any process, and of the sum over all, in which a shared page counts once."""
    largest = total = 0
    with (folder / "output").open("w") as output:
        process = subprocess.Popen(
            [sys.executable, *command], cwd=folder, env=os.environ | variables, stdout=output, stderr=output
        )
        while process.poll() is None:
            with suppress(OSError):  # one has just ended
                pids = descendants(process.pid)
                largest = max(largest, *(kilobytes(pid, "status", "VmHWM") for pid in pids))
                total = max(total, sum(kilobytes(pid, "smaps_rollup", "Pss:") for pid in pids))
            time.sleep(0.1)
    if process.returncode:
        sys.exit((folder / "output").read_text())
    return largest / MB, total / MB


def main(kind: str, share: str = "1") -> None:
    with TemporaryDirectory() as name:
        folder, sizes = Path(name), {"lora": kind == "lora", "layers": round(LAYERS[kind] * float(share))}
        (folder / "plain.py").write_text(SCRIPT.format(**sizes, epochs=1))
        (folder / "train.py").write_text(SCRIPT.format(**sizes, epochs=10))
        (folder / "base.yaml").write_text(SPEC)
        plain = peaks(["-c", EMULATED + "import plain"], folder, MALLOC_MMAP_THRESHOLD_="65536")[0]
        print(f"RESULT {kind} x{share}: the plain run takes {plain:.0f} MB", flush=True)
        for verb in (["diagnose", "--quick"], ["search"]):
            largest, total = peaks(["-m", "amptune", *verb, "base.yaml"], folder)
            ratios = f"largest process {largest / plain:.2f}, all together {total / plain:.2f}"
            print(f"RESULT {kind} x{share}: {' '.join(verb)}: {ratios}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
