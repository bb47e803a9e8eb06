"""Steps that the guard saved, as steps that can be replayed."""

import itertools
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

import torch

from amptune.diagnosis.replay import Replayer
from amptune.errors import AmptuneError
from amptune.precision import stepfile
from amptune.precision.packing import Packer
from amptune.trial import data
from amptune.trial.rig import FP32, Rig, Step, Weights

LOOKUP_SECONDS = 20.0  # for finding a saved sample in the dataset
_NAME_KEYS = ("file_name", "filename", "img_path", "path")


def load_step(path: Path, rig: Rig) -> Step:
    own = Packer()
    for draw in itertools.islice(data.random_draws(len(rig.task.dataset), rig.settings.batch_per_gpu, 0), 3):
        with suppress(data.SampleError):
            own.pack(rig.load(draw))
    saved = stepfile.load(path, own.classes)
    values = []
    for name, parameter in rig.parameters.items():
        if name not in saved.weights or saved.weights[name].shape != parameter.shape:
            raise AmptuneError(f"{path} is from another model: it has no {name} of shape {tuple(parameter.shape)}")
        values.append(saved.weights[name].to(parameter.dtype))
    carried = rig.carried.capture()
    for key, value in saved.attributes.items():
        home = carried.get(key, (None,))[0]
        if isinstance(value, torch.Tensor):
            value = value.to(home) if isinstance(home, torch.Tensor) else value.to(rig.backend.device)
        carried[key] = (home if isinstance(value, torch.Tensor) and isinstance(home, torch.Tensor) else value, value)
    return Step(Weights(tuple(values)), carried, saved.random, None, saved.batch, saved.number)


def culprit(replayer: Replayer, step: Step) -> tuple[int | None, int | None, str | None]:
    """The item of a saved batch that fails in fp32 alone: its position, dataset index and file name."""
    size = _length(step.batch)
    parts = [_take(step.batch, size, [position] * min(size, 2)) for position in range(size)]
    failing = [i for i, part in enumerate(parts) if not replayer.run(replace(step, batch=part), FP32).ok]
    if not failing or 1 < size == len(failing):
        return None, None, None
    item = _take(step.batch, size, failing[:1])
    name = next((PurePath(v).name for k, v in _leaves(item) if k in _NAME_KEYS and isinstance(v, str)), None)
    return failing[0], _index_of(replayer.rig, item, name), name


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


def _index_of(rig: Rig, item: Any, name: str | None) -> int | None:
    """By file name, or else by equal tensors, which finds it unless it was augmented."""

    def tensors(batch: Any) -> list[torch.Tensor]:
        return [leaf.nan_to_num() for _, leaf in _leaves(batch) if isinstance(leaf, torch.Tensor)]

    wanted, deadline = tensors(item), time.monotonic() + LOOKUP_SECONDS
    for index in itertools.takewhile(lambda _: time.monotonic() < deadline, range(len(rig.task.dataset))):
        rig.heartbeat()
        if name is not None:
            if PurePath(rig.name_of(index) or "").name == name:
                return index
            continue
        with suppress(data.SampleError):
            found = tensors(rig.load(data.Draw((index,), 0)))
            if wanted and len(found) == len(wanted) and all(map(torch.equal, found, wanted)):
                return index
    return None
