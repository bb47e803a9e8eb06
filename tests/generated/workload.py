"""From a seed to a recipe, and from the recipe to a `Task`."""

import random
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F

from amptune import Task
from tests.generated.blocks import BLOCKS, MIXUPS, TOKENS, WIDTH, draw_block, mixup_share
from tests.generated.faults import FAULTS

SAMPLES, FEATURES, CLASSES, BATCH = 96, 8, 4, 16
OPTIMIZERS = {  # each with rates that are ordinary for it
    "sgd": (torch.optim.SGD, (0.02, 0.05)),
    "momentum": (lambda parameters, lr: torch.optim.SGD(parameters, lr, momentum=0.9), (0.005, 0.01)),
    "adam": (torch.optim.Adam, (1e-3, 3e-3)),
    "adamw": (torch.optim.AdamW, (1e-3, 3e-3)),
}


@dataclass(frozen=True)
class Recipe:
    seed: int
    fault: str | None
    precision: str
    optimizer: str
    lr: float
    blocks: tuple  # of (name, arguments)
    place: int | None  # how many blocks come before the fault
    mixup: str | None
    label_noise: float
    frozen_stem: bool
    bad_sample: int | None

    @classmethod
    def draw(cls, seed, fault=None):
        rng = random.Random(f"{seed} {fault}")
        precision = rng.choice(FAULTS[fault].precisions if fault else ("fp16", "bf16"))
        optimizer = rng.choice(list(OPTIMIZERS))
        blocks = tuple(draw_block(rng, precision) for _ in range(rng.randint(2, 4)))
        return cls(
            seed=seed,
            fault=fault,
            precision=precision,
            optimizer=optimizer,
            lr=rng.choice(OPTIMIZERS[optimizer][1]),
            blocks=blocks,
            place=rng.randint(0, len(blocks)) if fault else None,
            mixup=rng.choice(MIXUPS) if rng.random() < 0.35 else None,
            label_noise=rng.choice([0, 0, 0.1, 0.3]),
            frozen_stem=rng.random() < 0.2,
            bad_sample=rng.randrange(SAMPLES) if fault == "bad_sample" else None,
        )


class Network(nn.Module):
    def __init__(self, recipe):
        super().__init__()
        self.stem = nn.Linear(FEATURES, WIDTH).requires_grad_(not recipe.frozen_stem)
        self.blocks = nn.ModuleList(BLOCKS[name](*arguments) for name, arguments in recipe.blocks)
        if recipe.fault:
            self.blocks.insert(recipe.place, FAULTS[recipe.fault].block(recipe.precision))
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, features, batch, terms):
        x = self.stem(features)
        for block in self.blocks:
            x = block(x, batch, terms)
        return self.head(x.mean(1))


def samples(recipe):
    """Tokens scattered around their class's centre, with the side values that some blocks read."""
    labels = torch.randint(CLASSES, (SAMPLES,))
    features = torch.randn(CLASSES, 1, FEATURES)[labels] + torch.randn(SAMPLES, TOKENS, FEATURES)
    columns = {
        "features": features,
        "label": torch.where(torch.rand(SAMPLES) < recipe.label_noise, torch.randint_like(labels, CLASSES), labels),
        "length": torch.randint(2, TOKENS + 1, (SAMPLES,)),
        "moment": torch.rand(SAMPLES),
        "extent": 0.5 + torch.rand(SAMPLES),
    }
    if recipe.bad_sample is not None:
        columns["extent"][recipe.bad_sample] = 0
    return [{name: column[index] for name, column in columns.items()} for index in range(SAMPLES)]


def build(seed, fault=None):
    recipe = Recipe.draw(seed, fault)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network, dataset = Network(recipe), samples(recipe)
    draw_share = recipe.mixup and mixup_share(recipe.mixup, seed)

    def losses(model, batch):
        features, labels, terms = batch["features"], batch["label"], {}
        if not (draw_share and model.training):
            return {"class": F.cross_entropy(model(features, batch, terms), labels), **terms}
        share = float(draw_share())
        logits = model(share * features + (1 - share) * features.flip(0), batch, terms)
        mixed = share * F.cross_entropy(logits, labels) + (1 - share) * F.cross_entropy(logits, labels.flip(0))
        return {"class": mixed, **terms}

    return Task(network, dataset, losses, OPTIMIZERS[recipe.optimizer][0])
