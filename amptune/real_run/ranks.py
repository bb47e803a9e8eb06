"""How the ranks of a real run agree. They have a group of their own, on the host."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

PATIENCE = timedelta(hours=6)  # for one that is diagnosing a step

Item = TypeVar("Item")


class Ranks:
    """All ranks must call the same methods, at the same points."""

    def __init__(self) -> None:
        self._world: Any = None
        self._group: Any = None

    def meet(self) -> None:
        """A script may start its process group late, or go on alone after it has ended that."""
        world = None if own_rank() is None else dist.group.WORLD
        if world is not self._world:
            self._world, self._group = world, None
            self._group = dist.new_group(backend="gloo", timeout=PATIENCE) if world is not None else None

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether any rank has set it."""
        if self._group is None:
            return list(flags)
        shared = torch.tensor(flags, dtype=torch.int64, device="cpu")
        dist.all_reduce(shared, group=self._group)
        return list(map(bool, shared.tolist()))

    def gather(self, item: Item) -> list[Item]:
        if self._group is None:
            return [item]
        items = [item] * dist.get_world_size()
        dist.all_gather_object(items, item, self._group)
        return items

    def broadcast(self, item: Item, sender: int) -> Item:
        items = [item]
        if self._group is not None:
            dist.broadcast_object_list(items, sender, self._group)
        return items[0]


def own_rank() -> int | None:
    """None if there is only one."""
    several = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    return dist.get_rank() if several else None


@contextmanager
def leaving_together(folder: Path) -> Iterator[None]:
    """A launcher kills all ranks once one has ended, so each waits for those that are still inside this block."""
    with (folder / ".leaving").open("a+") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        yield
        fcntl.flock(lock, fcntl.LOCK_UN)
        fcntl.flock(lock, fcntl.LOCK_EX)
