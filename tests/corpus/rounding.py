"""Values that round away, and operators that refuse half precision."""

import torch
from parts import Around, classification, mlp, regression, task, uniform
from torch import nn
from torch.nn import functional as F


class UnitLength(nn.Module):
    def forward(self, x, present):
        x = x * present.to(x.dtype)
        return x / (x.abs().amax(1, keepdim=True) + 1e-12)


def vanishing_epsilon():
    x, y = regression()
    return task(Around(UnitLength()), (x, (uniform(256, 1) > 0.1).float(), y))


def focal(logits, truth):
    p = (logits + 12 * truth - 2).sigmoid().clamp(1e-4, 1 - 1e-4)
    return -(truth * p.log() + (1 - truth) * (1 - p).log()).mean()


def vanishing_clamp():
    def losses(model, batch):
        logits = model(batch[0])
        return {"heatmap": focal(logits, (batch[1] > 0).to(logits.dtype))}

    return task(mlp(16, 96, 96, 4), regression(), losses)


class Positions(nn.Module):
    def forward(self, x, position):
        rates = 0.5 ** torch.arange(16, device=x.device)
        return x + torch.sin(position.to(x.dtype) * rates.to(x.dtype))


def rounded_positions():
    x, _ = regression()
    position = (3000 + 3000 * uniform(256, 1)).long()
    return task(Around(Positions()), (x, position, torch.sin(position * 0.5 ** torch.arange(4))))


def pack_targets(logits, labels):
    rows = torch.cat([logits[:, :1].detach(), labels[:, None].to(logits.dtype)], 1)
    return rows[:, 1].long().clamp(max=logits.shape[1] - 1)


def rounded_class_ids():
    x, labels = classification(classes=8)

    def losses(model, batch):
        logits = model(batch[0])
        return {"ce": F.cross_entropy(logits, pack_targets(logits, batch[1]))}

    return task(mlp(16, 32, 1100), (x, 1025 + 3 * labels), losses)


def offset_error(offsets, centres, truth):
    return F.smooth_l1_loss(centres.type_as(offsets) + offsets, truth)


def rounded_coordinates():
    x, shift = regression()
    centres = 500 + 800 * uniform(256, 4)
    return task(mlp(16, 96, 96, 4), (x, centres, centres + shift), lambda m, b: {"xy": offset_error(m(b[0]), *b[1:])})


class Scored(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.criterion = mlp(16, 96, 96, 4), nn.BCELoss()


def probability_cross_entropy():
    return task(Scored(), regression(), lambda m, b: {"bce": m.criterion(m.net(b[0]).sigmoid(), (b[1] > 0).float())})


class Scatter(nn.Module):
    def forward(self, x):
        out = torch.zeros_like(x)
        out[torch.arange(len(x), device=x.device)] = x.softmax(1)
        return 16 * out


def assigned_into_half():
    return task(Around(Scatter()), regression())


class NumpySoftsign(torch.autograd.Function):
    """A custom operator: numpy has no bfloat16."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        values = x.detach().cpu().numpy()
        return torch.from_numpy(values / (1 + abs(values))).to(x.device)

    @staticmethod
    def backward(ctx, grad):
        return grad / (1 + ctx.saved_tensors[0].abs()) ** 2


class Softsign(nn.Module):
    def forward(self, x):
        return NumpySoftsign.apply(x)


def custom_operator():
    return task(Around(Softsign()), regression())


def inverse_distance(out):
    gap = out.abs() * 1e-6 + 2e-5
    return (torch.ones_like(gap) / gap).float().mean()


def backward_overflow():
    def losses(model, batch):
        out = model(batch[0])
        return {"mse": F.mse_loss(out, batch[1]), "repulsion": inverse_distance(out) / 1e3}

    return task(mlp(16, 96, 96, 4), regression(), losses)


class Faint(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.aux = mlp(16, 96, 96, 4), nn.Linear(16, 4)


def gradient_underflow():
    """A heavy term holds the loss scale down, and a light one then gets no gradient."""

    def losses(model, batch):
        x, y = batch
        return {"heavy": 1e5 * F.mse_loss(model.net(x), y), "light": 1e-7 * F.mse_loss(model.aux(x), y)}

    return task(Faint(), regression(), losses)


def joint_score(logits):
    return (logits[:, :4] - 5).sigmoid() * (logits[:, 4:] - torch.tensor([2, 2, 14, 14]).to(logits)).sigmoid()


def vanishing_product():
    """Two small probabilities multiply to 0, and weigh the loss. The logarithm is taken in fp32, too late."""

    def losses(model, batch):
        out = model(batch[0])
        scores = joint_score(out.detach())
        with torch.autocast("cuda", enabled=False):
            surprise = F.binary_cross_entropy(scores.float(), torch.ones_like(batch[1]), reduction="none")
        return {"weighted": (surprise * (out[:, :4] - batch[1]) ** 2).mean()}

    return task(mlp(16, 64, 8), regression(), losses)
