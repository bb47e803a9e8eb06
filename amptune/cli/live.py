"""Progress on stderr: a line for each finished trial, and in a terminal a live bar for each running one."""

import time
from pathlib import Path

from rich import progress as bars
from rich.console import Console
from rich.text import Text

from amptune.formats.files import printable
from amptune.report.wording import OUTCOME_COLOURS, settings_line
from amptune.study.folder import read_steps
from amptune.study.plan import Plan
from amptune.study.records import TrialRecord
from amptune.tuning.progress import Progress

REFRESH_SECONDS = 0.25


class TerminalProgress(Progress):
    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False)
        self._bars = bars.Progress(
            bars.SpinnerColumn(),
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(bar_width=16),
            bars.TextColumn("{task.fields[note]}", markup=False),
            bars.TimeElapsedColumn(),
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._running: dict[int, tuple[bars.TaskID, Plan, float]] = {}

    def __enter__(self) -> "TerminalProgress":
        self._bars.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._bars.stop()

    def say(self, text: str) -> None:
        self._console.print(Text(printable(text), "dim"), soft_wrap=True)

    def started(self, number: int, plan: Plan) -> None:
        label = printable(f"{number:>2} {plan.stage:<9} {settings_line(plan.settings)}")
        self._running[number] = self._bars.add_task(label, total=plan.steps, note=""), plan, 0.0

    def polled(self, number: int, folder: Path) -> None:
        task, plan, refreshed = self._running[number]
        if self._bars.disable or time.monotonic() - refreshed < REFRESH_SECONDS:
            return
        self._running[number] = task, plan, time.monotonic()
        steps = read_steps(folder)
        done = steps[-1].step + 1 if steps else 0
        note = f"step {done}/{plan.steps}" if 0 < done < plan.steps or not plan.probe else "comparing with fp32"
        self._bars.update(task, completed=min(done, plan.steps - 0.5), note=note)

    def stopped(self, number: int) -> None:
        self._bars.remove_task(self._running.pop(number)[0])

    def finished(self, record: TrialRecord, resumed: bool) -> None:
        cause, added = record.cause, len(record.added)
        if cause is not None:
            note = cause.kind * (cause.kind != record.outcome) + (
                f" at step {cause.step}" if cause.step is not None else ""
            )
            note += f", {Path(cause.file).name}:{cause.line}" if cause.file else ""
        else:
            note = f"{record.steps} steps" + (f", after adding {added} fp32 region{'s' * (added > 1)}" if added else "")
        timing = "(resumed)" if resumed else f"({record.seconds:.1f} s)"
        line = Text.assemble(
            printable(f"{record.number:>4} {record.stage:<9} {settings_line(record.settings):<34} "),
            (record.outcome, OUTCOME_COLOURS[record.outcome]),
            ("  " + printable(f"{note} {timing}").strip(), "dim"),
        )
        self._console.print(line, soft_wrap=True)
