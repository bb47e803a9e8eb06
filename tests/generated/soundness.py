"""Check a recipe with plain loops and no diagnosis: a healthy one learns, and a planted fault does harm."""

import math
from contextlib import nullcontext

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.data import default_collate

from amptune.formats.modes import MODES
from amptune.runtime.nested import place
from amptune.runtime.state import seed_everything
from tests.generated.faults import FAILS_IN_FP32
from tests.generated.judging import backend
from tests.generated.workload import BATCH, SAMPLES, build

EPOCHS = 8
LOSS_SCALES = (2.0**16, 2.0**12, 2.0**8, 1.0)  # the first that gives finite gradients is used, as by a scaler
HARM = 0.3  # the relative error of some weight matrix's gradient


class WithoutHalf(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return args[0] if function is torch.Tensor.half else function(*args, **(kwargs or {}))


def prepared(recipe, half):
    task = build(recipe.seed, recipe.fault)
    (task.model if half else task.model.float()).to(backend().device)
    seed_everything(recipe.seed)
    batches = [default_collate(task.dataset[first : first + BATCH]) for first in range(0, SAMPLES, BATCH)]
    return task, [place(batch, backend().device, torch.float32) for batch in batches]


def backward(task, batch, mode=None):
    """The loss, with unscaled gradients left on the weights. Without a mode, everything is fp32."""
    with backend().arithmetic(mode) if mode else nullcontext():
        with backend().autocast(mode) if mode else WithoutHalf():
            loss = sum(task.losses(task.model, batch).values())
        for scale in LOSS_SCALES if mode and mode.scales_loss else (1.0,):
            task.model.zero_grad()
            (loss * scale).backward(retain_graph=True)
            gradients = [weight.grad.div_(scale) for weight in task.model.parameters() if weight.grad is not None]
            if all(grad.isfinite().all() for grad in gradients):
                break
    return loss.item()


def learning(recipe, half=False):
    """The loss after training, as a share of the loss before, both over all the data and with the same dropout."""
    task, batches = prepared(recipe, half)
    mode, optimizer = MODES[recipe.precision] if half else None, task.optimizer(task.model.parameters(), recipe.lr)

    def level():
        task.model.training = False  # turns off mixup alone
        seed_everything(0)
        total = sum(backward(task, batch, mode) for batch in batches)
        task.model.train()
        return total

    before = level()
    for batch in batches * EPOCHS:
        backward(task, batch, mode)
        optimizer.step()
    return level() / before


def harm(recipe):
    """The largest relative error of a weight matrix's gradient on one batch; inf if the step fails."""
    gradients = []
    for mode in (None, MODES[recipe.precision]):
        task, batches = prepared(recipe, half=bool(mode))
        try:
            loss = backward(task, batches[(recipe.bad_sample or 0) // BATCH], mode)
        except RuntimeError:
            if not mode:
                raise
            return math.inf
        gradients.append([w.grad for w in task.model.parameters() if w.grad is not None and w.dim() > 1])
        if not (math.isfinite(loss) and all(grad.isfinite().all() for grad in gradients[-1])):
            return math.inf
    return max(((half - true).norm() / true.norm()).item() for true, half in zip(*gradients) if true.any())


def flaw(recipe):
    """Why the recipe is not what it claims to be, or None."""
    if recipe.fault not in FAILS_IN_FP32 and not (share := learning(recipe)) < 1:
        return f"in fp32 its loss ends at {share:.3g} of its start"
    if not recipe.fault and not (share := learning(recipe, half=True)) < 1:
        return f"in {recipe.precision} its loss ends at {share:.3g} of its start"
    if recipe.fault and (error := harm(recipe)) < HARM:
        return f"its fault moves no gradient by more than {error:.0%}"
    return None
