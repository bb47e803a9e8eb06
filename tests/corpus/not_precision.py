"""Failures that fp32 shares, or that come from half weights."""

import torch
from parts import classification, mlp, regression, sgd, task, uniform
from torch import nn
from torch.nn import functional as F


def encode(boxes):
    return torch.log(boxes[:, 2:] - boxes[:, :2])


def zero_width_box():
    x, y = regression(700)
    corners = 50 * uniform(700, 2)
    boxes = torch.cat([corners, corners + 5 * y[:, :2].exp()], 1)
    boxes[431, 2] = boxes[431, 0]
    return task(mlp(16, 64, 2), (x, boxes), lambda model, b: {"box": F.l1_loss(model(b[0]), encode(b[1]))})


def per_image(predictions, targets):
    return torch.stack([(p - t).abs().mean() for p, t in zip(predictions, targets)]).mean()


def empty_target():
    x, y = regression(500)
    samples = [{"x": x[i], "points": y[i].repeat(1 + i % 3, 1), "file_name": f"{i:04}.jpg"} for i in range(500)]
    samples[77]["points"] = torch.zeros(0, 4)

    def losses(model, batch):
        return {"points": per_image(model(torch.stack([s["x"] for s in batch])), [s["points"] for s in batch])}

    return task(mlp(16, 64, 4), samples, losses, collate=list)


def spread(embeddings):
    gaps = embeddings[:, None] - embeddings[None]
    return gaps.pow(2).sum(-1).sqrt().mean()


def root_at_zero():
    def losses(model, batch):
        out = model(batch[0])
        return {"mse": F.mse_loss(out, batch[1]), "spread": 0.01 * spread(out)}

    return task(mlp(16, 64, 4), regression(), losses)


def safe_log(x):
    return torch.where(x > 0, torch.log(x * (x > 0)), torch.zeros_like(x))


def where_after_log():
    return task(mlp(16, 64, 4), regression(), lambda m, b: {"mse": F.mse_loss(safe_log(m(b[0]).float()), b[1])})


def behind_warmup():
    def warmup(optimizer):
        return torch.optim.lr_scheduler.LinearLR(optimizer, 1e-3, total_iters=1000)

    return task(mlp(16, 64, 64, 4, act=nn.GELU), regression(), optimizer=sgd, schedule=warmup)


class SelfWarmingSGD(torch.optim.SGD):
    def __init__(self, parameters, lr):
        super().__init__(parameters, lr, momentum=0.9)
        self.count = 0

    def step(self):
        self.count += 1
        self.param_groups[0]["lr"] = self.defaults["lr"] * min(self.count / 4000, 1)
        super().step()


def warmup_in_the_optimizer():
    return task(mlp(16, 64, 64, 4, act=nn.GELU), regression(), optimizer=SelfWarmingSGD)


def finite_explosion():
    """Clipping keeps every number finite while the loss runs away."""
    return task(mlp(16, 64, 4, act=nn.Identity), regression(), optimizer=sgd, clip=30.0)


def half_weights_sgd():
    return task(mlp(16, 64, 4), regression(), optimizer=lambda parameters, lr: torch.optim.SGD(parameters, lr))


def half_norm_gains():
    model = nn.Sequential(nn.Linear(16, 64), nn.LayerNorm(64), nn.ReLU(), nn.Linear(64, 4))
    return task(model, classification(), lambda model, b: {"ce": F.cross_entropy(model(b[0]), b[1])})


def half_adam():
    model = nn.Sequential(
        nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 1)
    )
    levels = uniform(64, 1)
    return task(model, (uniform(64, 1, 32, 32) + 2 * levels[..., None, None], 4 * levels))


def half_rmsprop():
    return task(mlp(16, 64, 4), regression(), optimizer=lambda parameters, lr: torch.optim.RMSprop(parameters, lr))
