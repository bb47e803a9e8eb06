"""Follow the real engines, for `amptune run`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import nn
from torch.optim import Optimizer

from amptune.engines.engine import DEEPSPEED, FSDP, Engine, half_of, replace_fully_shard
from amptune.runtime import compat
from amptune.runtime.hooks.attachment import Attachment
from amptune.runtime.imports import when_imported
from amptune.runtime.monkeypatch import MonkeyPatches

NEAR_THE_END = 4.0  # times DeepSpeed's lowest loss scale, at which it ends the run

_patches = MonkeyPatches("a run under FSDP or DeepSpeed is followed")

# What gathers weights, by its module and class. Those buffers hold garbage until the other ranks have filled them.
_GATHERING = {
    "torch.distributed.fsdp._fully_shard._fsdp_param_group": ("FSDPParamGroup", "unshard wait_for_unshard reshard"),
    "torch.distributed.fsdp._flat_param": ("FlatParamHandle", "pre_unshard unshard post_unshard reshard post_reshard"),
    "deepspeed.runtime.zero.partitioned_param_coordinator": (
        "PartitionedParameterCoordinator",
        "fetch_sub_module release_sub_module",
    ),
}


class RealEngines:
    """DeepSpeed has a backward pass and an update of its own, and the attachment is given those whole."""

    def __init__(self, attachment: Attachment, engine: Engine) -> None:
        self.attachment, self.engine = attachment, engine
        self.on_update: Callable[[bool, float, bool], None] = lambda skipped, scale, is_near_the_end: None
        self._deepspeed: WeakKeyDictionary[Optimizer, Any] = WeakKeyDictionary()  # a reference to each one's engine
        replace_fully_shard(_patches, self._fully_shard)
        when_imported("torch.distributed.fsdp", self._follow_wrapper)
        when_imported("deepspeed", self._follow_deepspeed)
        for home, (kind, names) in _GATHERING.items():
            when_imported(home, lambda module, kind=kind, names=names: _unwatched(getattr(module, kind), names))  # type: ignore[misc]

    def weights_behind(self, optimizer: Optimizer) -> list[torch.Tensor] | None:
        """DeepSpeed gives an optimizer flat copies in place of the model's weights. None if it has not."""
        engine = self._deepspeed.get(optimizer, lambda: None)()
        return None if engine is None else [weight for weight in engine.module.parameters() if weight.requires_grad]

    @property
    def loss_scale(self) -> float | None:
        """DeepSpeed's."""
        return next((float(engine.optimizer.cur_scale) for engine in self._scaling()), None)

    def set_loss_scale(self, scale: float) -> None:
        for engine in self._scaling():
            scaler = getattr(engine.optimizer, "loss_scaler", None) or engine.optimizer.loss_scale_config
            scaler.cur_scale = scale

    def _scaling(self) -> list[Any]:
        engines = filter(None, (known() for known in self._deepspeed.values()))
        return [engine for engine in engines if engine.fp16_enabled() and hasattr(engine.optimizer, "cur_scale")]

    def _fully_shard(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.engine.used(FSDP, getattr(kwargs.get("mp_policy"), "param_dtype", None))
        return stock(*args, **kwargs)

    def _follow_wrapper(self, fsdp: Any) -> None:
        def build(stock: Callable[..., None], wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
            stock(wrapper, *args, **kwargs)
            self.engine.used(FSDP, wrapper.mixed_precision.param_dtype)

        _patches.wrap(fsdp.FullyShardedDataParallel, "__init__", build)

    def _follow_deepspeed(self, deepspeed: Any) -> None:
        def build(stock: Callable[..., None], engine: Any, /, *args: Any, **kwargs: Any) -> None:
            stock(engine, *args, **kwargs)
            self.engine.used(DEEPSPEED, half_of(engine))
            if engine.basic_optimizer is not None:
                self._deepspeed[engine.basic_optimizer] = ref(engine)

        def backward(stock: Callable[..., Any], engine: Any, /, loss: Any, *args: Any, **kwargs: Any) -> Any:
            results = []
            self.attachment.backward(lambda own: results.append(stock(engine, own, *args, **kwargs)), loss)
            return results[0]

        _patches.wrap(deepspeed.DeepSpeedEngine, "__init__", build)
        _patches.wrap(deepspeed.DeepSpeedEngine, "backward", backward)
        _patches.wrap(deepspeed.DeepSpeedEngine, "_take_model_step", self._step)

    def _step(self, stock: Callable[..., None], engine: Any, /, *args: Any, **kwargs: Any) -> None:
        def step() -> bool:
            stock(engine, *args, **kwargs)
            return True

        scale, wrapper = self.loss_scale, engine.optimizer
        with self.attachment.updating():
            if self.attachment.update(engine.basic_optimizer, step):
                lowest = (engine.dynamic_loss_scale_args() or {}).get("min_scale", 0) if scale else 0
                skipped = bool(getattr(wrapper, "overflow", False))
                self.on_update(skipped, scale or 1.0, (scale or 1.0) <= NEAR_THE_END * lowest)
            elif hasattr(wrapper, "overflow"):  # only the engine knows where its gradients are, to throw them away
                with MonkeyPatches("DeepSpeed leaves an update out") as patches:
                    patches.add(type(wrapper), "overflow", property(lambda own: True, lambda own, value: None))
                    step()
            else:
                wrapper.zero_grad()


@contextmanager
def forward_pass_only(model: nn.Module) -> Iterator[None]:
    """Around one that no backward pass follows. It may raise half way, if it does so on every rank."""
    try:
        with torch.no_grad():
            yield
    finally:
        for module in model.modules():
            if _is_fully_sharded(module):
                if hasattr(module, "reset_iter_state") and module._get_fsdp_state()._state_ctx.iter_forward_root:  # type: ignore[operator]
                    module.reset_iter_state()  # type: ignore[operator]
                module.reshard()  # type: ignore[operator]  # or the root would keep the weights of before the update


def _is_fully_sharded(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ()))


def _unwatched(kind: type, names: str) -> None:
    def call(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not compat.dispatch_modes():
            return stock(*args, **kwargs)
        with compat.modes_set_aside():
            return stock(*args, **kwargs)

    for name in names.split():
        _patches.wrap(kind, name, call)
