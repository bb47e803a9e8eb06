"""Whether a stable trial also learned. A rate of 1e-16 is stable and worthless."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from amptune.spec import Settings
from amptune.study.records import Finding, TrialRecord

FAIR_SHARE = 0.2  # of the reference's gain
NOISE = 3.0  # standard errors over the fixed batches
TERM_GAIN = 0.1  # a reference that takes less than this share off a term asks nothing of it
# To condemn the user's own settings takes more: a converged checkpoint gains a little from any lower rate.
CLEAR_GAIN = 0.25
CLEAR_DROP = 0.1  # in units of the loss


@dataclass(frozen=True)
class Gain:
    share: float  # of the starting loss
    error: float
    drop: float


def term_gain(record: TrialRecord, term: str) -> Gain:
    return _gain(record.loss_before.get(term, ()), record.loss_after.get(term, ()))


def total_gain(record: TrialRecord, weighted_as: Settings) -> Gain:
    def total(losses: dict[str, tuple[float, ...]]) -> list[float]:
        return [sum(batch) for batch in zip(*([weighted_as.weight(t) * v for v in losses[t]] for t in losses))]

    return _gain(total(record.loss_before), total(record.loss_after))


def best(records: Iterable[TrialRecord]) -> TrialRecord | None:
    """The stable run that does most for all its terms."""

    def score(record: TrialRecord) -> float:
        return sum(max(term_gain(record, term).share, -1.0) for term in record.loss_before)

    return max((record for record in records if record.stable), key=score, default=None)


def shortfall(record: TrialRecord, reference: TrialRecord, base: Settings, each_term: bool) -> Finding | None:
    """What `record` fails to learn that `reference` does. Smaller batches have seen less, and owe less."""
    share = FAIR_SHARE * min(1.0, record.settings.batch_size / reference.settings.batch_size)
    owed = total_gain(reference, base)
    pairs: list[tuple[str | None, Gain, Gain]] = []
    if each_term:
        terms = [term for term in reference.loss_before if term in record.loss_before and base.weight(term)]
        pairs = [(t, term_gain(record, t), term_gain(reference, t)) for t in terms]
    elif owed.share >= CLEAR_GAIN and owed.drop >= CLEAR_DROP:
        pairs = [(None, total_gain(record, base), owed)]
    for term, own, theirs in pairs:
        real = theirs.share > max(TERM_GAIN, NOISE * theirs.error)
        if real and own.share < share * theirs.share and theirs.share - own.share > NOISE * own.error:
            verb = "falls" if own.share >= 0 else "rises"
            return Finding(
                kind="not-learning",
                message=f"at a learning rate of {record.settings.lr:.3g} {term or 'the loss'} {verb} by "
                f"{abs(own.share):.1%}; in fp32 at {reference.settings.lr:.3g} it falls by {theirs.share:.0%}",
                advice=f"use a rate nearer {reference.settings.lr:.3g}",
                term=term,
                precision=record.settings.precision,
            )
    return None


def _gain(before: Iterable[float], after: Iterable[float]) -> Gain:
    pairs = list(zip(before, after))
    size = statistics.fmean(abs(b) for b, _ in pairs) if pairs else 0.0
    if not size:
        return Gain(0.0, 0.0, 0.0)
    drop = statistics.fmean(b - a for b, a in pairs)
    # The spread of each batch's own share, since batches can differ widely in their level of loss.
    shares = [max((b - a) / max(abs(b), size / 10), -1.0) for b, a in pairs]
    error = statistics.stdev(shares) / math.sqrt(len(shares)) if len(shares) > 1 else 0.0
    return Gain(drop / size, error, drop)
