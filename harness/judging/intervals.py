"""Plans how a run of a few steps passes through a script's intervals and reaches its end.

The counters that a run has shown are extended in a straight line, to the real update at which each condition first
holds. The short run then visits those updates in turn. For a script that logs every 100 steps, saves every 500 and ends
at 40,000, its updates 2, 3 and 5 stand for 100, 500 and 40,000. All conditions see the same moment, so the log is also
written at 500, and conditions that only some ranks test stay in step with the others.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from harness.evidence.run import Run
from harness.instruments.counters import Counter, Counters, Pretence

_FIRST_UPDATE = 2  # the earlier ones show what a step does when nothing is due
_MOST_MOMENTS = 8
_SMALLEST_INTERVAL = 5  # shorter ones come by themselves, and often alternate between phases that must stay in order
_NEAR = 2  # updates, within which two limits are taken for the same end


@dataclass(frozen=True)
class Trend:
    """A counter that moves steadily, and what it is tested against."""

    counter: Counter
    start: float  # its value at update 0
    rate: float  # for each update
    counts_epochs: bool = False  # it moves less often than once in an update

    def at(self, update: int) -> int:
        return round(self.start + self.rate * update)

    @property
    def location(self) -> str:
        return self.counter.site.rpartition(":")[0]

    @property
    def is_division(self) -> bool:
        return self.counter.form in ("multiple", "remainder")

    @property
    def is_ending(self) -> bool:
        return self.counter.form in ("limit", "loop")

    def due(self, after: int = 0) -> list[int]:
        """Returns the next real updates that matter to it: two for `step % 100 == 99`, and otherwise one."""
        bound, now = self.counter.bound, self.at(after + 1)
        if not self.is_division:
            return [math.ceil((bound - self.start) / self.rate)]
        to_go = (bound - now % bound) / self.rate
        if self.counter.form == "remainder":
            return [after + math.ceil(to_go), after + 1 + math.ceil(to_go)]
        rate, interval = int(self.rate), int(bound)
        common = math.gcd(rate, interval)
        if now % common:  # it is tested for each micro-batch, and holds in the middle of a step
            return [after + 1 + math.floor(to_go)]
        period = interval // common
        return [after + 1 + (-now // common * pow(rate // common, -1, period) % period or period)]


@dataclass(frozen=True)
class Timetable:
    trends: list[Trend]
    moments: dict[int, int]  # an update of the short run -> the real one that it stands for

    @property
    def last_update(self) -> int:
        return max(self.moments, default=0)

    @property
    def pending(self) -> list[Trend]:
        """What the script has yet to reach."""
        return [one for one in self.trends if not one.counter.was_reached]

    def intervals(self, first_epoch_end: int) -> Iterator[Pretence]:
        for trend in (one for one in self.trends if not one.is_ending):
            counter = trend.counter
            pretence = Pretence(site=counter.site, bound=counter.bound, outcome=not counter.outcome)
            if trend.counts_epochs:
                pretence.first = first_epoch_end
            elif trend.is_division:
                pretence.values = {own: trend.at(real) for own, real in self.moments.items()}
            else:
                due = (own for own, real in self.moments.items() if real == trend.due()[0])
                pretence.first = pretence.last = next(due, None)
            yield pretence

    def endings(self, last_epoch_from: int, last_update: int) -> Iterator[Pretence]:
        """Loops skip to their last turn, and limits are reached.

        Limits that hold within a step or two of each other keep that order, as `is_last = step == total - 1` must hold
        before `while step < total` stops.
        """
        endings = [one for one in self.pending if one.is_ending]
        due = [one.due()[0] for one in endings if one.counter.form == "limit" and not one.counts_epochs]
        for trend in endings:
            counter = trend.counter
            is_only_bound = sum(other.counter.site == counter.site for other in self.trends) == 1
            bound = None if is_only_bound or counter.form == "loop" else counter.bound
            pretence = Pretence(site=counter.site, bound=bound, outcome=not counter.outcome)
            if trend.counts_epochs:
                pretence.first = last_epoch_from if counter.form == "loop" else last_update
            elif counter.form == "loop":
                pretence.first = last_update
            else:
                own = trend.due()[0]
                pretence.first = last_update - max(other - own for other in due if other <= own + _NEAR)
                pretence.last = pretence.first if counter.is_equality else None
            yield pretence


def timetable(run: Run, has_real_epochs: bool, twice: bool = False) -> Timetable:
    """With `twice`, the longest interval comes round a second time."""
    found = trends(run)
    by_step = [one for one in found if not (one.counts_epochs or one.is_ending or one.counter.was_reached)]
    # The earliest limit may be the end of a warm-up, so only what lies beyond all of them is sure never to come.
    end = max(ends(found), default=None) if has_real_epochs else None
    dues = [one.due() for one in by_step]
    moments = sorted({real for due in dues if end is None or due[0] <= end for real in due})
    moments = moments if len(moments) <= _MOST_MOMENTS else [moments[0], *moments[1 - _MOST_MOMENTS :]]
    if twice and moments:
        moments += [
            real for one in by_step if one.is_division and moments[-1] in one.due() for real in one.due(moments[-1])
        ]
    return Timetable(found, dict(enumerate(sorted(set(moments)), _FIRST_UPDATE)))


def ends(found: list[Trend]) -> list[int]:
    """Returns the updates at which the limits and loops over steps may end the real run."""
    endings = (one for one in found if one.is_ending and not (one.counts_epochs or one.counter.was_reached))
    return [one.due()[0] for one in endings]


def trends(run: Run) -> list[Trend]:
    """A division whose counter differs between ranks is left alone, since it may share out the data."""
    seen: dict[tuple[str, float, bool], list[Trend | None]] = defaultdict(list)
    for rank in (rank for rank in run.ranks if rank.has(Counters)):
        for counter in rank[Counters].counters:
            seen[counter.site, counter.bound, counter.is_on_right].append(_trend(counter))
    return [
        first
        for first, *others in seen.values()
        if first and all(other and (not first.is_division or other.at(1) == first.at(1)) for other in others)
    ]


def _trend(counter: Counter) -> Trend | None:
    """Returns the line that the counter follows, or None if it is no counter that can be brought forward.

    A division needs an exact line, apart from restarts at each epoch. It is left alone if each update adds a multiple
    of its interval, which is how gradient accumulation looks. A comparison only needs to move towards its bound, as a
    count of tokens does, and must not have reached it.
    """
    points = sorted(counter.values.items())
    is_division = counter.form in ("multiple", "remainder")
    if not math.isfinite(counter.bound) or (counter.was_reached and not is_division):
        return None
    if len(points) < 2:  # a loop that is still in its first turn
        return Trend(counter, 0, 1, counts_epochs=True)
    points = points[1:] if len(points) > 3 and points[0][0] == 0 else points  # the set-up may test it too
    rates = [(value - before) / (update - earlier) for (earlier, before), (update, value) in pairwise(points)]
    (first_update, first), (last_update, last) = points[0], points[-1]
    if not is_division:
        rate = (last - first) / (last_update - first_update)
        if not rate or (counter.bound - last) * rate <= 0 or any(one * rate < 0 for one in rates):
            return None
        is_by_epoch = abs(rate) < 1
        is_event = is_by_epoch and (counter.is_equality or counter.form == "threshold")
        return None if is_event else Trend(counter, last - rate * last_update, rate, is_by_epoch)
    rising = [one for one in rates if one > 0]
    if not rising or counter.bound != int(counter.bound):
        return None
    if (last - first) < (last_update - first_update) and min(rates) >= 0:
        is_due = counter.form == "multiple" and not counter.was_reached
        return Trend(counter, first, 1, counts_epochs=True) if is_due else None
    rate = statistics.mode(rising)
    is_exact = rate == int(rate) and 2 * rising.count(rate) > len(rising) and 0 not in rates
    if not is_exact or rate % counter.bound == 0 or counter.bound < _SMALLEST_INTERVAL * (rate == 1):
        return None
    return Trend(counter, first - rate * first_update, rate)
