"""What an emitted config does to the model. It runs inside the user's training, and its paths are public."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from detectron2.utils.registry import locate
from torch import nn

from amptune.formats.modes import MODES, mode_name
from amptune.precision.backend import set_tf32
from amptune.precision.regions import apply
from amptune.workloads.weighting import WeighTerms


def prepare(
    model: nn.Module,
    precision: str = "fp16",
    fp32: Sequence[Mapping[str, Any]] = (),
    loss_weights: Sequence[Sequence[Any]] = (),
) -> nn.Module:
    """Every rank builds its model from the config, to train, resume or evaluate, and so passes here."""
    apply(model, fp32)
    set_tf32(MODES[mode_name(precision)].tf32)
    if loss_weights:
        model.register_forward_hook(WeighTerms({pattern: weight for pattern, weight in loss_weights}))
    if mode_name(precision) == "bf16":
        model.forward = _Bf16Forward(model)
    return model


def build_lazy(amptune: Mapping[str, Any], **arguments: Any) -> nn.Module:
    """Takes the place of a LazyConfig model's `_target_`, so that `model.*` overrides keep working."""
    options = dict(amptune)
    target = options.pop("target")
    return prepare((locate(target) if isinstance(target, str) else target)(**arguments), **options)


class _Bf16Forward:
    """detectron2's AMP trainer knows only fp16. bf16 needs no loss scaler, so the plain trainer serves."""

    def __init__(self, owner: nn.Module) -> None:
        self.owner = owner

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.owner.training:  # evaluation stays in fp32, as it does under the stock AMP trainer
            return type(self.owner).forward(self.owner, *args, **kwargs)
        with torch.autocast("cuda", dtype=torch.bfloat16):
            return type(self.owner).forward(self.owner, *args, **kwargs)
