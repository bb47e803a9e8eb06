"""The workloads of `benchmarks.memory`, which run on the stand-in GPU."""

import warnings
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only

import amptune

SIDE, CLASSES, WIDTH = 128, 20, 64
TOKENS, ANSWER = 64, 4


def _in_fp32_on_the_host(operator: Any, *args: Any, **kwargs: Any) -> Any:
    wide, options = tree_map_only(torch.Tensor, lambda tensor: tensor.cpu().float(), (args, kwargs))
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(args[0].dtype).cuda(), operator(*wide, **options))


# Most CPUs multiply half types a hundred times slower than fp32. The device holds the same tensors either way.
_kernels = torch.library.Library("aten", "IMPL")
with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # torch warns of each kernel that is replaced
    for _name in ("mm", "addmm", "bmm", "convolution", "convolution_backward"):
        _kernels.impl(_name, partial(_in_fp32_on_the_host, getattr(torch.ops.aten, _name).default), "CUDA")


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.narrow, self.mix = _convolution(inputs, width, 1), _convolution(width, width, 3, stride)
        self.widen = _convolution(width, 4 * width, 1)
        self.shortcut = nn.Identity() if inputs == 4 * width else _convolution(inputs, 4 * width, 1, stride)
        nn.init.constant_(self.widen[1].weight, 0.1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.widen(self.mix(self.narrow(x).relu_()).relu_()) + self.shortcut(x)).relu_()


class Detector(nn.Module):
    """ResNet-50, a feature pyramid, and a dense head that gives each place its class scores and its box."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(_convolution(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1))
        self.stages = nn.ModuleList(
            nn.Sequential(
                Bottleneck(inputs, width, stride), *(Bottleneck(4 * width, width, 1) for _ in range(blocks - 1))
            )
            for inputs, width, stride, blocks in ((64, 64, 1, 3), (256, 128, 2, 4), (512, 256, 2, 6), (1024, 512, 2, 3))
        )
        self.laterals = nn.ModuleList(nn.Conv2d(inputs, WIDTH, 1) for inputs in (2048, 1024, 512))
        self.head = nn.Sequential(
            nn.Conv2d(WIDTH, WIDTH, 3, padding=1), nn.ReLU(inplace=True), nn.Conv2d(WIDTH, CLASSES + 4, 3, padding=1)
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features, levels = [self.stem(images)], []
        for stage in self.stages:
            features.append(stage(features[-1]))
        for lateral in self.laterals:
            above = F.interpolate(levels[-1], scale_factor=2) if levels else 0
            levels.append(lateral(features.pop()) + above)
        return torch.cat([self.head(level).flatten(2) for level in levels], 2)


def detector() -> amptune.Task:
    def losses(model: nn.Module, batch: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        scores, boxes = model(batch[0]).float().split([CLASSES, 4], 1)
        return {"loss": F.binary_cross_entropy_with_logits(scores, batch[1]) + F.smooth_l1_loss(boxes, batch[2])}

    places, source = sum((SIDE // stride) ** 2 for stride in (8, 16, 32)), torch.Generator().manual_seed(0)
    draw = partial(torch.rand, generator=source)
    dataset = [(draw(3, SIDE, SIDE), (draw(CLASSES, places) < 0.02).float(), draw(4, places) + 1) for _ in range(16)]
    return amptune.Task(Detector(), dataset, losses, partial(torch.optim.SGD, momentum=0.9))


def flan_t5_small() -> amptune.Task:
    from transformers import T5ForConditionalGeneration

    tokens = torch.randint(100, 20_000, (16, TOKENS), generator=torch.Generator().manual_seed(0))
    return amptune.Task(  # on CUDA, transformers would otherwise download kernels
        model=T5ForConditionalGeneration.from_pretrained("google/flan-t5-small", use_kernels=False),
        dataset=[{"input_ids": row, "labels": row[:ANSWER]} for row in tokens],
        losses=lambda model, batch: {"loss": model(**batch, use_cache=False).loss},
        optimizer=partial(torch.optim.AdamW, fused=True),  # no temporaries, which would flatter the ratio
    )
