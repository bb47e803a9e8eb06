"""What the corpus workloads share. Each fault comes from their arithmetic or their data."""

import itertools

import torch
from torch import nn
from torch.utils.data import TensorDataset

import amptune


def mlp(*widths, act=nn.ReLU):
    layers = [part for a, b in itertools.pairwise(widths) for part in (nn.Linear(a, b), act())]
    return nn.Sequential(*layers[:-1])


def regression(size=256, inputs=16, outputs=4):
    """The same data for every seed."""
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(size, inputs, generator=generator)
    return x, torch.tanh(x @ torch.randn(inputs, outputs, generator=generator) / inputs**0.5)


def classification(size=256, inputs=16, classes=4):
    x, scores = regression(size, inputs, classes)
    return x, scores.argmax(1)


def uniform(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(2))


def mse(model, batch):
    return {"mse": nn.functional.mse_loss(model(*batch[:-1]), batch[-1])}


def adam(parameters, lr):
    return torch.optim.Adam(parameters, lr)


def sgd(parameters, lr):
    return torch.optim.SGD(parameters, lr, momentum=0.9)


def task(model, tensors, losses=mse, optimizer=adam, **more):
    dataset = TensorDataset(*tensors) if isinstance(tensors, tuple) else tensors
    return amptune.Task(model=model, dataset=dataset, losses=losses, optimizer=optimizer, **more)


class Around(nn.Module):
    """A trunk that holds most of the work, then the part under test, then a small head."""

    def __init__(self, part, width=16, outputs=4):
        super().__init__()
        self.trunk, self.part, self.head = mlp(16, 96, 96, 16), part, nn.Linear(width, outputs)

    def forward(self, x, *more):
        return self.head(self.part(self.trunk(x), *more))


class Dial(nn.Module):
    """Activations whose size follows `amount`, which only a loss term on it moves."""

    def __init__(self, slope):
        super().__init__()
        self.slope, self.amount, self.norm = slope, nn.Parameter(torch.zeros(())), nn.LayerNorm(16)

    def forward(self, x):
        return self.norm(torch.sin(x + 1) * (500 + self.slope * self.amount.detach()).to(x.dtype))
