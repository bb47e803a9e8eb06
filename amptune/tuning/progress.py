"""Follow a search as it runs. Subclass `Progress`; the base class only writes to the logger "amptune"."""

import logging
from pathlib import Path

from amptune.study.plan import Plan
from amptune.study.records import Finding, TrialRecord


class Progress:
    def say(self, text: str) -> None:
        logging.getLogger("amptune").info("%s", text)

    def found(self, finding: Finding, again: bool) -> None:
        """A fault, as soon as it is found. It comes `again` with its cure."""
        self.say(finding.advice if again else f"{finding.kind} {finding.place}: {finding.message}")

    def working(self, status: str) -> None:
        """What is being done and why, and the time left. Called a few times a second, from another thread."""

    def still_working(self, status: str) -> None:
        """The same for a log, a few times a minute."""
        self.say(status)

    def started(self, number: int, plan: Plan) -> None:
        pass

    def polled(self, number: int, folder: Path) -> None:
        """Called many times a second while the trial in `folder` runs."""

    def stopped(self, number: int) -> None:
        pass

    def finished(self, record: TrialRecord, resumed: bool) -> None:
        logging.getLogger("amptune").info("trial %d (%s) is %s", record.number, record.stage, record.outcome)
