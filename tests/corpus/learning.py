"""Trainings that stay finite and go wrong all the same, and healthy ones that resemble them."""

import torch
from parts import Around, adam, classification, mlp, regression, sgd, task, uniform
from torch import nn
from torch.nn import functional as F


def saturating():
    """Far too high a rate pins the tanh units, so the loss wanders above its start and never explodes."""
    x, y = regression()
    model = nn.Sequential(mlp(16, 32, 32, 4, act=nn.Tanh), nn.Tanh())
    return task(model, (x, 2 * y), lambda m, b: {"mse": F.mse_loss(2 * m(b[0]), b[1])})


def converged_on_noise():
    """At the floor that wrong labels set, where any further step makes the loss a little worse."""
    x, labels = classification(512)
    labels[::3] = (4 * uniform(171)).long()
    model = mlp(16, 8, 4)
    optimizer = adam(model.parameters(), 3e-2)
    for _ in range(200):
        optimizer.zero_grad()
        F.cross_entropy(model(x), labels).backward()
        optimizer.step()
    return task(model, (x, labels), lambda m, b: {"ce": F.cross_entropy(m(b[0]), b[1])})


def gan(form="logistic", summed=False):
    """The critic gets ahead, so the generator's loss rises by more than the critic's falls."""
    real_cost, fake_cost = {
        "logistic": (lambda s: F.softplus(-s), F.softplus),
        "squares": (lambda s: (s - 1) ** 2, torch.square),
    }[form]

    def losses(model, batch):
        fake = model["generator"](batch[0])
        fixed = {name: weight.detach() for name, weight in model["critic"].named_parameters()}
        fooling = torch.func.functional_call(model["critic"], fixed, fake).float()
        on_real, on_fake = model["critic"](batch[1]).float(), model["critic"](fake.detach()).float()
        terms = {"critic": (real_cost(on_real) + fake_cost(on_fake)).mean(), "generator": real_cost(fooling).mean()}
        return {"loss": sum(terms.values())} if summed else terms

    def optimizer(parameters, lr):
        groups = [{"params": model["critic"].parameters()}, {"params": model["generator"].parameters(), "lr": lr / 8}]
        return adam(groups, lr)

    model = nn.ModuleDict({"generator": mlp(16, 32, 4), "critic": mlp(4, 64, 64, 1)})
    x, y = regression()
    return task(model, (x, 1.5 + y / 2), losses, optimizer)


def least_squares_gan():
    return gan("squares")


def summed_gan():
    return gan(summed=True)


def tug_of_war():
    """Two terms that pull apart in the open: training descends their sum, so the sum must fall."""

    def losses(model, batch):
        out = model(batch[0])
        return {"near": 3 * F.mse_loss(out, batch[1]), "far": F.mse_loss(out, -batch[1])}

    return task(mlp(16, 32, 4), regression(), losses)


class Levels(nn.Module):
    def forward(self, x):
        return x + ((8 * x).round() / 8 - x).detach()


def straight_through():
    return task(Around(Levels()), regression())


class Centre(nn.Module):
    """Subtracts a running mean, which is a buffer, or an attribute that is replaced at every step."""

    def __init__(self, keep, buffer):
        super().__init__()
        self.keep = keep
        if buffer:
            self.register_buffer("mean", torch.zeros(16))

    def forward(self, x):
        now = x.detach().mean(0)
        if self.training:
            self.mean = self.keep * getattr(self, "mean", now) + (1 - self.keep) * now
        return x - self.mean


def slow_running_mean():
    """From zero it moves at first, and stalls only after hundreds of steps."""
    return task(Around(Centre(0.999, buffer=True)), regression())


def running_mean_of_activations():
    """Under autocast it takes the type of the first activations that it sees."""
    return task(Around(Centre(0.9995, buffer=False)), regression())


def quick_running_mean():
    return task(Around(Centre(0.9, buffer=True)), regression())


class FadeIn(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.seen += 1
        return x * (1 + (self.seen / 5000).clamp(max=1))


def float_counter():
    return task(Around(FadeIn()), regression())


class Averaged(nn.Module):
    """Keeps an average of its weights for inference, with a decay that starts low."""

    def __init__(self):
        super().__init__()
        self.net, self.average, self.updates = mlp(16, 32, 4), mlp(16, 32, 4).requires_grad_(False), 0

    def forward(self, x):
        self.updates += 1
        decay = min(0.9999, self.updates / (self.updates + 9))
        for mean, weight in zip(self.average.parameters(), self.net.parameters()):
            mean.data.mul_(decay).add_(weight.data, alpha=1 - decay)
        return self.net(x)


def warming_weight_average():
    return task(Averaged(), regression())


class Memory(nn.Module):
    """A ring of recent features, and a spectral norm: state that is overwritten, and not nudged."""

    def __init__(self):
        super().__init__()
        self.mix, self.norm = nn.utils.spectral_norm(nn.Linear(16, 16)), nn.BatchNorm1d(16, affine=False)
        self.register_buffer("ring", torch.zeros(50, 16))
        self.writes = 0

    def forward(self, x):
        self.ring[self.writes % 50] = x[0].detach()
        self.writes += 1
        return self.norm(self.mix(x))


def batch_norm_and_memory():
    return task(Around(Memory()), regression())


class CountedWarmup:
    """As timm's schedulers are: it must be told the count, and starts at a thousandth of the rate."""

    def __init__(self, optimizer):
        self.group, self.peak = optimizer.param_groups[0], optimizer.param_groups[0]["lr"]
        self.step(0)

    def step(self, epoch):
        self.group["lr"] = self.peak * min(1e-3 + epoch / 200, 1)


def behind_counted_warmup():
    return task(mlp(16, 64, 64, 4, act=nn.GELU), regression(), optimizer=sgd, schedule=CountedWarmup)


def on_plateau():
    return task(mlp(16, 64, 4), regression(), schedule=torch.optim.lr_scheduler.ReduceLROnPlateau)


def no_loss_in_evaluation():
    def losses(model, batch):
        if not model.training:
            raise ValueError("only boxes come out in evaluation")
        return {"mse": F.mse_loss(model(batch[0]), batch[1])}

    return task(mlp(16, 32, 4), regression(), losses)
