"""Tell a climb toward overflow from a jump that levels off, by training on.

The start and the end of a trial cannot: a layer before a norm can grow fifty-fold at first, and then stop.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from amptune.diagnosis.headroom import HORIZON, LIMIT, REGION_BELOW, Outlook
from amptune.diagnosis.sites import Site
from amptune.diagnosis.twin import Judge, Reading
from amptune.trial.loop import Training
from amptune.trial.rig import Step

SHORTEST_STRETCH = 20  # steps; momentum of 0.9 carries a jump on for about as long
STRETCHES = 5  # the first of which repeats the trial


def outlook_of(start: list[Reading], end: list[Reading], others: list[Reading], steps: int) -> Outlook:
    return Outlook([r.peaks for r in start], [r.peaks for r in end], [r.peaks for r in others], steps)


def stretch_of(steps: int) -> int:
    return max(steps, SHORTEST_STRETCH)


def plateau(
    judge: Judge, training: Training, probes: Sequence[Step], sites: Collection[Site]
) -> tuple[list[Reading], list[Reading]] | None:
    """`probes` before and after the first stretch in which all `sites` level off. Any trouble gives None.

    `training` is new and at the first weights: going on with a fresh optimizer would lose the jump's momentum.
    """
    rig, stretch = training.rig, stretch_of(training.steps)
    before: list[Reading] = []
    for count in range(1, STRETCHES + 1):
        while training.number < count * stretch:
            if (alarm := training.advance()) is not None and alarm.kind != "skip":
                return None
        now = rig.moment()
        after = [judge.read(replace(now, draw=p.draw, random=p.random, same_dropout=True), False) for p in probes]
        outlook = outlook_of(before, after, [], stretch)
        highest = max(r.peaks.get(site, 0.0) for r in after for site in sites)
        if any(r.twin_fails or r.hard for r in after) or highest * REGION_BELOW > LIMIT:
            return None
        if before and all(outlook.steps_left(site, least=1.0) >= HORIZON * stretch for site in sites):
            return before, after
        before = after
        rig.restore(now)
    return None
