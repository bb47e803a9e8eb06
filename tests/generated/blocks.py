"""Healthy building blocks. Each maps `(x, batch, terms)` to a new `x` of shape (batch, TOKENS, WIDTH).

A block may add a loss to `terms`.
"""

import math
import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

TOKENS, WIDTH, HEADS = 6, 16, 2
NORMS = ("layer", "batch", "group", "rms")
ACTIVATIONS = {"relu": F.relu, "gelu": F.gelu, "silu": F.silu, "tanh": torch.tanh}
HALF = {"fp16": torch.float16, "bf16": torch.bfloat16}


class Norm(nn.Module):
    """With `biased`, a linear layer comes first. Before BatchNorm, its bias has a gradient of pure rounding noise."""

    def __init__(self, kind, biased=False):
        super().__init__()
        self.kind, self.before = kind, nn.Linear(WIDTH, WIDTH) if biased else nn.Identity()
        if kind == "rms":
            self.gain = nn.Parameter(torch.ones(WIDTH))
        else:
            self.norm = {"layer": nn.LayerNorm(WIDTH), "batch": nn.BatchNorm1d(WIDTH), "group": nn.GroupNorm(4, WIDTH)}[
                kind
            ]

    def forward(self, x, batch=None, terms=None):
        x = self.before(x)
        if self.kind == "rms":
            return self.gain * x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)
        return self.norm(x) if self.kind == "layer" else self.norm(x.transpose(1, 2)).transpose(1, 2)


class FeedForward(nn.Module):
    def __init__(self, activation, norm, residual, dropout, frozen):
        super().__init__()
        self.norm, self.activation, self.residual = Norm(norm) if norm else nn.Identity(), activation, residual
        self.up, self.dropout, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Dropout(dropout), nn.Linear(2 * WIDTH, WIDTH)
        for layer in () if residual else (self.up, self.down):  # keep the signal's size where nothing goes around
            nn.init.orthogonal_(layer.weight, gain=1.5)
        self.requires_grad_(not frozen)

    def forward(self, x, batch, terms):
        out = self.down(self.dropout(ACTIVATIONS[self.activation](self.up(self.norm(x)))))
        return x + out if self.residual else out


class Attention(nn.Module):
    """`style` is "sdpa", or how hand-written attention masks its scores."""

    def __init__(self, style, mask):
        super().__init__()
        self.style, self.mask = style, mask
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, batch, terms):
        q, k, v = self.qkv(x).view(len(x), TOKENS, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        seen, places = None, torch.arange(TOKENS, device=x.device)
        if self.mask:
            seen = places <= places[:, None] if self.mask == "causal" else places < batch["length"].view(-1, 1, 1, 1)
        if self.style == "sdpa":
            mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=seen)
        else:
            scores = q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1])
            if seen is not None and self.style == "additive":
                scores = scores + (~seen).to(scores.dtype) * -1e4
            elif seen is not None:
                scores = scores.masked_fill(~seen, -math.inf if self.style == "-inf" else torch.finfo(scores.dtype).min)
            mixed = scores.softmax(-1) @ v
        return x + self.out(mixed.transpose(1, 2).flatten(2))


class Quantiser(nn.Module):
    """Rounds with a straight-through gradient. A value near a boundary falls to either side, which harms nothing."""

    def __init__(self, rule, levels, residual):
        super().__init__()
        self.rule, self.levels, self.residual, self.project = rule, levels, residual, nn.Linear(WIDTH, WIDTH)
        nn.init.orthogonal_(self.project.weight)

    def forward(self, x, batch, terms):
        z = torch.tanh(self.project(x)) * self.levels
        z = (z + (getattr(torch, self.rule)(z) - z).detach()) / self.levels
        return x + z if self.residual else z


class Codebook(nn.Module):
    def __init__(self, codes):
        super().__init__()
        self.project, self.codes = nn.Linear(WIDTH, WIDTH), nn.Parameter(0.3 * torch.randn(codes, WIDTH))

    def forward(self, x, batch, terms):
        z = self.project(x)
        distances = z.pow(2).sum(-1, keepdim=True) - 2 * z @ self.codes.T + self.codes.pow(2).sum(-1)
        nearest = self.codes[distances.argmin(-1)]
        loss = F.mse_loss(nearest, z.detach()) + 0.25 * F.mse_loss(z, nearest.detach())
        terms["codebook"] = terms.get("codebook", 0) + loss
        return x + z + (nearest - z).detach()


class Adapted(nn.Module):
    """Frozen half weights with a low-rank fp32 adapter. Without `casts`, it leaves the types to autocast."""

    def __init__(self, precision, casts, fresh):
        super().__init__()
        self.base, self.casts = nn.Linear(WIDTH, WIDTH).to(HALF[precision]).requires_grad_(False), casts
        self.down, self.up = nn.Linear(WIDTH, 4, bias=False), nn.Linear(4, WIDTH, bias=False)
        if fresh:
            nn.init.zeros_(self.up.weight)

    def forward(self, x, batch, terms):
        return x + self.base(x.to(self.base.weight.dtype) if self.casts else x) + self.up(self.down(x))


class Tied(nn.Module):
    """One matrix used twice: by two layers, or by one layer and its transpose."""

    def __init__(self, transposed):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), None if transposed else nn.Linear(WIDTH, WIDTH)
        if self.second:
            self.second.weight = self.first.weight

    def forward(self, x, batch, terms):
        hidden = F.gelu(self.first(x))
        return x + (self.second(hidden) if self.second else hidden @ self.first.weight)


BLOCKS = {block.__name__: block for block in (Norm, FeedForward, Attention, Quantiser, Codebook, Adapted, Tied)}
MIXUPS = ("numpy", "torch", "random", "own numpy", "own RandomState", "own torch", "own random")


def draw_block(rng, precision):
    """A block's name and arguments."""

    def flip(chance=0.5):
        return rng.random() < chance

    rule = rng.choice(["round", "floor", "sign"])
    arguments = {
        "Norm": (rng.choice(NORMS), flip()),
        "FeedForward": (
            rng.choice(list(ACTIVATIONS)),
            rng.choice([None, *NORMS]),
            flip(0.7),
            rng.choice([0, 0.1]),
            flip(0.3),
        ),
        "Attention": (rng.choice(["sdpa", "-inf", "finfo.min", "additive"]), rng.choice([None, "causal", "padding"])),
        "Quantiser": (rule, 1 if rule == "sign" else rng.choice([2, 4, 8]), flip()),
        "Codebook": (rng.choice([8, 32]),),
        "Adapted": (precision, flip(), flip()),
        "Tied": (flip(),),
    }
    name = rng.choices(list(arguments), weights=[3, 3, 3, 2, 1, 1, 1])[0]
    return name, arguments[name]


def mixup_share(source, seed):
    """A function that draws a number in [0, 1), from a global generator or from one of its own."""
    own_torch = torch.Generator().manual_seed(seed)
    return {
        "numpy": lambda: np.random.beta(1, 1),
        "torch": lambda: torch.rand(()).item(),
        "random": lambda: random.betavariate(1, 1),
        "own numpy": np.random.default_rng(seed).random,
        "own RandomState": np.random.RandomState(seed).rand,
        "own torch": lambda: torch.rand((), generator=own_torch).item(),
        "own random": random.Random(seed).random,
    }[source]
