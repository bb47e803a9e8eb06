"""How close half-precision values come to overflow, and where they are heading."""

from collections.abc import Sequence
from dataclasses import dataclass

from amptune.diagnosis.sites import Site
from amptune.diagnosis.tracer import Op, Tracer
from amptune.study.records import Headroom

REGION_BELOW = 2.0  # less headroom than this earns a region: the next batch may well be twice as large
WARN_BELOW = 8.0
TREND_BELOW = 16.0  # with less than this, growth is extrapolated
HORIZON = 10.0  # trial lengths over which it is
REPORTED = 25  # components

Peaks = dict[Site, float]


def _size(op: Op) -> float:
    """Large negative values outside matrix products are masks, and are meant to be at the limit."""
    if op.backward or not op.half:
        return 0.0
    return op.peak if op.flops else op.high


def peaks(trace: Tracer) -> Peaks:
    found: Peaks = {}
    for op in trace.ops:
        if (size := _size(op)) > found.get(op.site, 0.0):
            found[op.site] = size
    return found


@dataclass(frozen=True)
class Ceiling:
    """No half value may reach this, apart from known constants."""

    value: float
    constants: frozenset[float]
    trend: str = ""

    def first_above(self, trace: Tracer) -> tuple[Op, float] | None:
        sizes = ((op, _size(op)) for op in trace.ops)
        return next(((op, size) for op, size in sizes if size >= self.value and size not in self.constants), None)


class Outlook:
    """The peaks of several batches at a trial's start, and of the same batches at its end."""

    def __init__(self, start: Sequence[Peaks], end: Sequence[Peaks], limit: float, steps: int) -> None:
        self.limit, self.steps = limit, steps
        seen: dict[Site, list[float]] = {}
        for batch in (*start, *end):
            for site, size in batch.items():
                seen.setdefault(site, []).append(size)
        # What is the same in every batch, before and after training, cannot creep over the limit.
        fixed = {site for site, sizes in seen.items() if len(sizes) > 2 and min(sizes) == max(sizes)}
        self.constants = frozenset(seen[site][0] for site in fixed)
        self.sites = {
            site: (_highest(start, site), _highest(end, site)) for site in seen if site not in fixed
        }

    def ceiling(self) -> Ceiling | None:
        """The level that a region must bring every value under, if any is too close."""
        for site, (start, end) in sorted(self.sites.items(), key=lambda item: max(item[1])):
            if max(start, end) * REGION_BELOW > self.limit:
                return Ceiling(self.limit / REGION_BELOW, self.constants, self.trend(site))
            if start and end * TREND_BELOW > self.limit and end + HORIZON * (end - start) > self.limit:
                return Ceiling(0.99 * end, self.constants, self.trend(site))
        return None

    def tightest(self) -> Site | None:
        """The place to warn about, if there is one."""
        site = max(self.sites, key=lambda site: max(self.sites[site]), default=None)
        return site if site is not None and max(self.sites[site]) * WARN_BELOW > self.limit else None

    def trend(self, site: Site) -> str:
        start, end = self.sites[site]
        if not start or end < 1.05 * start:
            return ""
        left = (self.limit - end) / (end - start) * self.steps
        return f"; they grew from {start:.4g} in {self.steps} steps, and at that pace overflow in {left:.0f} more"

    def table(self) -> tuple[Headroom, ...]:
        rows: dict[str, tuple[float, float]] = {}
        for site, (start, end) in sorted(self.sites.items(), key=lambda item: -max(item[1])):
            if len(rows) == REPORTED:
                break
            known = rows.get(site.component, (0.0, 0.0))
            rows[site.component] = max(known[0], start), max(known[1], end)
        return tuple(Headroom(component=c, start=s, end=e, limit=self.limit) for c, (s, e) in rows.items())


def _highest(batches: Sequence[Peaks], site: Site) -> float:
    return max((batch.get(site, 0.0) for batch in batches), default=0.0)
