"""Everything besides the weights and the batch that decides what a step computes."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_PLAIN = (bool, int, float, type(None), torch.Tensor)


@dataclass(frozen=True)
class RandomState:
    python: Any
    numpy: Any
    cpu: torch.Tensor
    cuda: torch.Tensor | None

    @classmethod
    def capture(cls) -> "RandomState":
        numpy = sys.modules.get("numpy")
        cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
        return cls(random.getstate(), numpy and numpy.random.get_state(), torch.get_rng_state(), cuda)

    def restore(self) -> None:
        random.setstate(self.python)
        torch.set_rng_state(self.cpu)
        if self.numpy is not None and "numpy" in sys.modules:
            sys.modules["numpy"].random.set_state(self.numpy)
        if self.cuda is not None and torch.cuda.is_initialized():
            torch.cuda.set_rng_state(self.cuda)


def seed_everything(seed: int) -> None:
    seed %= 2**32
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Draw from `seed` without disturbing the surrounding random stream."""
    outer = RandomState.capture()
    seed_everything(seed)
    try:
        yield
    finally:
        outer.restore()


Values = dict[tuple[str, str], tuple[Any, Any]]  # (module path, name) -> (the object, a copy of its contents)


class Carried:
    """What a forward pass may change in a model: buffers, and plain attributes such as a loss normaliser."""

    def __init__(self, model: nn.Module) -> None:
        self._slots = [
            ((path, name), home)
            for path, module in model.named_modules()
            for home in (module._buffers, module.__dict__)
            for name, value in home.items()
            if name not in _MODULE_INTERNALS and isinstance(value, _PLAIN)
        ]

    def capture(self) -> Values:
        values = {}
        for key, home in self._slots:
            value = home.get(key[1])
            values[key] = value, value.detach().clone() if isinstance(value, torch.Tensor) else value
        return values

    def restore(self, values: Values) -> None:
        """Put the same objects back, with their old contents, so that tied buffers stay tied."""
        for key, home in self._slots:
            if key in values:
                value, contents = values[key]
                if isinstance(value, torch.Tensor):
                    value.data = contents.clone()
                home[key[1]] = value
