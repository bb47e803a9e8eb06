"""The kinds of trial that a search asks for."""

from dataclasses import dataclass
from typing import Any

from amptune.spec import Settings, Spec
from amptune.study.plan import Plan
from amptune.study.records import Stage


@dataclass
class Plans:
    spec: Spec
    steps: int  # more than the budget's, if only a slower warm-up was fair to the base rate
    replays: tuple[str, ...] = ()

    def control(self, settings: Settings, **changes: Any) -> Plan:
        """True fp32, whatever memory that takes."""
        return self._plan("control", settings.but(precision="fp32", fp32=()), measure=False, true_fp32=True, **changes)

    def repair(self, settings: Settings) -> Plan:
        return self.control(settings).model_copy(update={"stage": "repair", "budgeted": True, "repairs": True})

    def allowlist(self, settings: Settings) -> Plan:
        """Everything that can be tested: twins, the hard samples and a sweep of the data."""
        return self._real("allowlist", settings, True, sweep_seconds=self.spec.budget.scan_seconds, candidate=True)

    def search(self, settings: Settings) -> Plan:
        return self._real("search", settings, False, budgeted=True, candidate=True)

    def confirm(self, settings: Settings, probe: bool = False, **changes: Any) -> Plan:
        return self._real("confirm", settings, probe, seen_before=True, **changes)

    def margin(self, settings: Settings, **changes: Any) -> Plan:
        return self._plan(
            "margin", settings, measure=False, margin=True, true_fp32=settings.precision == "fp32", **changes
        )

    def replay(self, settings: Settings) -> Plan:
        return self._real("replay", settings, True, steps=0, ranks=1)

    def _real(self, stage: Stage, settings: Settings, probe: bool, **changes: Any) -> Plan:
        """On as many ranks, and within as much memory, as the user's run."""
        fields = {"ranks": settings.gpus, "memory_gb": self.spec.budget.memory_gb, **changes}
        return self._plan(stage, settings, probe=probe, replays=self.replays if probe else (), **fields)

    def _plan(self, stage: Stage, settings: Settings, **fields: Any) -> Plan:
        return Plan(stage=stage, settings=settings, **{"steps": self.steps, "seed": self.spec.seed, **fields})
