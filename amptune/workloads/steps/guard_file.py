"""A file that the guard saved, as a source of one step."""

import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Any

import torch

from amptune.diagnosis.replay import ModelStep, Snapshot
from amptune.diagnosis.step import Samples, Step
from amptune.errors import AmptuneError
from amptune.runtime import stepfile
from amptune.runtime.packing import Packer
from amptune.workloads.steps import batches
from amptune.workloads.steps.live_task import NAME_KEYS, LiveTask

LOOKUP_SECONDS = 20.0  # for finding a saved sample in the dataset


@dataclass(frozen=True, eq=False)
class SavedStep(ModelStep):
    live: LiveTask
    position: int | None = None  # in the saved batch, of the one item that is left of it

    def narrowed(self, passing: Step) -> Sequence[Step]:
        """Each item alone, but twice over, since BatchNorm refuses a batch of one."""
        size = _length(self.batch) if self.position is None else 0
        return [replace(self, batch=_take(self.batch, size, [i] * min(size, 2)), position=i) for i in range(size)]

    def samples(self) -> Samples:
        if self.position is None:
            return Samples("the saved batch")
        item = _take(self.batch, _length(self.batch), [0])
        name = next((PurePath(v).name for k, v in _leaves(item) if k in NAME_KEYS[:4] and isinstance(v, str)), None)
        if (index := _index_of(self.live, item, name)) is None:
            return Samples(f"item {self.position} of the saved batch", name=name)
        return Samples(f"sample {index}", index, self.live.name_of(index))


def load_step(path: Path, live: LiveTask) -> SavedStep:
    own = Packer()
    for batch_id in itertools.islice(batches.random_batches(len(live.task.dataset), live.settings.batch_per_gpu, 0), 3):
        with suppress(batches.SampleError):
            own.pack(live.load(batch_id))
    saved = stepfile.load(path, own.classes)
    for name, parameter in live.parameters.items():
        if name not in saved.weights or saved.weights[name].shape != parameter.shape:
            raise AmptuneError(f"{path} is from another model: it has no {name} of shape {tuple(parameter.shape)}")
    weights = tuple(saved.weights[name].to(parameter.dtype) for name, parameter in live.parameters.items())
    attributes = live.attributes.capture()
    for key, value in saved.attributes.items():
        home = attributes.get(key, (None,))[0]
        if isinstance(value, torch.Tensor):
            value = value.to(home) if isinstance(home, torch.Tensor) else value.to(live.backend.device)
        attributes[key] = (home if isinstance(value, torch.Tensor) and isinstance(home, torch.Tensor) else value, value)
    return SavedStep(live, Snapshot(weights, attributes, saved.random), saved.batch, saved.number, same_dropout=False)


def _is_per_sample(value: Any) -> bool:
    """A list of samples, as opposed to the list of columns that torch's collation makes of tuples."""
    if not isinstance(value, list):
        return isinstance(value, torch.Tensor) and value.dim() > 0
    return not (
        value and all(isinstance(item, torch.Tensor) and item.dim() and len(item) == len(value[0]) for item in value)
    )


def _length(batch: Any) -> int:
    if isinstance(batch, Mapping):
        return next((len(value) for value in batch.values() if isinstance(value, list | torch.Tensor)), 0)
    if _is_per_sample(batch):
        return len(batch)
    return _length(batch[0]) if isinstance(batch, list | tuple) and batch else 0


def _take(batch: Any, size: int, positions: list[int], top: bool = True) -> Any:
    if isinstance(batch, Mapping):
        return {key: _take(value, size, positions, False) for key, value in batch.items()}
    if (_is_per_sample(batch) or (isinstance(batch, list) and not top)) and len(batch) == size:
        return batch[positions] if isinstance(batch, torch.Tensor) else [batch[i] for i in positions]
    if type(batch) in (list, tuple):
        return type(batch)(_take(column, size, positions, False) for column in batch)
    return batch


def _leaves(value: Any, key: object = None) -> Iterator[tuple[object, Any]]:
    """Each value with its key, which the pytree of torch 2.1 cannot give."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item, key)
    elif isinstance(value, Mapping) or (
        hasattr(value, "__dict__") and not isinstance(value, torch.Tensor) and not callable(value)
    ):
        for name, item in (value if isinstance(value, Mapping) else vars(value)).items():
            yield from _leaves(item, name) if not str(name).startswith("__") else ()
    else:
        yield key, value


def _index_of(live: LiveTask, item: Any, name: str | None) -> int | None:
    """By file name, or else by equal tensors, which finds it unless it was augmented."""

    def tensors(batch: Any) -> list[torch.Tensor]:
        return [leaf.nan_to_num() for _, leaf in _leaves(batch) if isinstance(leaf, torch.Tensor)]

    wanted, deadline = tensors(item), time.monotonic() + LOOKUP_SECONDS
    for index in itertools.takewhile(lambda _: time.monotonic() < deadline, range(len(live.task.dataset))):
        live.heartbeat()
        if name is not None:
            if PurePath(live.name_of(index) or "").name == name:
                return index
            continue
        with suppress(batches.SampleError):
            found = tensors(live.load(batches.BatchId((index,), 0)))
            if wanted and len(found) == len(wanted) and all(map(torch.equal, found, wanted)):
                return index
    return None
