"""The cure as a change of the source."""

import ast
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import amptune
from amptune.fixes import options
from amptune.fixes.diffs import unified
from amptune.fixes.options import Halves, Place
from amptune.fixes.source import Source
from amptune.study.patches import FIX_FILE
from tests.corpus.cases import FOLDER, write_spec

pytestmark = pytest.mark.slow

# Each defines `f(x)`. `torch` itself is not imported.
AWKWARD = [
    "@functools.lru_cache\ndef f(x):\n    'é'\n    y = x * x  # size\n    return y / x.new_tensor(3)\n",
    "f = lambda x, k=2: (lambda y: y * k)(x) + x.to(x.dtype)\n",
    "def f(x):\n    return (x\n        # between\n        .relu()\n        * zeros_like(\n            x,\n        ).add(x[0],\n  alpha=2)\n    )\n",
    "def f(x):\n    if x.sum() > 1e9: return x - 1\n    elif x.dim():\n        for _ in x:\n            x = x * \\\n              x\n            return x\n    return None\n",
    "y = ones(3) * 2; z = y @ y\nif z: y = y + z\ndef f(x): return x * y",
    "def f(x):\n    global n\n    def g():\n        yield x * 2\n    n = out = x.clone(); out[0] = x[1]; out.add_(x)\n    text = '''a\n    b''' + f'{x.dim()}'\n    return [v * out for v in g()][0] * len(text)\n",
    "class A:\n    def g(self, *x): return x[0]\nclass B(A):\n    __k = 2\n    def g(self, x):\n        try:\n            with open(os.devnull) as _:\n                return super().g(*[x]) * self.__k if (w := x.abs()).dim() else w\n        finally:\n            del x\nf = B().g\n",
]
HEADER = "import functools, os\nfrom torch import ones, zeros_like\n"


class AllFloats(Halves):
    """As if each fp32 tensor had been half."""

    def __contains__(self, node):
        return self._types.get(node) == {torch.float32}


def result_of(data):
    scope = {}
    exec(compile(data, "awkward.py", "exec"), scope)
    return scope["f"](torch.tensor([0.1, 0.7, -2.3]))


@settings(max_examples=60)
@given(
    st.sampled_from(AWKWARD),
    st.sampled_from(["    ", "\t"]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "latin-1"]),
    st.data(),
)
def test_edits_of_awkward_source_compile_apply_and_leave_fp32_as_it_was(
    tmp_path_factory, body, indent, end, encoding, data
):
    text = "# coding: latin-1\n" * (encoding == "latin-1") + HEADER + body
    before = text.replace("    ", indent).replace("\n", end).encode(encoding)
    source, halves = Source("awkward.py", before), AllFloats()
    places = [Place(source, node) for node in source.parents if node is source.statement_at(source.span(node)[1])]
    halves.watch(places, lambda watching: result_of(source.edited(watching)))
    possible = [e for p in places for e in (*options.casts(p, halves), *options.block(p), *options.calls(p, halves))]
    edits = data.draw(st.lists(st.sampled_from(possible), min_size=1, unique=True))
    comment = source.edit(source.statement_of(source.node(edits[0])), "before", "# why")

    after = source.edited([comment, *edits])
    assert torch.equal(result_of(after), result_of(before))
    assert ast.dump(ast.parse(after)) != ast.dump(ast.parse(before))
    assert after.count(b"\r") == after.count(b"\n") * (end == "\r\n") and (indent == "\t") >= (b"\t" in after)
    assert all((kept in after.decode(encoding)) == (kept in text) for kept in ("'é'", "  # size", "# between"))
    assert after.startswith(before[:8]) and b"# why" in after

    file = (folder := tmp_path_factory.mktemp("tree")) / 'my "modèle".py'
    file.write_bytes(before)
    subprocess.run(
        ["git", "apply"],
        input=b"".join(unified(Path(file.name), before, after)),
        cwd=folder,
        check=True,
        capture_output=True,
    )
    assert file.read_bytes() == after


@pytest.fixture
def patched(tmp_path, launcher):
    """Search a copy of the corpus that is in `home`."""

    def run(factory, home="repository/src", **base):
        shutil.copytree(FOLDER, tmp_path / home, dirs_exist_ok=True)
        spec = write_spec(tmp_path, f"{tmp_path / home}/{factory}", base, {"patch": True, "steps": 5})
        return spec, amptune.search(spec, tmp_path / "study", launcher=launcher)

    return run


@pytest.mark.parametrize(
    ("factory", "status", "added"),
    [
        ("overflowing:silent_normaliser", "stable", "new_tensor(len(labels), dtype=torch.float32)"),
        ("overflowing:mask_constant", "stable", "torch.finfo(tokens.dtype).min"),
        ("overflowing:attention_scores", "stable", 'with torch.autocast("cuda", enabled=False):'),
        ("hidden:written_cast", "unstable", "stored = (x.float() * self.gain)\n"),
    ],
)
def test_git_applies_the_patch_and_no_allowlist_is_then_needed(patched, tmp_path, launcher, factory, status, added):
    subprocess.run(["git", "init", "-q", root := tmp_path / "repository"], check=True)
    spec, result = patched(factory)
    (patch,) = result.patches
    assert (result.status, patch.root) == (status, "../repository") and added in patch.text and patch.changed_lines <= 3
    assert (status == "unstable") == result.summary.startswith("stable only with fix.patch")
    file = f"{factory.partition(':')[0]}.py"
    assert (root / "src" / file).read_bytes() == (FOLDER / file).read_bytes()
    assert 'class="added"' in (tmp_path / "study/report.html").read_text()

    subprocess.run(["git", "apply", tmp_path / "study" / FIX_FILE], cwd=root, check=True)
    assert amptune.diagnose(spec, launcher=launcher).status == "stable"


def test_an_edit_is_left_out_once_a_later_one_does_its_work_too(patched):
    _, result = patched("overflowing:sum_then_projection")
    (patch,) = result.patches
    assert len(result.config.fp32) == 2 and patch.text.count("# In fp16 this overflows.") == 1
    assert "+        doubled" not in patch.text


def test_a_search_that_resumes_keeps_its_patch_and_tests_nothing_again(patched, tmp_path):
    _, first = patched("overflowing:silent_normaliser")
    shutil.rmtree(tmp_path / "study/jobs/patch")
    _, again = patched("overflowing:silent_normaliser")
    assert again.patches == first.patches and not (tmp_path / "study/jobs/patch").exists()
    assert (tmp_path / "study" / FIX_FILE).read_bytes() == first.patches[0].data


def test_where_no_line_can_be_changed_the_allowlist_stands(patched, tmp_path):
    _, result = patched("overflowing:raw_pixels")
    assert (result.status, result.patches) == ("stable", ()) and "the allowlist stands" in result.no_patch
    assert result.config.fp32 and not (tmp_path / "study" / FIX_FILE).exists()
