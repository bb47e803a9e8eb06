import copy
import inspect
import os
import pickle
import threading
from collections import namedtuple
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn

import amptune
from amptune.runtime import regions, tf32
from tests.conftest import python
from tests.emulation.test_emulation import running

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Boxes:
    corners: torch.Tensor


def square(x, power=2, *, offset=0):
    return x.mul(x) + offset if power == 2 else x


def dtypes_inside(nested, results):
    results.append("seen")
    return nested["pairs"][0].left.corners.dtype, nested["pairs"][0].right.dtype


def double_in_place(x):
    x.mul_(2)


def whole_loss(model, x):
    out = model(x)
    return out.dtype, (out @ out.T).dtype


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) for _ in range(2))
        self.square = square  # held from before any region

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


HERE = __name__
X = torch.ones(2, 4)


@pytest.fixture
def net():
    yield (model := Net())
    regions.remove(model)


def test_a_module_region_upcasts_and_does_not_cast_back(net):
    keys = list(net.state_dict())
    assert amptune.apply(net, [{"module": "blocks.*.1"}]) is net
    with running():
        assert net.blocks[0][0](X).dtype == torch.float16
        assert net(X).dtype == torch.float32
    assert list(net.state_dict()) == keys
    assert list(inspect.signature(net.blocks[0][1].forward).parameters) == ["input"]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_keeps_its_regions_and_uses_its_own_weights(net, duplicate):
    twin = duplicate(amptune.apply(net, [{"module": "blocks.1.1"}]))
    for parameter in twin.parameters():
        nn.init.zeros_(parameter)
    with running():
        assert twin(X).dtype == torch.float32
        assert not twin(X).any() and net(X).any()


def test_a_function_region_reaches_references_taken_earlier(net):
    amptune.apply(net, [{"function": f"{HERE}.square"}])
    with running():
        assert net.square(torch.tensor([1000.0]).half(), offset=1).item() == 1_000_001
    assert list(inspect.signature(square).parameters) == ["x", "power", "offset"]
    regions.remove(net)
    with running():
        assert net.square(torch.tensor([1000.0]).half()).isinf()


def test_function_regions_follow_a_pickle_into_another_process(net, tmp_path):
    (tmp_path / "net.pkl").write_bytes(pickle.dumps(amptune.apply(net, [{"function": f"{HERE}.square"}])))
    code = "import pickle, sys, torch; print(pickle.load(open(sys.argv[1], 'rb')).square(torch.ones(1).half()).dtype)"
    assert python(code, tmp_path / "net.pkl", cwd=Path(__file__).parents[2]) == "torch.float32"


def test_a_script_that_runs_as_main_is_found_and_little_is_imported(tmp_path):
    (tmp_path / "train.py").write_text(
        "import sys, torch, amptune\ndef loss(x): return x\n"
        "amptune.apply(torch.nn.ReLU(), [{'function': 'train.loss'}]); amptune.Guard\n"
        "print(loss(torch.ones(1).half()).dtype, {'optuna', 'pandas', 'pydantic', 'scipy'} & set(sys.modules))"
    )
    assert (
        python("import runpy; runpy.run_path('train.py', run_name='__main__')", cwd=tmp_path) == "torch.float32 set()"
    )


def test_containers_are_upcast_for_the_call_and_keep_what_it_adds(net):
    amptune.apply(net, [{"function": f"{HERE}.dtypes_inside"}, {"function": f"{HERE}.double_in_place"}])
    x, results = X.half(), []
    nested = {"pairs": [Pair(Boxes(x), x)]}
    assert dtypes_inside(nested, results) == (torch.float32, torch.float32)
    assert nested["pairs"][0].left.corners is x and results == ["seen"]
    double_in_place(x)
    assert x[0, 0] == 2


def test_body_only_leaves_the_model_in_half(net):
    amptune.apply(net, [{"function": f"{HERE}.whole_loss", "body_only": True}])
    inner = []
    net.blocks[1].register_forward_hook(lambda module, args, out: inner.append(out.dtype))
    with running():
        assert whole_loss(net, X) == (torch.float32, torch.float32)
        assert (X @ X.T).dtype == torch.float16
    assert inner == [torch.float16]


# torch 2.1 can deadlock if a wrapper is freed while gloo's thread still clears up after the backward pass.
KEPT_ALIVE = []


def test_regions_hold_under_ddp(net, tmp_path, monkeypatch):
    monkeypatch.setitem(os.environ, "GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/meet", rank=0, world_size=1)
    try:
        wrapped = amptune.apply(nn.parallel.DistributedDataParallel(net), [{"module": "blocks.1.1"}])
        KEPT_ALIVE.append(wrapped)
        with running():
            out = wrapped(X)
            out.sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert out.dtype == torch.float32 and net.blocks[0][0].weight.grad.any()


def test_regions_hold_under_compile(tmp_path):
    (tmp_path / "lib.py").write_text("def project(x): return x @ x.T")
    code = (
        "import torch, amptune, lib; net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))\n"
        "amptune.apply(net, [{'module': '1'}, {'function': 'lib.project'}])\n"
        "run = torch.compile(lambda x: (net(x), lib.project(net[0](x))), backend='eager')\n"
        "with torch.autocast('cpu'): print(*(out.dtype for out in run(torch.ones(2, 4))))"
    )
    assert python(code, cwd=tmp_path) == "torch.float32 torch.float32"


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"module": "block.0"}, "did you mean 'blocks.0'"),
        ({"module": "*.*.*.*"}, "matches nothing"),
        ({"module": "blocks"}, "never called"),
        ({"function": f"{HERE}.sqare"}, "did you mean 'square'"),
        ({"function": "no_such_package.f"}, "no module named"),
        ({"function": f"{HERE}.Net"}, "not a Python function"),
    ],
)
def test_an_entry_that_matches_nothing_is_an_error_and_changes_nothing(net, entry, message):
    with pytest.raises(amptune.AmptuneError, match=message):
        amptune.apply(net, [{"module": "blocks.1"}, entry])
    assert "forward" not in vars(net.blocks[1])


def through(layer, x):
    return layer(x.softmax(-1))


class HalfModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.inner, self.last = (
            nn.Linear(4, 4),
            nn.BatchNorm1d(4),
            nn.Linear(4, 4),
            nn.Linear(4, 2),
        )

    def forward(self, x):
        return self.last(through(self.inner, self.norm(self.first(x))))


@pytest.mark.parametrize("cast_first", [True, False])
@pytest.mark.parametrize("entry", [{"module": "first"}, {"module": "norm"}, {"function": f"{__name__}.through"}])
def test_regions_work_on_half_weights(entry, cast_first):
    model = HalfModel().to(torch.bfloat16 if cast_first else torch.float32)
    keys, seen = list(model.state_dict()), []
    original = amptune.apply(model, [entry]).to(torch.bfloat16)
    try:
        for model in (original, copy.deepcopy(original), pickle.loads(pickle.dumps(original))):
            with getattr(model, entry.get("module", "inner")).register_forward_hook(
                lambda *call: seen.append(call[2].dtype)
            ):
                model(torch.randn(8, 4).bfloat16()).float().square().sum().backward()
            assert all(p.dtype == p.grad.dtype == torch.bfloat16 for p in model.parameters())
            assert model.norm.running_mean.any() and list(model.state_dict()) == keys
    finally:
        regions.remove(original)
    assert seen == [torch.float32] * 3
    assert not original.last._forward_pre_hooks


def tf32_flags():
    return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32


class Watched(nn.Conv1d):
    def forward(self, x):
        out = super().forward(x)
        self.seen, self.node = [tf32_flags()], out.grad_fn
        return {"out": out.relu()}


def test_tf32_is_off_inside_a_region_in_both_passes(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)  # without CUDA the backward pass is left alone
    model = amptune.apply(nn.Sequential(*(Watched(2, 2, 1) for _ in range(3))), [{"module": "1"}])
    with tf32.tf32(True):
        x = X[None]
        for layer in model:
            x = layer(x)["out"]
            layer.node.register_prehook(lambda gradients, seen=layer.seen: seen.append(tf32_flags()))
        x.sum().backward()
        assert [layer.seen for layer in model] == [[(on, on)] * 2 for on in (True, False, True)]
        with pytest.raises(RuntimeError):
            model[1](torch.ones(1, 3, 3))
        assert tf32_flags() == (True, True)


def test_tf32_stays_off_until_the_last_thread_leaves_its_region():
    first_in, second_in, seen = threading.Event(), threading.Event(), []

    class Waits(nn.Module):
        def forward(self, reached, wait):
            reached.set()
            wait()
            seen.append(tf32_flags())

    model = amptune.apply(nn.Sequential(Waits()), [{"module": "0"}])
    with tf32.tf32(True):
        (first := threading.Thread(target=model[0], args=(first_in, second_in.wait))).start()
        first_in.wait()
        model[0](second_in, first.join)
        assert seen == [(False, False)] * 2 and tf32_flags() == (True, True)


def test_a_region_compiles_whole_and_survives_a_graph_break():
    code = """
import torch, amptune
class Breaks(torch.nn.Linear):
    def forward(self, x):
        torch._dynamo.graph_break()
        return super().forward(x)
for layer in (torch.nn.Linear, Breaks):
    net = amptune.apply(torch.nn.Sequential(torch.nn.Linear(4, 4), layer(4, 4)), [{"module": "1"}])
    run = torch.compile(net, backend="eager", fullgraph=layer is not Breaks and torch.__version__ >= "2.10")
    with torch.autocast("cpu"):
        print(run(torch.ones(2, 4)).dtype, torch.backends.cudnn.allow_tf32)
"""
    assert python(code).split() == ["torch.float32", "True"] * 2


def replica_of(model, monkeypatch):
    """By DataParallel's own code, with zeros in place of the weights that it would send to another card."""
    replication = inspect.getmodule(nn.parallel.replicate)
    monkeypatch.setattr(replication, "_broadcast_coalesced_reshape", lambda sent, *_, **__: [[t * 0 for t in sent]])
    return nn.parallel.replicate(model, [0])[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_data_parallel_replica_runs_its_own_weights(net, dtype, duplicate, monkeypatch):
    model = duplicate(amptune.apply(net.to(dtype), [{"module": "blocks.*.1"}]))
    out = replica_of(model, monkeypatch)(X.to(dtype))
    assert out.dtype == torch.float32 and not out.any() and model(X.to(dtype)).any()


def test_a_model_pickled_without_the_replica_hook_gains_it(net, monkeypatch):
    del amptune.apply(net, [{"module": "blocks.1.1"}]).blocks[1][1]._replicate_for_data_parallel
    assert not replica_of(pickle.loads(pickle.dumps(net)), monkeypatch)(X).any()


def test_a_region_that_casts_back_gives_the_type_of_its_inputs():
    model = nn.Sequential(nn.Linear(2, 2)).half()
    amptune.apply(model, [{"module": "0", "cast_back": True}])
    assert model(torch.ones(2).half()).dtype == torch.float16 and model(torch.ones(2)).dtype == torch.float32
