"""TF32 for matmul and cuDNN, whichever of torch's two interfaces the user's code has used."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_backends: Any = torch.backends
_FLAGS = (_backends.cuda.matmul, _backends.cudnn)  # these have `allow_tf32`
# From torch 2.9 these have `fp32_precision`, and reading `allow_tf32` raises unless the two agree.
_SETTINGS = (_FLAGS[0], _FLAGS[1].conv, _FLAGS[1].rnn) if hasattr(_backends, "fp32_precision") else ()


def set_tf32(allowed: bool | None) -> None:
    """None leaves things as they are."""
    if allowed is not None:
        _set([allowed] * len(_FLAGS), ["tf32" if allowed else "ieee"] * len(_SETTINGS))


@contextmanager
def tf32(allowed: bool | None) -> Iterator[None]:
    if allowed is None:
        yield
        return
    settings = [owner.fp32_precision for owner in _SETTINGS]
    flags = [setting == "tf32" for setting in settings] or [owner.allow_tf32 for owner in _FLAGS]
    set_tf32(allowed)
    try:
        yield
    finally:
        _set(flags, settings)


def _set(flags: list[bool], settings: list[str]) -> None:
    for owner, flag in zip(_FLAGS, flags):
        owner.allow_tf32 = flag
    for owner, setting in zip(_SETTINGS, settings):
        owner.fp32_precision = setting
