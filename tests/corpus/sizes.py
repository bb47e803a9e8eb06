"""Workloads whose activations take far more memory than their weights."""

import torch
from torch import nn

import amptune


def deep(penalty=False, overflows=False, functional=False):
    model = nn.Sequential(*(part for _ in range(12) for part in (nn.Linear(16, 16), nn.SiLU(), nn.Tanh())))
    samples = torch.randn(16, 64, 16, generator=torch.Generator().manual_seed(0))

    def losses(model, x):
        y = model(x.requires_grad_(penalty))
        terms = {"mse": (y.float() - 0.2).pow(2).mean()}
        if penalty:
            terms["penalty"] = torch.autograd.grad(y.sum(), x, create_graph=True)[0].pow(2).mean()
        if functional:
            terms["slope"] = torch.func.grad(lambda v: v.sin().sum())(y.float()).mean()
        if overflows:
            terms["energy"] = ((y * 3e3) * (y * 3e3)).float().mean() * 1e-8
        return terms

    return amptune.Task(model, samples, losses, torch.optim.Adam)
