"""What can be told of a loader's samples without loading them."""

import operator
from typing import Any

MAX_AHEAD = 64  # batches that a trainer or a prefetcher may hold before it uses them


def as_indices(asked: Any) -> tuple[int, ...]:
    try:
        return tuple(map(_index_in, asked))
    except TypeError:  # a stream, a loader that makes no batches, or keys that are no numbers
        return ()


def with_index(key: Any, index: int) -> Any:
    """A key like this one, for another sample."""
    if not isinstance(key, tuple):
        return index
    return tuple(index if _is_index(part) else part for part in key)


def _index_in(key: Any) -> int:
    """A batch sampler may send switches along with each index, as YOLOX's does for its mosaics."""
    numbers = [part for part in key if _is_index(part)] if isinstance(key, tuple) else [key]
    return operator.index(numbers[0] if len(numbers) == 1 else None)  # type: ignore[arg-type]


def _is_index(part: Any) -> bool:
    return hasattr(part, "__index__") and not isinstance(part, bool)


def file_name(dataset: Any, index: int) -> str | None:
    """torchvision's folders keep their file names beside the samples."""
    listed = getattr(dataset, "samples", None)
    entry = listed[index] if isinstance(listed, list) and index < len(listed) else None
    return entry[0] if isinstance(entry, tuple) and isinstance(entry[0], str) else None
