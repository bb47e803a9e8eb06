"""Replace a framework's attributes for a while."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from amptune.emulation.scaler import EmulatedScaler


@contextmanager
def patched(owner: Any, **replacements: Any) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in replacements}
    try:
        for name, value in replacements.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)


@contextmanager
def trainer_without_cuda() -> Iterator[type]:
    """Let a stock AMP trainer run on the emulation. Gives the class to use for its GradScaler."""
    stock_init = DistributedDataParallel.__init__

    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        stock_init(self, *args, **{**kwargs, "device_ids": None})

    with patched(DistributedDataParallel, __init__=init), patched(torch.cuda, is_bf16_supported=lambda: True):
        yield EmulatedScaler
