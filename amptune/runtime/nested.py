"""Reach the tensors inside a batch, whatever holds them."""

import copy
import enum
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch.utils._pytree import tree_map

MAX_DEPTH = 6  # of objects inside objects; a data sample that holds instances that hold boxes is 3 deep


def map_tensors(function: Callable[[torch.Tensor], Any], batch: Any, depth: int = MAX_DEPTH) -> Any:
    """A copy of `batch` with `function` applied to each tensor. The batch itself stays as it is."""

    def leaf(value: Any) -> Any:
        """torch's pytree opens plain containers only, and frameworks keep tensors in objects of their own."""
        if isinstance(value, torch.Tensor):
            return function(value)
        if not depth or callable(value) or isinstance(value, enum.Enum):
            return value
        if isinstance(value, list | tuple):
            return type(value)(map_tensors(function, list(value), depth - 1))
        contents = value if isinstance(value, MutableMapping) else getattr(value, "__dict__", {})
        mapped = {key: map_tensors(function, item, depth - 1) for key, item in contents.items()}
        if changed := {key: item for key, item in mapped.items() if item is not contents[key]}:
            value = copy.copy(value)
            (value if isinstance(value, MutableMapping) else vars(value)).update(changed)
        return value

    return tree_map(leaf, batch)


def place(batch: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """A batch with its tensors on `device`, and its fp32 ones in `dtype`."""
    return map_tensors(lambda tensor: tensor.to(device, dtype if tensor.dtype == torch.float32 else None), batch)
