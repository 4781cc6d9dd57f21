"""Measures rates, and finds a straggler, a job that has become slower, and memory that keeps growing."""

import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from harness import wording
from harness.evidence.position import Locator
from harness.judging.base import Judgement, passed, unverified
from harness.judging.timing import WARMUP_STEPS, duration, figure
from harness.live.judges import Judge
from harness.live.judges.history import Floors, StepTimes
from harness.live.protocol import Report
from harness.live.ranks import Rank, Ranks, numbers
from harness.results.verdict import ChartSpec, Finding

_RECENT_STEPS = 20
_STRAGGLER_SHARE, _STRAGGLER_SECONDS, _LASTING_SECONDS = 0.2, 0.01, 10
_WINDOW_SECONDS = 20  # and at least _RECENT_STEPS steps
_SLOWER, _SLOW_WINDOWS = 1.25, 3
_RISES, _LEAST_GROWTH, _LEAST_GROWTH_SHARE = 6, 64 << 20, 0.05
_LINES = 5  # ranks in the chart
_MOST_PLACES = 200

Timing = tuple[int, float, float, float, int]


@dataclass
class _Measured:
    recent: deque[Timing] = field(default_factory=lambda: deque(maxlen=_RECENT_STEPS))
    history: StepTimes = field(default_factory=StepTimes)
    profile: Counter[str] = field(default_factory=Counter)  # since a straggler was first suspected
    memory: dict[str, Floors] = field(default_factory=lambda: {"memory": Floors(), "GPU memory": Floors()})
    seconds: float = 0  # the medians of the recent steps
    own: float = 0
    steps: int = 0  # the sums since the warm-up
    total_seconds: float = 0
    samples: int = 0


@dataclass(frozen=True)
class _Suspicion:
    since: float
    step: int  # the first slow one


class Throughput(Judge):
    check = "throughput"

    def __init__(self, ranks: Ranks, flops_per_step: float | None = None, peak_flops: float | None = None) -> None:
        super().__init__(ranks)
        self._flops_per_step, self._peak_flops = flops_per_step, peak_flops
        self._measured: dict[int, _Measured] = defaultdict(_Measured)
        self._suspects: dict[int, _Suspicion] = {}
        self._stragglers: set[int] = set()
        self._were_compared: set[int] = set()
        self._window_began: tuple[float, int] | None = None
        self._window: deque[tuple[float, float]] = deque(maxlen=256)  # step times, and the waiting for cores in them
        self._windows: deque[tuple[float, float, int]] = deque(maxlen=_SLOW_WINDOWS)  # the same, and the first step
        self._best: tuple[float, float, int] | None = None

    def note(self, rank: Rank, report: Report) -> None:
        own = self._measured[rank.number]
        for timing in report.timings:
            step, seconds, own_seconds, _, samples = timing
            if step > WARMUP_STEPS:
                own.recent.append(timing)
                own.history.add(step, seconds, own_seconds)
                own.steps += 1
                own.total_seconds += seconds
                own.samples += samples
        if report.timings and own.recent:
            own.seconds = statistics.median(timing[1] for timing in own.recent)
            own.own = statistics.median(timing[2] for timing in own.recent)
        if self._suspects and len(own.profile) < _MOST_PLACES:
            own.profile.update(report.profile)
        own.memory["memory"].add(report.host_bytes)
        own.memory["GPU memory"].add(report.gpu_bytes)

    def judge(self, now: float, is_over: bool) -> Iterator[Finding]:
        timed = [rank for rank in self.ranks.values() if len(self._measured[rank.number].recent) == _RECENT_STEPS]
        if not timed:
            return
        yield from self._find_stragglers(timed, now)
        steps = self.ranks.steps()
        began, first_step = self._window_began = self._window_began or (now, steps)
        queued: dict[str, float] = defaultdict(float)
        for rank in timed:
            queued[rank.hello.host] += sum(one[3] for one in self._measured[rank.number].recent) / _RECENT_STEPS
        self._window.append(
            (statistics.median(self._measured[one.number].seconds for one in timed), max(queued.values()))
        )
        if now - began >= _WINDOW_SECONDS and steps - first_step >= _RECENT_STEPS:
            seconds, waiting = map(statistics.median, zip(*self._window, strict=True))
            self._windows.append((seconds, waiting, first_step))
            self._window_began = None
            self._window.clear()
            yield from self._find_slowdown()
            yield from self._find_growth(timed, steps)

    def _find_stragglers(self, timed: list[Rank], now: float) -> Iterator[Finding]:
        """Waiting makes all step times equal, so only a rank's own work can tell.

        A straggler's median is above that of the median rank with the same model by a fifth of a step, for 10 seconds
        and 20 steps. For example, it works for 80 ms of an 82 ms step while the others work for 20 ms.
        """
        alike = defaultdict(list)
        for rank in timed:
            alike[rank.facts.model, rank.facts.times_waits].append(rank)
        suspects = {}
        for group in (group for group in alike.values() if len(group) > 1):
            self._were_compared.update(rank.number for rank in group)
            typical = sorted(group, key=lambda rank: self._measured[rank.number].own)[(len(group) - 1) // 2]
            usual = self._measured[typical.number]
            limit = usual.own + max(_STRAGGLER_SHARE * usual.seconds, _STRAGGLER_SECONDS)
            slow = [rank for rank in group if self._measured[rank.number].own > limit]
            for rank in slow:
                suspects[rank.number] = self._suspects.get(rank.number) or _Suspicion(
                    now, _onset(self._measured[rank.number].recent, limit)
                )
            proved = [
                rank
                for rank in slow
                if rank.number not in self._stragglers
                and now - suspects[rank.number].since >= _LASTING_SECONDS
                and rank.steps - suspects[rank.number].step >= 2 * _RECENT_STEPS
            ]
            if proved:
                self._stragglers.update(numbers(proved))
                worst = max(proved, key=lambda rank: self._measured[rank.number].own)
                yield self._straggler(worst, numbers(proved), suspects[worst.number].step, usual)
        if suspects.keys() - self._stragglers and not self._suspects.keys() - self._stragglers:
            for own in self._measured.values():
                own.profile.clear()
        self._suspects = suspects

    def _straggler(self, rank: Rank, slow: list[int], step: int, usual: _Measured) -> Finding:
        own = self._measured[rank.number]
        what = "works" if rank.facts.times_waits else "waits for its data loader"
        message = (
            f"rank {rank.number} holds the others up from step {step}: it {what} for {duration(own.own)} a step, "
            f"and they for {duration(usual.own)}"
        )
        location, hint = None, "No function stands out in its stack. Look at its GPU's clock and at its batches' sizes."
        if place := _place_of_loss(own, usual):
            phase, function, line = place.split("\n", 2)
            location = Locator(rank.hello.cwd).display(line)
            message += f"; it loses the time in {function}, {f'during {phase}' if phase else 'outside the model'}"
            hint = "Look for work that only this rank does there, and then at its disk and device."
        if others := [number for number in slow if number != rank.number]:
            hint += f" It is the slowest, beside {wording.ranks(others)}."
        return Finding(
            code="straggler",
            message=message,
            rank=rank.number,
            ranks=slow,
            step=step,
            location=location,
            expected=usual.own,
            actual=own.own,
            hint=hint,
        )

    def _find_slowdown(self) -> Iterator[Finding]:
        """The job has become slower if three windows in a row are a quarter slower than its best three were.

        Time for which the ranks wait for a core is left out, since that comes and goes with the machine's other work.
        """
        if len(self._windows) < _SLOW_WINDOWS:
            return
        slowest = max(self._windows)
        self._best = min(self._best or slowest, slowest)
        before, queued_before, _ = self._best
        fastest = min(seconds - max(0.0, queued - queued_before) for seconds, queued, _ in self._windows)
        if fastest > max(_SLOWER * before, before + _STRAGGLER_SECONDS) and not self._suspects:
            now, step = self._windows[-1][0], self._windows[0][2]
            yield Finding(
                code="slowed_down",
                severity="warning",
                message=f"the job has become slower: since about step {step} a step takes {duration(now)}, "
                f"and near step {self._best[2]} it took {duration(before)}",
                step=step,
                expected=before,
                actual=now,
                hint="No single rank is to blame. In the report, longer waits point to the network, and longer work to "
                "the data, the storage or the GPUs' clocks.",
            )

    def _find_growth(self, timed: list[Rank], steps: int) -> Iterator[Finding]:
        """Memory keeps growing if its floor rose steadily in each of six periods, by 64 MiB and 5% in all."""
        growing = defaultdict(list)
        for rank in timed:
            for kind, floors in self._measured[rank.number].memory.items():
                floors.end_window(steps)
                if len(last := floors.values[1:][-_RISES - 1 :]) > _RISES:
                    growth = last[-1][0] - last[0][0]
                    is_steady = all(later[0] - earlier[0] > growth / _RISES / 4 for earlier, later in pairwise(last))
                    if is_steady and growth > max(_LEAST_GROWTH, _LEAST_GROWTH_SHARE * last[0][0]):
                        growing[kind].append((growth, rank.number, last[0], last[-1]))
        for kind, found in growing.items():
            growth, number, (before, first_step), (after, last_step) = max(found)
            yield Finding(
                code="memory_grows",
                severity="warning",
                message=f"the {kind} of rank {number} keeps growing: from {wording.size(before)} at step {first_step} "
                f"to {wording.size(after)} at step {last_step}",
                ranks=sorted(one[1] for one in found),
                rank=number,
                step=first_step,
                expected=before,
                actual=after,
                hint="Does a list or a sum keep each step's tensors? Keep `loss.item()` instead. "
                "A cache that is still filling looks the same.",
            )

    def conclude(self) -> Judgement:
        rates = self.rates(recent=False)
        if not rates:
            return unverified("not_watched", f"the job ended within its {WARMUP_STEPS} steps of warm-up")
        total, ranks = self.total(rates), list(self.ranks.values())
        unit = "samples" if "samples_per_sec" in total else "steps"
        headline = (
            f"{figure(total[f'{unit}_per_sec'])} {unit}/s, with a mean step of {duration(1 / total['steps_per_sec'])}"
        )
        more = [f"The MFU is {figure(100 * total['mfu'])}%." if "mfu" in total else ""]
        if "mfu" not in total:
            more.append(f"For the MFU, add {'--peak-flops' if self._flops_per_step else '--flops-per-step'}.")
        if not self._best:
            more.append("The job has been too short to show a slowdown or growing memory.")
        judgement = passed(headline, *more)
        if len(ranks) > 1 and (hidden := numbers(rank for rank in ranks if not rank.facts.times_waits)):
            why = f"the waits of {wording.ranks(hidden)} could not be timed, so only a slow data loader could be found"
            judgement = unverified("not_watched", f"{why}\n{judgement.message}")
        elif len(ranks) > 1 and (alone := sorted(self.ranks.keys() - self._were_compared)):
            why = f"no {_RECENT_STEPS} steps of {wording.ranks(alone)} could be compared with those of a like rank"
            judgement = unverified("not_watched", f"{why}\n{judgement.message}")
        judgement.metrics = total
        judgement.rank_metrics = {
            rank: {f"device/{name}": value for name, value in own.items()} for rank, own in rates.items()
        }
        self._add_chart(judgement)
        return judgement

    def rates(self, recent: bool) -> dict[int, dict[str, float]]:
        """Of each rank, over its last steps or over all."""
        rates = {}
        for number, own in sorted(self._measured.items()):
            steps, seconds, samples = own.steps, own.total_seconds, own.samples
            if recent:
                steps, seconds = len(own.recent), sum(one[1] for one in own.recent)
                samples = sum(one[4] for one in own.recent)
            if seconds > 0:
                rate = rates[number] = {"steps_per_sec": steps / seconds, "compute_seconds_median": own.own}
                if samples:
                    rate["samples_per_sec"] = samples / seconds
                if self._flops_per_step:
                    rate["flops_per_sec"] = self._flops_per_step / self.ranks.world_size * steps / seconds
                    if peak := self._peak_flops or self.ranks[number].facts.peak_flops:
                        rate["mfu"] = rate["flops_per_sec"] / peak
        return rates

    def total(self, rates: dict[int, dict[str, float]]) -> dict[str, float]:
        def each(name: str) -> list[float]:
            return [own[name] for own in rates.values() if name in own]

        total = {"steps": self.ranks.steps(), "steps_per_sec": min(each("steps_per_sec"), default=0)}
        total |= {name: sum(each(name)) for name in ("samples_per_sec", "flops_per_sec") if each(name)}
        return total | ({"mfu": statistics.fmean(each("mfu"))} if each("mfu") else {})

    def _add_chart(self, judgement: Judgement) -> None:
        """Of many ranks it shows the stragglers, the next slowest and the median one."""
        measured = {number: own for number, own in self._measured.items() if own.steps}
        width = max(own.history.width for own in measured.values())
        for own in measured.values():
            while own.history.width < width:
                own.history.widen()
        slowest = sorted(measured, key=lambda number: (number not in self._stragglers, -measured[number].own))
        shown = sorted(slowest if len(slowest) <= _LINES else [*slowest[: _LINES - 1], slowest[len(slowest) // 2]])
        whole = measured[slowest[0]].history.means(1)
        judgement.series = {
            "step": [min((index + 1) * width, self.ranks.steps()) for index in range(len(whole))],
            "step_seconds": whole,
            **{f"compute_seconds/{number}": measured[number].history.means(2) for number in shown},
        }
        judgement.rank_series = {
            number: {"step_seconds": own.history.means(1), "compute_seconds": own.history.means(2)}
            for number, own in measured.items()
        }
        what = "own work" if all(rank.facts.times_waits for rank in self.ranks.values()) else "time in its loader"
        labels = {"step_seconds": "whole step", **{f"compute_seconds/{number}": f"rank {number}" for number in shown}}
        title = f"Step time, and each rank's {what}"
        judgement.chart = ChartSpec(kind="lines", title=title, unit="ms", scale=1000, labels=labels)


def _onset(recent: Iterable[Timing], limit: float) -> int:
    """The step from which the slow steps outnumber the others by most."""
    lead, best = 0, (0, 0)
    for step, _, own, _, _ in reversed(list(recent)):
        lead += 1 if own > limit else -1
        best = max(best, (lead, step))
    return best[1]


def _place_of_loss(own: _Measured, usual: _Measured) -> str | None:
    """The place in which the rank spends the most seconds of a step beyond the typical rank's, if it explains much."""

    def seconds(measured: _Measured, place: str) -> float:
        return measured.seconds * measured.profile[place] / max(1, measured.profile.total())

    excess = {place: seconds(own, place) - seconds(usual, place) for place in own.profile if place}
    place = max(excess, key=excess.__getitem__, default=None)
    return place if place and excess[place] > (own.own - usual.own) / 4 else None
