"""Faults that one layer, a tie or the workload's own half types can hide, and the healthy code that resembles them."""

import itertools
import random

import torch
from parts import Around, mlp, mse, regression, task, uniform
from torch import nn
from torch.nn import functional as F


class Clock(nn.Module):
    """Seconds that are no whole numbers, and reach the model through one small layer."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(8, 16)

    def forward(self, x, seconds):
        phase = torch.sin(seconds.type_as(x) * torch.linspace(0.3, 1, 8).to(x))
        return x + 0.02 * self.mix(phase)


def rounded_clock():
    x, y = regression()
    return task(Around(Clock()), (x, 2000 * uniform(256, 1), y))


def node_means(messages, owner, nodes):
    sums = messages.new_zeros(nodes, messages.shape[1]).scatter_add_(0, owner[:, None].expand_as(messages), messages)
    return sums / (len(owner) / nodes)


def crowded_graph():
    def losses(model, batch):
        messages = model(batch[0]).sigmoid().repeat_interleave(1500, 0)
        owner = torch.arange(len(batch[0]), device=messages.device).repeat_interleave(1500)
        return {"mse": F.mse_loss(node_means(messages, owner, len(batch[0])), (1 + batch[1]) / 2)}

    return task(mlp(16, 64, 4), regression(), losses)


class GridLookup(nn.Module):
    """A learned vector for each cell of a grid. The cell's number is worked out in floating point, or in integers."""

    def __init__(self, side, exact):
        super().__init__()
        self.side, self.exact, self.cells = side, exact, nn.Embedding(side * side, 16)

    def forward(self, x):
        row, column = (12 * (20 * x[:, :2].detach()).sigmoid()).floor().clamp(max=11).unbind(1)
        if self.exact:
            row, column = row.long(), column.long()
        cell = (row + 40) * self.side + column
        return x + self.cells(cell.long())


def rounded_cell_numbers():
    return task(Around(GridLookup(61, exact=False)), regression())


def exact_cell_numbers():
    return task(Around(GridLookup(61, exact=True)), regression())


class Signs(nn.Module):
    def forward(self, x):
        x = x - x.mean(0)
        return x + (x.sign() - x).detach()


def binary_codes():
    return task(Around(Signs()), regression())


class Compressed(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain

    def forward(self, x):
        stored = (x.float() * self.gain).to(torch.float16)
        return (stored / self.gain).to(x.dtype)


def written_cast():
    return task(Around(Compressed(1e7)), regression())


def harmless_cast():
    model = nn.Sequential(mlp(16, 32, 16), nn.Linear(16, 4))
    return task(model, regression(), lambda m, b: {"mse": F.mse_loss(m[1](m[0](b[0]).half()), b[1])})


def _frozen_half_trunk(gain):
    model = nn.Sequential(mlp(16, 96, 96, 16), nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 4))
    model[1].weight.data *= gain
    model[0][-1].weight.data *= 100
    model[:2].requires_grad_(False).half()
    return task(model, regression())


def loud_frozen_trunk():
    return _frozen_half_trunk(3e4)


def frozen_trunk():
    return _frozen_half_trunk(1)


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("frequencies", 0.9 ** torch.arange(1, 17), persistent=False)

    def forward(self, x, position):
        angles = position.float() * self.frequencies.float()
        return x * angles.cos().to(x.dtype)


def rounded_table():
    x, y = regression()
    return task(Around(Rotary()), (x, (4000 * uniform(256, 1)).long(), y))


class ClipNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * (5 / (grad.float().norm() + 1e-6)).clamp(max=1).to(grad.dtype)


def clipped_in_backward():
    return task(mlp(16, 64, 4), regression(), lambda m, b: {"mse": F.mse_loss(ClipNorm.apply(m(b[0])), b[1])})


class OwnNoise(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator, self.coin = torch.Generator().manual_seed(0), random.Random(0)

    def forward(self, x):
        noise = torch.randn(x.shape, generator=self.generator).to(x)
        return x + noise * self.coin.choice([0.0, 0.5])


def own_generators():
    return task(Around(OwnNoise()), regression())


def counter_in_a_closure():
    """Each call weighs the loss differently, from state that no replay can put back."""
    calls = itertools.count()
    return task(mlp(16, 32, 4), regression(), lambda m, b: {"mse": (1 + next(calls) % 3) * mse(m, b)["mse"]})


def needs_its_half():
    """As a kernel does that takes only half tensors."""

    def losses(model, batch):
        out = model(batch[0]).half()
        assert out.dtype == torch.float16
        return {"mse": F.mse_loss(out.float(), batch[1])}

    return task(mlp(16, 32, 4), regression(), losses)


class LoudHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.head = mlp(16, 32, 16), nn.Linear(16, 128)
        self.head.bias.data += 1e5

    def forward(self, x):
        out = self.head(self.trunk(x))
        return (out - 1e5)[:, :4]


def costly_head():
    """The layer that overflows holds two thirds of the work."""
    return task(LoudHead(), regression())


def area(sides):
    return sides[:, 0] * sides[:, 1]


def energy(x):
    return x * x


def two_overflows():
    """One only steers a choice, and the other spoils a term."""

    def losses(model, batch):
        out = model(batch[0])
        largest = area(400 + 50 * out.detach()).argmax()
        return {"mse": F.mse_loss(out[largest], batch[1][largest]), "energy": energy(out + 300).mean() / 1e5}

    return task(mlp(16, 64, 4), regression(), losses)
