"""Regions in a model whose weights are stored in half precision, where turning autocast off is not enough.

Inside a region such weights are swapped for fp32 copies. Its results stay in fp32, so without autocast each of torch's
layers that would refuse them is made to cast its input first.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from amptune.runtime.compat import HALF, autocast_enabled

_ONE_DTYPE = (
    *(nn.Linear, nn.Bilinear, nn.modules.conv._ConvNd, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase),
    *(nn.LayerNorm, nn.GroupNorm, nn.modules.batchnorm._NormBase, nn.PReLU),
)


def has_half_weights(model: nn.Module) -> bool:
    return any(parameter.dtype in HALF for parameter in model.parameters())


@contextmanager
def widened(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Gradients flow back through the copies, and what is written to a buffer is kept."""
    present = (entry for module in modules for entry in _own_tensors(module))
    swaps: list[Any] = [(home, name, own, own.float()) for home, name, own in present if own.dtype in HALF]
    for home, name, _, copy in swaps:
        home[name] = copy
    try:
        yield
    finally:
        for home, name, own, copy in swaps:
            if home.get(name) is copy:
                home[name] = own
                if not own.requires_grad and (copy._version or not isinstance(own, nn.Parameter)):
                    own.data.copy_(copy.detach())  # BatchNorm leaves the version as it is


def _own_tensors(module: nn.Module) -> Iterator[tuple[dict[str, Any], str, torch.Tensor]]:
    """Each parameter and buffer, after the dict that holds it and its name there."""
    for home in (module._parameters, module._buffers):
        yield from ((home, name, own) for name, own in home.items() if own is not None)
    attributes = vars(module)  # where a DataParallel replica keeps its weights
    yield from ((attributes, name, attributes[name]) for name in attributes.get("_former_parameters", ()))


def cast_inputs(model: nn.Module, wanted: bool, skip: Iterable[nn.Module] = ()) -> None:
    """Add or take away the hooks. `skip` are regions themselves, whose inputs must not be rounded."""
    regions = set(skip)
    for module in model.modules():
        for key in [key for key, hook in module._forward_pre_hooks.items() if hook is _meet_weights]:
            del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]
        if wanted and isinstance(module, _ONE_DTYPE) and module not in regions and has_half_weights(module):
            module.register_forward_pre_hook(_meet_weights, with_kwargs=True)


def _meet_weights(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    weight = next(module.parameters(), None)
    if weight is None:  # a DataParallel replica
        weight = next(own for inner in module.modules() for own in vars(inner)["_former_parameters"].values())
    if weight.dtype not in HALF or autocast_enabled("cpu" if weight.is_cpu else "cuda"):
        return None

    def cast(value: Any) -> Any:
        if type(value) is tuple:  # a recurrent layer's state
            return tuple(map(cast, value))
        return value.to(weight.dtype) if isinstance(value, torch.Tensor) and value.dtype == torch.float32 else value

    return cast(args), {name: cast(value) for name, value in kwargs.items()}
