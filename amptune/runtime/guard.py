"""The guard rides along in the real run, and keeps the first step that goes wrong."""

import copy
import math
import os
import shlex
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from amptune.errors import AmptuneError
from amptune.formats.modes import MIN_SCALE
from amptune.runtime import stepfile
from amptune.runtime.compat import first_nonfinite, norms
from amptune.runtime.regions import unwrap
from amptune.runtime.state import FiniteBuffers, ModuleState, RandomState, Values

SKIPS_IN_A_ROW = 10  # once the scale has settled; an ordinary overflow costs one or two


class TrainingFault(RuntimeError):
    """The guard stopped the run. `file` holds the step, unless it could not be saved."""

    def __init__(self, message: str, file: Path | None = None) -> None:
        super().__init__(message)
        self.file = file


@dataclass(frozen=True)
class _Start:
    number: int
    batch: Any
    attributes: Values
    random: RandomState
    weights: dict[str, torch.Tensor] | None = None  # None while the model still has them


class Guard:
    """Watches a training for what a short trial cannot see, at the cost of one host sync a step.

        guard = amptune.Guard(model, "guard", scaler=scaler)
        for batch in loader:
            with guard.step(batch), torch.autocast("cuda"):
                losses = guard.check(compute_losses(model, batch))
            ...  # backward and optimizer, as before

    `batch` is what the workload's `Task.losses` takes. Under DDP every rank makes a guard and calls `check`.

    Args:
        folder: Where steps are saved.
        scaler: The GradScaler, to notice its scale collapsing.
        on_fault: "stop" raises `TrainingFault` on every rank; "warn" prints and goes on.
        max_gb: The most that `folder` may hold. Earlier files are kept, since the first fault matters most.
        zero_steps: How long a term that was not zero must stay exactly zero.
        spec: Named in the command that is printed.
    """

    def __init__(
        self,
        model: nn.Module,
        folder: str | os.PathLike[str] = "guard",
        *,
        scaler: Any = None,
        on_fault: str = "stop",
        max_gb: float = 20.0,
        zero_steps: int = 50,
        spec: str = "base.yaml",
    ) -> None:
        if on_fault not in ("stop", "warn"):
            raise AmptuneError(f'on_fault is "stop" or "warn", not {on_fault!r}')
        if not (max_gb > 0 and zero_steps >= 1):
            raise AmptuneError("max_gb and zero_steps must be positive")
        self.model, self.folder, self.scaler = unwrap(model), Path(folder).expanduser(), scaler
        self.on_fault, self.max_gb, self.zero_steps, self.spec = on_fault, max_gb, zero_steps, spec
        self.steps = 0  # set it when resuming, so that files carry the run's own step numbers
        self.saved: list[Path] = []
        self._attributes: ModuleState | None = None  # found at the first step, when weights are loaded and placed
        self._buffers: FiniteBuffers | None = None
        self._start: _Start | None = None
        self._previous: _Start | None = None
        self._scale: float | None = None
        self._settled = False
        self._skipped: list[_Start] = []
        self._alive: Counter[str] = Counter()  # steps in a row on which each term was not zero
        self._zeros: dict[str, tuple[int, _Start | None]] = {}
        self._reported = False
        several = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        self._rank = dist.get_rank() if several else 0
        self._ranks = dist.new_group(backend="gloo") if several else None

    @property
    def in_step(self) -> bool:
        return self._start is not None

    @contextmanager
    def step(self, batch: Any) -> Iterator[None]:
        """Wrap the forward pass. If it raises, the step is saved and the exception goes on."""
        self.begin(batch)
        try:
            yield
        except Exception as error:
            self.failed(error)
            raise

    def begin(self, batch: Any) -> None:
        """What `step` does on entry, for a loop that cannot be wrapped."""
        if self._attributes is None:
            self._attributes, self._buffers = ModuleState(self.model), FiniteBuffers(self.model)
        self._start = _Start(
            self.steps,
            copy.copy(batch) if isinstance(batch, dict | list) else batch,
            self._attributes.capture(),
            RandomState.capture(),
        )
        self.steps += 1

    def check(self, losses: Any) -> Any:
        """Call with the loss, or a dict of its terms, before the optimizer steps. Returns them unchanged."""
        start, self._start = self._start, None
        if start is None:
            raise AmptuneError("call guard.check once inside `with guard.step(batch):`")
        terms = losses if isinstance(losses, Mapping) else {"loss": losses}
        fault = self._find_fault({k: v for k, v in terms.items() if isinstance(v, torch.Tensor)}, start)
        self._previous = start
        fresh, self._reported = fault is not None and not self._reported, fault is not None
        first = self._first_rank(fresh)
        if first is not None:
            outcome = [self._save(*fault) if fault and first == self._rank else None]
            if self._ranks is not None:  # also keeps the others from ending the job before the file is whole
                dist.broadcast_object_list(outcome, first, self._ranks)
            if self.on_fault == "stop" and outcome[0] is not None:
                raise TrainingFault(*outcome[0])
        return losses

    def failed(self, error: Exception) -> None:
        """The forward pass raised. Other ranks are not waited for: they may be inside a collective."""
        start, self._start = self._start, None
        if start is not None and not isinstance(error, torch.cuda.OutOfMemoryError):
            self._save(f"the forward pass raised {type(error).__name__}: {error!s:.200}", start)

    def _find_fault(self, terms: dict[str, torch.Tensor], start: _Start) -> tuple[str, _Start] | None:
        buffers = self._buffers.now() if self._buffers else {}
        one = torch.ones((), device=next((term.device for term in terms.values()), None))
        size = torch.stack([norm.to(one) for norm in norms(list(buffers.values()))]).sum() if buffers else one
        scale = one if self.scaler is None else self.scaler.scale(one).reshape(())
        means = (term.detach().to(one).mean() for term in terms.values())
        buffer_size, loss_scale, *values = torch.stack([size, scale, *means]).tolist()
        collapse = self._track_scale(loss_scale)
        for name, value in zip(terms, values):
            if not math.isfinite(value):
                return f"{name} is {value}", start
        if not math.isfinite(buffer_size) and (poisoned := first_nonfinite(buffers)):
            return f"the buffer {poisoned} is no longer finite", start
        return collapse or self._track_zeros(dict(zip(terms, values)), start)

    def _track_scale(self, scale: float) -> tuple[str, _Start] | None:
        """While steps are being skipped the weights stand still, so they are the first skipped step's too."""
        before, self._scale = self._scale, scale
        if before is None or self._previous is None:
            return None
        if scale >= before:
            self._settled, self._skipped = True, []
            return None
        self._skipped.append(self._skipped[0] if self._skipped else self._previous)
        if scale < MIN_SCALE or (self._settled and len(self._skipped) >= SKIPS_IN_A_ROW):
            return (
                f"the loss scale has collapsed to {scale:.3g}, {len(self._skipped)} skipped steps later",
                self._skipped[0],
            )
        return None

    def _track_zeros(self, values: dict[str, float], start: _Start) -> tuple[str, _Start] | None:
        fault = None
        for name, value in values.items():
            if value:
                self._alive[name] += 1
                self._zeros.pop(name, None)
            elif name in self._alive:
                count, first = self._zeros.get(name, (0, None))
                # Copying the weights is dear, so a term that is often zero is saved as of its last step.
                if not count and self._alive[name] >= self.zero_steps:
                    first = replace(start, weights=self._weights(start))
                self._alive[name], self._zeros[name] = 0, (count + 1, first)
                if count + 1 == self.zero_steps:
                    fault = (f"{name} fell to exactly 0 and stayed there for {self.zero_steps} steps", first or start)
        return fault

    def _first_rank(self, faulty: bool) -> int | None:
        if self._ranks is None:
            return 0 if faulty else None
        nobody = dist.get_world_size()
        lowest = torch.tensor(self._rank if faulty else nobody)
        dist.all_reduce(lowest, dist.ReduceOp.MIN, self._ranks)
        return None if lowest == nobody else int(lowest)

    def _weights(self, start: _Start) -> dict[str, torch.Tensor]:
        """The state dict, with its buffers as they were before the forward pass."""
        before = {f"{path}.{name}".lstrip("."): contents for (path, name), (_, contents) in start.attributes.items()}
        state = {key: before.get(key, value) for key, value in self.model.state_dict().items()}
        return {key: value.to("cpu", copy=True) for key, value in state.items() if isinstance(value, torch.Tensor)}

    def _save(self, reason: str, start: _Start) -> tuple[str, Path | None]:
        where = f"at step {start.number}" + (f" on rank {self._rank}" if self._ranks is not None else "")
        file: Path | None = None
        try:
            names = (f"step-{start.number}-rank-{self._rank}{f'-{n}' if n else ''}.pth" for n in range(10**6))
            target = next(self.folder / name for name in names if not (self.folder / name).exists())
            attributes = {key: contents for key, (_, contents) in start.attributes.items()}
            weights = start.weights or self._weights(start)
            step = stepfile.StepFile(
                start.number, reason, weights, attributes, start.batch, start.random, self._scale, self._rank
            )
            used = sum(earlier.stat().st_size for earlier in self.folder.glob("step-*.pth"))
            stepfile.save(step, target, self.max_gb * 2**30 - used)
            self.saved.append(file := target)
            advice = "next: " + shlex.join(["amptune", "diagnose", self.spec, "--replay", str(file)])
        except Exception as error:  # the fault matters more than the failure to keep it
            advice = f"the step could not be saved: {error}"
        message = f"amptune guard: {where}, {reason}\n{advice}"
        print(message, file=sys.stderr, flush=True)
        return message, file
