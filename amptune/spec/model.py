"""The keys of a spec. docs/spec.md describes each."""

import math
import shlex
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from amptune.spec.command import words_of
from amptune.spec.settings import Count, Frozen, Number, Positive, Precision, RegionEntry, Settings, Weight

T = TypeVar("T")

DATA_SHARE = 0.1  # of budget.minutes, at most, for one pass over the data


def _as_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


def _distinct(choices: list[T]) -> list[T]:
    if not choices:
        raise ValueError("needs at least one choice; leave the key out to keep the base value")
    return [choice for i, choice in enumerate(choices) if choice not in choices[:i]]


Choices = Annotated[list[T], BeforeValidator(_as_list), AfterValidator(_distinct)]
Line = Annotated[str, Field(pattern=r"^[^\n\r]*$")]  # goes into a batch script


class Section(Frozen):
    @model_validator(mode="before")
    @classmethod
    def _blank_is_default(cls, data: object) -> object:
        if isinstance(data, dict):
            return {k: v for k, v in data.items() if v is not None or k not in cls.model_fields}
        return data


class Range(Section):
    low: Positive
    high: Positive

    @model_validator(mode="before")
    @classmethod
    def _one_value(cls, data: object) -> object:
        if isinstance(data, list):
            raise ValueError("is a range: write {low: ..., high: ...}")
        return data if isinstance(data, dict | Range) else {"low": data, "high": data}

    @model_validator(mode="after")
    def _ordered(self) -> "Range":
        if self.low > self.high:
            raise ValueError(f"low ({self.low:g}) is above high ({self.high:g}); swap them")
        return self

    def clip(self, value: float) -> float:
        return min(max(value, self.low), self.high)


class WorkloadSpec(Section):
    kind: Annotated[
        Literal["torch", "mmdet", "mmengine", "detectron2", "script"], BeforeValidator(lambda v: str(v).lower())
    ]
    factory: str | None = None
    config: str | None = None
    setup: str | None = None
    checkpoint: str | None = None
    command: str | None = None
    folder: str | None = None  # that the command runs from

    @field_validator("command", mode="before")
    @classmethod
    def _one_line(cls, value: object) -> object:
        command = shlex.join(map(str, value)) if isinstance(value, list) else value
        if isinstance(command, str):
            words_of(command)
        return command

    @field_validator("factory", "setup")
    @classmethod
    def _callable(cls, value: str) -> str:
        where, _, name = value.rpartition(":")
        if not where or not all(part.isidentifier() for part in name.split(".")):
            raise ValueError(f"{value!r} must name a function: write file.py:function or pkg.mod:function")
        return value

    @model_validator(mode="after")
    def _fits_kind(self) -> "WorkloadSpec":
        needed = {"torch": "factory", "script": "command"}.get(self.kind, "config")
        others = ["factory", "config", "command", *(("setup", "checkpoint") if self.kind == "script" else ["folder"])]
        if needed == "config" and self.command is not None:  # the repository's own script builds the config
            if self.setup is not None:
                raise ValueError("takes `command` or `setup`, not both: the command's script does the setting up")
            others = ["factory"]
        for other in others:
            if other != needed and getattr(self, other) is not None:
                raise ValueError(f"kind {self.kind} takes `{needed}`, not `{other}`")
        if getattr(self, needed) is None:
            raise ValueError(f"kind {self.kind} needs `{needed}`")
        return self


class Base(Section):
    """`Settings` as written, before the workload has supplied its defaults."""

    precision: Precision | None = None
    lr: Positive | None = None
    batch_size: Count | None = None
    gpus: Count = 1
    loss_weights: dict[str, Weight] = {}
    overrides: dict[str, Any] = {}
    fp32: tuple[RegionEntry, ...] = ()

    @model_validator(mode="after")
    def _divides(self) -> "Base":
        if self.batch_size is not None and self.batch_size % self.gpus:
            raise ValueError(
                f"batch_size ({self.batch_size}) is the total over all GPUs, "
                f"so it must be a multiple of gpus ({self.gpus})"
            )
        return self

    def completed(self, **defaults: Any) -> Settings:
        return Settings(**{**defaults, **{key: value for key, value in self if value is not None}})


class Space(Section):
    precision: Choices[Precision] | None = None
    lr: Range | None = None
    loss_weights: dict[str, Range] = {}
    batch_size: Choices[Count] | None = None
    gpus: Choices[Count] | None = None
    overrides: dict[str, Choices[Any]] = {}


class Budget(Section):
    trials: Count = 20
    steps: Count = 50
    minutes: Positive | None = None
    memory_gb: Positive | None = None
    scan_seconds: Positive = 30.0
    hang_seconds: Positive | None = None
    first_step_seconds: Positive = 300.0  # for a script to reach its optimizer
    thorough: bool = False  # also run the trials that cannot change the answer
    patch: bool = True  # turn the cure into a source patch

    def data_seconds(self) -> float:
        """For one pass over the data: the scan, or a sweep."""
        return min(self.scan_seconds, DATA_SHARE * 60 * (self.minutes or math.inf))


class Slurm(Section):
    partition: Line | None = None
    account: Line | None = None
    gpus_per_node: Annotated[int, Field(ge=0), Number] = 8  # 0 asks for no GPU: trials are emulated
    cpus_per_task: Count = 4
    mem_gb: Positive | None = None
    minutes: Count = 60
    sbatch: dict[Annotated[str, Field(pattern=r"^[\w-]+$")], Line | int | bool] = {}


class Spec(Section):
    name: str = "study"
    workload: WorkloadSpec
    base: Base = Base()
    space: Space = Space()
    budget: Budget = Budget()
    seed: Annotated[int, Field(ge=0, lt=2**31), Number] = 0
    slurm: Slurm | None = None

    @field_validator("name")
    @classmethod
    def _one_line(cls, name: str) -> str:
        if not name.strip() or len(name) > 200:
            raise ValueError("must be between 1 and 200 characters")
        return name


def file_of(reference: str) -> Path | None:
    """The file in `task.py:build`; None for `pkg.mod:build`."""
    where = reference.rpartition(":")[0]
    return Path(where) if where.endswith(".py") else None
