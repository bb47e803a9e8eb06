"""What an optimizer holds, over all its parameter groups."""

import torch
from torch.optim import Optimizer


def weights_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def gradients_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [weight.grad for weight in weights_of(optimizer) if weight.grad is not None]


def rates_of(optimizer: Optimizer) -> list[float]:
    return [float(group.get("lr") or 0) for group in optimizer.param_groups]
