"""A built workload on its device, in its precision, ready to take steps."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from amptune.errors import AmptuneError
from amptune.formats.modes import MODES, Mode
from amptune.precision.backend import Backend, half_dtype
from amptune.precision.state import Carried, RandomState, Values, seeded
from amptune.spec import Settings
from amptune.trial import data
from amptune.trial.data import Draw
from amptune.workloads.task import Task, as_terms, place

FP32 = MODES["fp32"]
Terms = dict[str, torch.Tensor]


@dataclass(frozen=True, eq=False)
class Weights:
    """The parameters at one moment, kept on the CPU."""

    values: tuple[torch.Tensor, ...]


@dataclass(frozen=True, eq=False)
class Step:
    """All that is needed to run one step again."""

    weights: Weights
    carried: Values
    random: RandomState
    draw: Draw | None  # None for a batch that the guard saved
    batch: Any = None  # loaded from `draw` if None
    number: int = 0
    training: bool = True
    same_dropout: bool = False  # as its twin, on CUDA; otherwise as when the step first ran


class Rig:
    def __init__(
        self, task: Task, settings: Settings, backend: Backend, heartbeat: Callable[[], None] = lambda: None
    ) -> None:
        self.task, self.settings, self.backend, self.heartbeat = task, settings, backend, heartbeat
        self.mode = settings.mode
        self.model = task.model.to(backend.device)
        if not self.model.training:  # otherwise leave alone the parts that the factory froze
            self.model.train()
        if any(map(is_lazy, (*self.model.parameters(), *self.model.buffers()))):
            with torch.no_grad():  # lazy modules take their shapes from a first batch
                task.losses(
                    self.model, place(self.load(Draw((0, len(task.dataset) - 1), 0)), backend.device, torch.float32)
                )
        if self.mode.half_weights:
            self.model.to(half_dtype(self.mode))
        self.parameters = dict(self.model.named_parameters())
        self.carried = Carried(self.model)
        self.forward_passes = 0
        self.last_mode = self.mode  # of the latest forward pass

    def load(self, draw: Draw) -> Any:
        self.heartbeat()
        return data.load(self.task, draw)

    def forward(self, batch: Any, mode: Mode, training: bool = True) -> Terms:
        """The unweighted loss terms. The caller holds `backend.arithmetic(mode)`."""
        self.forward_passes, self.last_mode = self.forward_passes + 1, mode
        self.heartbeat()
        if mode.half_weights or not self.backend.emulated:
            batch = place(batch, self.backend.device, half_dtype(mode if mode.half_weights else FP32))
        with self.backend.autocast(mode):
            if not training and callable(self.task.evaluate):
                self.task.evaluate(self.model, batch)
                return {}
            return as_terms(self.task.losses(self.model, batch))

    def total(self, terms: Terms) -> torch.Tensor:
        weights = ((self.settings.weight(name), term) for name, term in terms.items())
        first, *rest = (term if weight == 1 else weight * term for weight, term in weights)
        return sum(rest, first)

    def optimizer(self) -> torch.optim.Optimizer:
        optimizer = self.task.optimizer(self.model.parameters(), self.settings.lr)
        if not hasattr(optimizer, "param_groups"):
            raise AmptuneError(f"Task.optimizer must return an Optimizer, not {type(optimizer).__name__}")
        return optimizer

    def zero_grad(self) -> None:
        """Without the walk over every module that `Module.zero_grad` takes."""
        for parameter in self.parameters.values():
            parameter.grad = None

    def weights(self) -> Weights:
        return Weights(tuple(p.detach().to("cpu", copy=True) for p in self.parameters.values()))

    def moment(self, draw: Draw | None = None, number: int = 0) -> Step:
        """The model as it is now."""
        return Step(self.weights(), self.carried.capture(), RandomState.capture(), draw, number=number)

    def restore(self, step: Step, widen: bool = False) -> None:
        """Go back to `step`. `widen` turns half weights into fp32 ones, for their twin."""
        self.zero_grad()
        for parameter, value in zip(self.parameters.values(), step.weights.values):
            dtype = torch.float32 if widen and value.is_floating_point() else value.dtype
            if parameter.dtype == dtype:
                parameter.data.copy_(value)
            else:
                parameter.data = value.to(parameter.device, dtype, copy=True)
        self.carried.restore(step.carried)
        if widen:
            self.model.float()
        step.random.restore()

    def name_of(self, index: int) -> str | None:
        """A sample's file name, where the dataset has one."""
        if self.task.sample_name is not None:
            return self.task.sample_name(index)
        try:
            with seeded(0):
                sample = data.load_sample(self.task.dataset, index, 0)
        except data.SampleError:
            return None
        keys = ("file_name", "filename", "img_path", "path", "file", "name")
        return next((str(sample[k]) for k in keys if k in sample), None) if isinstance(sample, Mapping) else None
