"""What a search tells whoever is watching. This one tells nobody."""

from pathlib import Path

from amptune.study.plan import Plan
from amptune.study.records import TrialRecord


class Progress:
    def say(self, text: str) -> None:
        pass

    def started(self, number: int, plan: Plan) -> None:
        pass

    def polled(self, number: int, folder: Path) -> None:
        """Called many times a second while the trial in `folder` runs."""

    def stopped(self, number: int) -> None:
        pass

    def finished(self, record: TrialRecord, resumed: bool) -> None:
        pass
