"""What a GPU does with half precision. Also run on the oldest supported torch."""

import copy
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from amptune.diagnosis.dropout import SameDropout
from amptune.diagnosis.trace.meter import Meter
from amptune.emulation import policy
from amptune.emulation.backend import Backend
from amptune.emulation.scaler import EmulatedScaler
from amptune.formats.modes import MODES
from amptune.runtime.compat import OperatorMode, operator_name
from tests.conftest import python

BACKEND = Backend(torch.device("cpu"))
HALF = torch.float16


@contextmanager
def running(mode="fp16"):
    policy.install()
    with BACKEND.arithmetic(MODES[mode]), BACKEND.autocast(MODES[mode]):
        yield


def half(*values):
    return torch.tensor(values, dtype=HALF)


def test_products_accumulate_in_fp32_and_round_once():
    with running():
        assert (torch.ones(1, 4096) @ torch.ones(4096, 1)).item() == 4096  # a half accumulator stops at 2048
        assert (torch.full((1, 4096), 20.0) @ torch.ones(4096, 1)).isinf()
        assert half(60000, 60000).sum().item() == 120000
        assert half(60000, 60000).mean().item() == 60000


def test_promotion():
    with running():
        assert (half(1) * torch.tensor(2.0)).dtype == HALF
        assert (half(1)[0] * torch.tensor(2.0)).dtype == torch.float32
        assert (half(1) * torch.tensor([2.0])).dtype == torch.float32
        assert (half(0.001) * 1e5).isfinite()  # a Python number stays in fp32
        assert (half(0) + torch.tensor([2049])).item() == 2048  # a tensor is converted first
        assert (half(0) + 1e-12).item() == 0


def test_in_place_operators_write_through_views():
    with running():
        values = half(1, 2, 3)
        assert values[1:].mul_(40000).dtype == HALF
        assert values.tolist() == [1, float("inf"), float("inf")]


def test_batch_norm_keeps_fp32_statistics():
    norm, x = nn.BatchNorm1d(3), (torch.randn(8, 3) * 1000).half()
    reference = copy.deepcopy(norm)
    reference(x.float()).pow(3).sum().backward()
    with running():
        out = norm(x)
        out.float().pow(3).sum().backward()
    assert out.dtype == HALF
    assert torch.equal(norm.running_var, reference.running_var)
    assert torch.allclose(norm.bias.grad, reference.bias.grad, rtol=1e-2)


def test_random_draws_are_fp32s_rounded():
    torch.manual_seed(0)
    reference = torch.randn(100), F.dropout(torch.ones(100)) > 0
    torch.manual_seed(0)
    with running():
        assert torch.equal(torch.randn(100, dtype=HALF), reference[0].half())
        assert torch.equal(F.dropout(torch.ones(100, dtype=HALF)) > 0, reference[1])


@pytest.mark.parametrize(
    "refused",
    [
        lambda: half(1).masked_fill(torch.tensor([True]), -1e9),
        lambda: F.binary_cross_entropy(torch.tensor([0.5]), torch.tensor([1.0])),
        lambda: torch.autocast("cuda", enabled=False)(torch.mm)(half(1)[None], torch.ones(1, 1)),
        lambda: torch.autocast("cuda", enabled=False)(F.conv1d)(half(1)[None, None], torch.ones(1, 1, 1)),
        lambda: half(1).index_put_((torch.tensor([0]),), torch.ones(1)),
        lambda: torch.linalg.inv(half(1)[None]),
    ],
)
def test_what_cuda_refuses_raises(refused):
    with running(), pytest.raises(RuntimeError):
        refused()


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_the_users_own_autocast_blocks_are_honoured(device):
    x = torch.ones(2, 2)
    with running("bf16"):
        with torch.autocast(device, enabled=False):
            assert (x @ x).dtype == torch.float32
            assert not torch.is_autocast_enabled()
            with torch.autocast(device):
                assert (x @ x).dtype == torch.bfloat16
        assert (x @ x).dtype == torch.bfloat16
    assert (x @ x).dtype == torch.float32


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_custom_fwd_casts_its_inputs():
    class Square(torch.autograd.Function):
        @staticmethod
        @torch.cuda.amp.custom_fwd(cast_inputs=torch.float32)
        def forward(ctx, x):
            return x * x

    with running():
        assert Square.apply(half(1000)).item() == 1e6


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_recomputes_in_the_same_precision(reentrant):
    block, grads = nn.Sequential(nn.Linear(8, 8), nn.Softmax(1), nn.Linear(8, 8)), []
    for run in (block, lambda x: checkpoint(block, x, use_reentrant=reentrant)):
        x = torch.linspace(-1, 1, 16).view(2, 8).requires_grad_()
        policy.install()
        with BACKEND.arithmetic(MODES["fp16"]):
            with BACKEND.autocast(MODES["fp16"]):
                loss = run(x).pow(2).sum()
            loss.backward()
        grads.append(x.grad)
    assert torch.equal(*grads)


def test_fp32_turns_tf32_off_and_puts_it_back():
    with BACKEND.arithmetic(MODES["fp32"]):
        assert not torch.backends.cudnn.allow_tf32
    with BACKEND.arithmetic(MODES["tf32"]):
        assert torch.backends.cuda.matmul.allow_tf32
    assert torch.backends.cudnn.allow_tf32 and not torch.backends.cuda.matmul.allow_tf32


def test_tf32_can_be_set_after_the_user_has_set_it_their_way():
    """From torch 2.9 there are two interfaces, and mixing them raises. The setting is global, hence the process."""
    code = """
import torch
from amptune.runtime.tf32 import tf32
matmul, new = torch.backends.cuda.matmul, hasattr(torch.backends, "fp32_precision")
exec("torch.backends.fp32_precision = 'tf32'" if new else "matmul.allow_tf32 = True")
is_on = lambda: matmul.fp32_precision == "tf32" if new else matmul.allow_tf32
with tf32(False):
    print(is_on())
print(is_on())
"""
    assert python(code).split() == ["False", "True"]


def test_probes_on_cuda_draw_dropout_in_fp32_and_none_in_attention():
    class Kernels(OperatorMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            calls[operator_name(func)] = args
            return func(*args, **(kwargs or {}))

    calls, x = {}, torch.ones(1, 2, 8, 8)
    name = "_scaled_dot_product_flash_attention" + "_for_cpu" * (torch.__version__ >= "2.3")
    with Kernels(), SameDropout():
        dropped, mask = torch.native_dropout(x.half(), 0.5, True)
        attended = getattr(torch.ops.aten, name)(x, x, x, 0.5, True)[0]
    assert calls["native_dropout"][0].dtype == torch.float32
    assert dropped.dtype == HALF and torch.equal(dropped, 2 * mask.half())
    assert torch.allclose(attended, x)


def test_the_scaler_skips_backs_off_and_grows():
    weight = nn.Parameter(torch.zeros(1))
    optimizer, scaler, seen = torch.optim.SGD([weight], 1.0), EmulatedScaler(8.0, growth_interval=2), []
    for slope in (float("inf"), 1.0, 1.0):
        optimizer.zero_grad()
        scaler.scale(weight.sum() * slope).backward()
        scaler.step(optimizer)
        scaler.update()
        seen.append((weight.item(), scaler.get_scale()))
    assert seen == [(0, 4), (-1, 4), (-2, 8)]


def test_the_meter_counts_flops_by_dtype_and_live_memory():
    x = torch.ones(64, 64)
    with running(), Meter() as meter:
        for _ in range(30):
            x @ x
        with torch.autocast("cuda", enabled=False):
            for _ in range(10):
                x @ x
    assert meter.half_share == 0.75
    assert x.nbytes <= meter.peak_bytes <= 3 * x.nbytes


@pytest.mark.parametrize(("dtype", "stuck"), [(torch.float16, 2048), (torch.bfloat16, 256)])
def test_atomic_sums_round_after_every_term(dtype, stuck):
    ones, owner = torch.ones(3000, 2, dtype=dtype), (torch.arange(3000) < 10).long()
    index, zeros = owner[:, None].expand(-1, 2), torch.zeros(2, 2, dtype=dtype)
    table = zeros.clone().requires_grad_()
    with running():
        table.index_select(0, owner).backward(ones)
        sums = [zeros.index_add(0, owner, ones), zeros.clone().scatter_add_(0, index, ones), table.grad]
        sums.append((zeros + 5).scatter_reduce(0, index, ones, "sum", include_self=False))
    assert all(total.tolist() == [[stuck] * 2, [10] * 2] for total in sums)
