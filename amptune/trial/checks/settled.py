"""Whether a confirmation may end early, since nothing in it is on its way anywhere but down."""

import math
from dataclasses import replace
from functools import partial

from amptune.diagnosis.headroom import GROWTH
from amptune.judge.losses import Change
from amptune.trial.probes import Probes
from amptune.trial.watch import Watch


def has_settled(probes: Probes, watch: Watch, stretch: int) -> bool:
    """The last `stretch` steps are held against as many before them. The cheap questions come first."""
    earlier, later = watch.gradient_norms[-2 * stretch : -stretch], watch.gradient_norms[-stretch:]
    if not earlier or not all(map(math.isfinite, (*earlier, *later))) or max(later) > GROWTH * max(earlier):
        return False
    if watch.fixed is None or not watch.fixed.finite or probes.training.mode.rounds_updates:
        return False
    return _values_are_flat(probes) and _has_learned(probes, watch)


def _values_are_flat(probes: Probes) -> bool:
    training = probes.training
    compare = partial(probes.twins.compare, regions=training.added_regions, silent=False)
    untrained = probes.untrained.get(probes.cure.regions)
    first = untrained[0] if untrained else compare(probes.first_steps[0])
    now = compare(probes.steps(replace(training.snapshot(), random=probes.start.random))[0])  # the same dropout
    probes.forget_steps()
    if first.hard or now.hard or not first.peaks:
        return False
    top = max(first.peaks.values())
    for site, size in now.peaks.items():
        was = first.peaks.get(site, size)
        # A small one may have grown, if by growing as much again it would not pass the model's largest.
        if size > GROWTH * was and size * size / was > top:
            return False
    return True


def _has_learned(probes: Probes, watch: Watch) -> bool:
    """So plainly that the judge will not ask for the same training in fp32, which would be of another length."""
    assert watch.fixed is not None
    before, after = watch.fixed.before, watch.fixed.losses()
    if before.keys() != after.keys():
        return False
    change = Change(before, after, {name: probes.training.settings.weight(name) for name in after})
    return all(change.of_term(name).falls_plainly for name in after)
