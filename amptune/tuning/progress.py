"""Follow a search as it runs. Subclass `Progress`; the base class only writes to the logger "amptune"."""

import logging
from pathlib import Path

from amptune.study.plan import Plan
from amptune.study.records import TrialRecord


class Progress:
    def say(self, text: str) -> None:
        logging.getLogger("amptune").info("%s", text)

    def started(self, number: int, plan: Plan) -> None:
        pass

    def polled(self, number: int, folder: Path) -> None:
        """Called many times a second while the trial in `folder` runs."""

    def stopped(self, number: int) -> None:
        pass

    def finished(self, record: TrialRecord, resumed: bool) -> None:
        logging.getLogger("amptune").info("trial %d (%s) is %s", record.number, record.stage, record.outcome)
