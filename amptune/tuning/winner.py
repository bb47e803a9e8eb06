"""Which of the stable, learning configs to emit. Short-run loss plays no part."""

import statistics
from collections.abc import Callable, Sequence

from amptune.spec import Settings
from amptune.study.records import TrialRecord

SPEED_TIE = 0.05


def choose(
    candidates: Sequence[TrialRecord], precisions: Sequence[str], distance: Callable[[Settings], float]
) -> TrialRecord | None:
    """Speed picks precision, batch size and GPU count; distance from the base settles the rest.

    Where nothing was timed, the order of `precisions` stands in for speed.
    """
    if not candidates:
        return None

    def preference(record: TrialRecord) -> int:
        return precisions.index(record.settings.precision)

    speeds: dict[tuple[object, ...], list[float]] = {}
    for record in candidates:
        if record.samples_per_second:
            speeds.setdefault(_layout(record), []).append(record.samples_per_second)
    if speeds:  # trials that differ only in rate or weights are timings of one thing
        typical = {layout: statistics.median(timings) for layout, timings in speeds.items()}
        fastest = [r for r in candidates if typical.get(_layout(r), 0) >= (1 - SPEED_TIE) * max(typical.values())]
    else:
        fastest = [r for r in candidates if preference(r) == min(map(preference, candidates))]
    return min(fastest, key=lambda r: (distance(r.settings), preference(r), len(r.settings.fp32), r.number))


def _layout(record: TrialRecord) -> tuple[object, ...]:
    return record.settings.precision, record.settings.batch_size, record.settings.gpus
