"""Where a real GPU differs from the emulation, as far as the stand-in can show it."""

import os
from contextlib import closing

import pytest

import amptune
from amptune.jobs.launchers.local import LocalLauncher
from amptune.report.wording import backend_line
from tests import standin
from tests.corpus.cases import CASES
from tests.training.scripts import PLAIN_STEP, STEP, blamed, usual, write

pytestmark = pytest.mark.standin

KERNELS = """
def only(*types):
    def check(tensor):
        if tensor.dtype not in types:
            raise RuntimeError("this kernel takes only half types")
    return check

def plain(h):
    only(torch.float16, torch.bfloat16)(h)
    return h.tanh()

class Compiled(torch.autograd.Function):
    '''As a C extension does, it fills its result behind the dispatcher.'''
    @staticmethod
    def forward(ctx, h, gain):
        TAKES(h)
        out = torch.empty_like(h)  # kernel
        with torch._C._DisableTorchDispatch():
            out.copy_(h * gain)
        ctx.gain = gain
        return out

    @staticmethod
    def backward(ctx, grad):
        TAKES(grad)
        return grad * ctx.gain, None

class Calls(nn.Module):
    def __init__(self, kernel):
        super().__init__()
        self.kernel = kernel

    def forward(self, h):
        return self.kernel(h)
"""
BOTH, FP16 = "torch.float16, torch.bfloat16", "torch.float16"


def with_kernel(call, takes=BOTH, then="nn.Identity()"):
    before = f"{KERNELS}TAKES = only({takes})\nmodel.part = nn.Sequential(Calls({call}), {then})"
    return usual(STEP.replace("model(x), y)", "model(x), y) * 1e-3"), before=before)


@pytest.fixture
def diagnose(tmp_path, device):
    return lambda source, on=device: amptune.diagnose(write(tmp_path, source, steps=3), launcher=on)


@pytest.mark.parametrize(
    ("call", "takes", "listed"),
    [("plain", BOTH, "train.plain loses"), ("lambda h: Compiled.apply(h, 1)", FP16, "run it in float16")],
)
def test_the_twin_rounds_around_a_kernel_that_refuses_fp32(diagnose, call, takes, listed):
    result = diagnose(with_kernel(call, takes))
    assert result.status == "stable" and any(listed in note for note in result.untested)
    assert result.evidence.gradient_error < 0.05


def test_and_stays_fp32_elsewhere_also_in_the_emulation(diagnose, launcher):
    assert blamed(diagnose(with_kernel("plain", then="Areas()"), on=launcher)) == {("overflow", "areas")}


def test_an_inf_that_a_compiled_kernel_makes_is_put_down_to_it(diagnose):
    result = diagnose(with_kernel("lambda h: Compiled.apply(h, 1e6) / 1e6"))
    assert blamed(result) == {("overflow", "kernel")} and "a compiled kernel" in result.findings[0].message


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_fault_in_the_backward_pass_of_a_checkpoint_has_its_line(diagnose, reentrant):
    before = f"""
    from torch.utils.checkpoint import checkpoint
    def inner(h):
        h = h.sin().cos().sin()
        steep = (h - h.detach()).float() * 1e12  # steep
        return h + steep.tanh()
    model.part.forward = lambda h: checkpoint(inner, h.tanh().tanh(), use_reentrant={reentrant}).tanh()
    """
    assert blamed(diagnose(usual(before=before))) == {("overflow", "steep")}


def test_grouped_queries_and_a_compiled_model(diagnose):
    before = """
    def attend(h):
        query, shared = h.view(-1, 4, 2, 2), h[:, :8].view(-1, 2, 2, 2)
        return F.scaled_dot_product_attention(query, shared, shared, enable_gqa=True).flatten(1)
    model.part.forward = attend
    model = torch.compile(model)
    """
    result = diagnose(usual(before=before))
    assert result.status == "stable" and any("torch.compile" in note for note in result.untested)


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    """Four cards, of which somebody else is training on the first. It gives those that a study's jobs started on."""
    folder = tmp_path_factory.mktemp("machine")
    rows = [f"{index}, GPU-{index}, {used}, 40960" for index, used in enumerate([30000, 3, 3, 3])]
    (folder / "nvidia-smi").write_text("#!/bin/sh\n" + "".join(f"echo '{row}'\n" for row in rows))
    (folder / "nvidia-smi").chmod(0o755)
    log = folder / "log/cards"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
        patch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
        env = {**standin.environment(), "STANDIN_CARDS": str(log), "CUDA_VISIBLE_DEVICES": "0,1,2,3"}
        launcher = LocalLauncher(env=env)

    def cards_of(source, project, **keys):
        log.unlink(missing_ok=True)
        spec = write(project, source, steps=2, sandbox={"writable": [str(log.parent)]}, **keys)
        result = amptune.diagnose(spec, launcher=launcher)
        assert result.status == "stable"
        return set(log.read_text().split()), result.machine.cards

    with closing(launcher):
        yield cards_of


@pytest.mark.parametrize(
    ("command", "line", "card"),
    [
        ("python train.py", "", "GPU-1"),
        ("CUDA_VISIBLE_DEVICES=2 python train.py", "", "2"),
        ("python train.py", "os.environ['CUDA_VISIBLE_DEVICES'] = '3'", "3"),
        ("python train.py", "device = 'cuda:2'", "2"),
    ],
)
def test_the_users_choice_of_gpu_is_kept(machine, tmp_path, command, line, card):
    source = usual().replace("X = torch.randn", f"{line}\nX = torch.randn")
    started_on, said = machine(source, tmp_path, command=command)
    assert started_on == {card} and ("chooses" in said) == (card != "GPU-1")


def test_a_script_may_ask_about_every_gpu_that_it_is_told_of(tmp_path):
    before = "assert [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())] == ['stand-in'] * 2"
    spec = write(tmp_path, usual(before=before), command="torchrun --nproc_per_node 2 train.py")
    with closing(LocalLauncher(env={**standin.environment(), "STANDIN_CARDS": os.devnull})) as launcher:
        assert amptune.diagnose(spec, quick=True, launcher=launcher).status == "nothing-found"


def test_a_card_that_cuda_cannot_use_leads_to_the_emulation(tmp_path):
    with closing(LocalLauncher(env={**standin.environment(), "STANDIN_OLD_DRIVER": "1"})) as launcher:
        result = amptune.diagnose(write(tmp_path, usual(part="Areas()")), quick=True, launcher=launcher)
    assert (result.backend, blamed(result)) == ("emulated", {("overflow", "areas")})
    assert "driver on your system is too old" in backend_line(result)


def test_loader_workers_that_use_cuda_are_spawned(tmp_path, device):
    head, _, rest = usual(PLAIN_STEP, epochs=1).partition("model = Net(")
    workers = "num_workers=1, multiprocessing_context='spawn', collate_fn=collate"
    body = ("model = Net(" + rest.replace("pin_memory=True", workers)).replace("\n", "\n    ")
    collate = "def collate(samples):\n    return [torch.stack(part).cuda().cpu() for part in zip(*samples)]\n"
    spec = write(tmp_path, f"{head}{collate}if __name__ == '__main__':\n    {body}")
    assert amptune.diagnose(spec, quick=True, launcher=device).status == "nothing-found"


@pytest.fixture(scope="module")
def noisy():
    with closing(LocalLauncher(env={**standin.environment(), "STANDIN_NOISE": "1"})) as launcher:
        yield launcher


def test_the_noise_is_there(tmp_path, noisy):
    before = "assert len({model(X.cuda()).sum().item() for _ in range(20)}) > 1"
    assert amptune.diagnose(write(tmp_path, usual(before=before)), quick=True, launcher=noisy).status == "nothing-found"


FAULTY = ["silent_normaliser", "rounded_positions-bf16", "gradient_underflow"]
HEALTHY = ["own_fp32_block", "top_k_ties", "matching_ties-bf16", "converged_regression"]


@pytest.mark.parametrize("name", FAULTY + HEALTHY)
def test_verdicts_and_cures_hold_where_kernels_do_not_repeat(tmp_path, noisy, name):
    case = next(case for case in CASES if case.name == name)
    assert case.mistakes(amptune.search(case.spec(tmp_path), tmp_path / "study", launcher=noisy)) == []


def test_unseeded_randomness_is_told_from_the_kernels_noise(tmp_path, noisy):
    script = usual("x = x + torch.tensor(list(os.urandom(16))).cuda() / 128\n" + STEP)
    result = amptune.diagnose(write(tmp_path, script), quick=True, launcher=noisy)
    assert (result.status, result.findings[0].kind) == ("inconclusive", "does-not-repeat")
