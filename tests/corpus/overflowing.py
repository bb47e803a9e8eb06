"""Values that pass 65,504."""

from dataclasses import dataclass

import torch
from geometry import aspect_penalty, box_iou
from parts import Around, Dial, classification, mlp, mse, regression, task, uniform
from torch import nn
from torch.nn import functional as F


class LoudBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.wi, self.gate, self.wo = (
            nn.LayerNorm(16),
            nn.Linear(16, 32),
            nn.Linear(16, 32),
            nn.Linear(32, 16),
        )
        with torch.no_grad():
            self.wi.weight *= 30
            self.wo.weight *= 4e4

    def forward(self, x):
        h = self.norm(x)
        return x + self.wo(self.wi(h) * self.gate(h).sigmoid())


def loud_projection(layers=4):
    blocks = nn.Sequential(*(LoudBlock() for _ in range(layers)), nn.LayerNorm(16))
    return task(Around(blocks), regression())


def raw_pixels():
    """16-bit images that nobody normalised."""
    stem = nn.Conv2d(1, 8, 3, padding=1)
    nn.init.constant_(stem.weight[:4], 0.4)
    body = (nn.GroupNorm(2, 8), nn.Conv2d(8, 16, 3), nn.ReLU(), nn.Conv2d(16, 8, 3), nn.Flatten(), nn.Linear(128, 1))
    images = uniform(256, 1, 8, 8)
    return task(nn.Sequential(stem, *body), (images * 40_000, 8 * (images[:, :, :4].mean((2, 3)) - 0.5)))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.norm = nn.Linear(16, 16), nn.Linear(16, 16), nn.LayerNorm(16)

    def forward(self, x):
        a, b = 45_000 * torch.tanh(20 * self.left(x)), 45_000 * torch.tanh(20 * self.right(x))
        return self.norm(a + b)


def residual_sum():
    return task(Around(Residual()), regression())


class LateScaledAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.norm = nn.Linear(4, 4), nn.Linear(4, 4), nn.LayerNorm(4)

    def forward(self, x):
        tokens = self.norm(x.view(-1, 4, 4))
        scores = (300 * self.q(tokens)) @ (300 * self.k(tokens)).transpose(1, 2)
        return ((scores / 9e4).softmax(-1) @ tokens).flatten(1) + x


def attention_scores():
    return task(Around(LateScaledAttention()), regression())


def pooled(features, weights):
    return (weights @ features) / weights.sum(-1, keepdim=True)


def sum_before_dividing():
    def losses(model, batch):
        x, y, counts = batch
        return {"mse": F.mse_loss(pooled(model(x)[:, None].expand(-1, 64, -1) + 3, counts)[:, 0] - 3, y)}

    return task(mlp(16, 96, 96, 4), (*regression(), 2000 * uniform(256, 1, 64)), losses)


class Criterion:
    points = 9_000

    def per_point(self, logits, labels):
        normaliser = logits.new_tensor(len(labels)) * self.points
        return F.cross_entropy(logits, labels, reduction="sum") * self.points / normaliser


def silent_normaliser():
    criterion = Criterion()

    def losses(model, batch):
        logits = model(batch[0])
        return {"small": 0.1 * logits.pow(2).mean(), "classes": criterion.per_point(logits, batch[1])}

    return task(mlp(16, 96, 96, 4), classification(), losses)


def inline_losses(model, batch):
    """The fault sits in the very function that calls the whole model."""
    prediction = model(batch[0])
    pixels = prediction.new_tensor(300) * 300
    return {"mse": (prediction - batch[1]).pow(2).mean() * 9e4 / pixels}


def inline_normaliser():
    return task(mlp(16, 96, 96, 4), regression(), inline_losses)


def large_boxes():
    """One image in a hundred holds a box over 256 x 256."""
    x, shift = regression(400)
    sides = 40 + 100 * uniform(400, 2)
    sides[::100] = 420

    def losses(model, batch):
        x, anchors, truth = batch
        offsets = model(x)
        return {"iou": (1 - box_iou(anchors.to(offsets.dtype) + 10 * offsets, truth)).mean()}

    anchors = torch.cat([torch.zeros(400, 2), sides], 1)
    return task(mlp(16, 96, 96, 4), (x, anchors, anchors + 10 * shift), losses)


@dataclass
class Sizes:
    width: torch.Tensor
    height: torch.Tensor


def box_diagonals():
    def losses(model, batch):
        out = model(batch[0])
        sizes = Sizes(*(600 * out[:, :2].sigmoid()).unbind(1))
        return {"mse": F.mse_loss(out, batch[1]), "aspect": aspect_penalty(sizes).mean()}

    return task(mlp(16, 96, 96, 4), regression(), losses)


class Codebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randn(8, 16))

    def forward(self, x):
        gaps = 150 * (x[:, None] - self.codes)
        nearest = torch.einsum("bcd,bcd->bc", gaps, gaps).argmin(1)
        return x + 0.1 * self.codes[nearest]


def swallowed_by_argmin():
    return task(Around(Codebook()), regression())


def capped_energy(out):
    energy = (out + 3) * 200
    return (energy * energy).clamp(max=6e4) / 6e4 + out


def swallowed_by_clamp():
    return task(
        mlp(16, 96, 96, 4), regression(), lambda model, b: {"mse": F.mse_loss(capped_energy(model(b[0])), b[1])}
    )


class Masked(nn.Module):
    def forward(self, x):
        tokens = x.view(-1, 4, 4)
        scores = (tokens @ tokens.transpose(1, 2)).masked_fill(torch.ones(4, 4, device=x.device).triu(1).bool(), -1e9)
        return (scores.softmax(-1) @ tokens).flatten(1)


def mask_constant():
    return task(Around(Masked()), regression())


def without_last_class(logits):
    banned = torch.full_like(logits[:, :1], -1e30)
    return torch.cat([logits, banned], 1)


def banned_class():
    return task(
        mlp(16, 96, 96, 4), classification(), lambda m, b: {"ce": F.cross_entropy(without_last_class(m(b[0])), b[1])}
    )


def rare_outlier():
    """One sample in 3,000 is in other units, and would poison BatchNorm's statistics."""
    x, y = regression(3000)
    x[1234] *= 2e5
    return task(nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), mlp(32, 96, 96, 4)), (x, y))


class Ratio(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.norm = nn.Linear(16, 16), nn.BatchNorm1d(16)

    def forward(self, x, readings):
        return x + self.norm(self.mix(x) / (readings[:, :1] - readings[:, 1:]).to(x.dtype).mul(1e-2))


def rare_coincidence():
    """No value is extreme: in one sample two ordinary readings nearly coincide."""
    x, y = regression(1000)
    readings = torch.stack([3 * uniform(1000), (3 * uniform(1000) + 1.5) % 3], 1)
    readings[617] = torch.tensor([1.50005, 1.5])
    return task(Around(Ratio()), (x, readings, y))


def overflow_then_mask():
    return task(Around(nn.Sequential(LoudBlock(), nn.LayerNorm(16), Masked())), regression())


def scores_then_normaliser():
    criterion = Criterion()
    return task(
        Around(LateScaledAttention()), classification(), lambda m, b: {"ce": criterion.per_point(m(b[0]), b[1])}
    )


class Gain(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.start, self.log_gain, self.norm = start, nn.Parameter(torch.zeros(())), nn.LayerNorm(16)

    def forward(self, x):
        return self.norm(torch.sin(x + 1) * (self.start * self.log_gain.exp()).to(x.dtype))


def creeping(start=6000.0, pull=1.0):
    """A gain that the loss keeps pushing up: fine for a while, and past the limit later."""

    def losses(model, batch):
        return {"mse": F.mse_loss(model(batch[0]), batch[1]), "gain": pull * (8 - model.part.log_gain)}

    return task(Around(Gain(start)), regression(), losses)


def steady_climb():
    """Rises by as much each step, so its growth as a ratio dies away though it never levels off."""
    return task(Around(Dial(120_000)), regression(), lambda m, b: {**mse(m, b), "pull": 5 - m.part.amount})


class LoudInEval(nn.Module):
    def forward(self, x):
        if self.training:
            return x
        return (x * 1e6) / 1e6


def evaluation_only():
    return task(Around(LoudInEval()), regression())


def keep_large(boxes):
    width, height = (boxes[:, 2:].sigmoid() * 1333).unbind(1)
    return boxes[width * height / 1333**2 > 0.1]


def post_processing():
    """Only inference filters its boxes, by their area in pixels."""
    return task(mlp(16, 96, 4), regression(), evaluate=lambda model, batch: keep_large(model(batch[0])))


class Doubled(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.project, self.norm = nn.Linear(16, 16), nn.LayerNorm(16)
        nn.init.eye_(self.project.weight).data *= size

    def forward(self, x):
        projected = self.project(torch.tanh(20 * x))
        doubled = projected + projected
        return self.norm(doubled)


def sum_then_projection():
    """The first block overflows in its sum, and the second in its projection."""
    return task(Around(nn.Sequential(Doubled(45_000), Doubled(90_000))), regression())
