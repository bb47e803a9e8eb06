"""Progress on stderr: each finding as it is found, a line for each finished trial, and what is going on now."""

from pathlib import Path

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from amptune.formats.files import printable
from amptune.report.wording import OUTCOME_COLOURS, settings_line
from amptune.study.records import Finding, TrialRecord
from amptune.tuning.progress import Progress


class TerminalProgress(Progress):
    """A terminal has one live line for what is going on. A log gets a new one now and then."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False)
        self._spinner = Spinner("dots")
        self._live = Live(self._spinner, console=self._console, transient=True)

    def __enter__(self) -> "TerminalProgress":
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._live.stop()

    def say(self, text: str) -> None:
        self._console.print(Text(printable(text), "dim"), soft_wrap=True)

    def found(self, finding: Finding, again: bool) -> None:
        lines = [Text(printable(f"found {finding.kind} at {finding.place}"), "red")]
        details = [finding.source, finding.message, finding.advice]
        if again:
            lines, details = [], [f"{finding.file}:{finding.line}: " * bool(finding.file) + finding.advice]
        for line in (*lines, *(Text(printable(f"      {text}")) for text in details if text)):
            self._console.print(line, soft_wrap=True)

    def working(self, status: str) -> None:
        self._spinner.update(text=Text(printable(status)))

    def still_working(self, status: str) -> None:
        if not self._console.is_terminal:
            self.say(status)

    def finished(self, record: TrialRecord, resumed: bool) -> None:
        cause, added = record.cause, len(record.added)
        if cause is not None:
            note = cause.kind * (cause.kind != record.outcome) + (
                f" at step {cause.step}" if cause.step is not None else ""
            )
            note += f", {Path(cause.file).name}:{cause.line}" if cause.file else ""
        else:
            note = (f"{record.steps} steps" if record.steps else "twins only") + (
                f", after adding {added} fp32 region{'s' * (added > 1)}" if added else ""
            )
        timing = "(resumed)" if resumed else f"({record.seconds:.1f} s)"
        line = Text.assemble(
            printable(f"{record.number:>4} {record.stage:<9} {settings_line(record.settings):<34} "),
            (record.outcome, OUTCOME_COLOURS[record.outcome]),
            ("  " + printable(f"{note} {timing}").strip(), "dim"),
        )
        self._console.print(line, soft_wrap=True)
