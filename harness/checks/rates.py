"""The rates that checks measure, and how they compare with a baseline's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pydantic import Field

from harness.checks.timing import figure, percentile
from harness.evidence.run import Run
from harness.results.verdict import Check, Finding
from harness.scenario.job import Job
from harness.scenario.options import Options

# A step of milliseconds is hit harder by a lost time slice than the start-up that the share also covers.
_STALLS_PER_WAIT = 2


class RateOptions(Options):
    max_regression: float = Field(
        0.2, ge=0, le=1, description="With --baseline: the share by which a rate may fall, as in 0.2 for 20%."
    )


@dataclass(frozen=True)
class Rate:
    """A rate, and the seconds that the faster and the slower of the steps or calls behind it took."""

    value: float
    fast: float
    slow: float
    cpu_wait: float  # the share of their work for which the ranks waited for a core


@dataclass(frozen=True)
class Change:
    name: str
    then: float
    now: float
    limit: float
    doubt: str | None  # why a fall may be noise

    @property
    def fall(self) -> float:
        return 1 - self.now / self.then

    def finding(self) -> Finding:
        message = f"{self}, where max_regression allows {self.limit:.0%}"
        return Finding(code="regression", message=message, expected=self.then, actual=self.now)

    def __str__(self) -> str:
        change = f"{'fell' if self.fall > 0 else 'rose'} by {abs(self.fall):.0%}"
        return f"{self.name} {change}, from {figure(self.then)} to {figure(self.now)}"


def of(check: Check) -> dict[str, Rate]:
    """By a name that says all that two rates must have in common to be compared."""
    metrics, series = check.metrics, check.series
    found, cpu_wait = {}, metrics.get("cpu_wait_share", 0)
    if check.name == "throughput" and (seconds := series.get("step_seconds")):
        name = "samples_per_sec" if "samples_per_sec" in metrics else "steps_per_sec"
        found[name] = Rate(metrics.get(name, 0), percentile(seconds, 25), percentile(seconds, 75), cpu_wait)
    if check.name == "bandwidth":
        for name in (name for name in metrics if name.endswith("/bus_gb_per_sec")):
            call = name.partition("/")[0]
            fast, slow = (series[f"{call}/latency_{part}_seconds"][-1] for part in ("p50", "p95"))
            found[name] = Rate(metrics[name], fast, slow, cpu_wait)
    return {name: rate for name, rate in found.items() if rate.value > 0}


def cpu_wait(run: Run) -> dict[str, float]:
    """The metric that tells a busy machine from a slow job."""
    return {"cpu_wait_share": max((rank.ended.cpu_wait_share for rank in run.ranks if rank.ended), default=0)}


def compared(job: Job, measurements: Sequence[list[Check]], earlier: list[Check]) -> Iterator[Change]:
    """Each rate at its best over the measurements, since noise only slows a run down."""
    before = {check.name: of(check) for check in earlier}
    for check in measurements[0]:
        options = job.checks.get(check.name)
        for name in of(check):
            if isinstance(options, RateOptions) and (then := before.get(check.name, {}).get(name)):
                rates = [of(one)[name] for checks in measurements for one in checks if name in of(one)]
                best = max(rate.value for rate in rates)
                yield Change(
                    name,
                    then.value,
                    best,
                    options.max_regression,
                    _doubt(then, rates, options.max_regression, job.world_size),
                )


def _doubt(then: Rate, rates: list[Rate], limit: float, ranks: int) -> str | None:
    best, worst = (pick(rates, key=lambda rate: rate.value) for pick in (max, min))
    if best.fast <= then.slow:  # a few slow steps lower a short run's rate as much as a regression does
        return "the times of the two runs overlap"
    floor = (1 - limit) * then.value
    if best.value * best.value / worst.value >= floor:
        return f"its {len(rates)} measurements differ from each other by as much"
    # Ranks wait for each other, so the time that each one waits for a core can add up.
    lost = max(0.0, 1 / (1 - min(best.cpu_wait, 0.99)) - 1 / (1 - min(then.cpu_wait, 0.99)))
    if best.value * (1 + ranks * _STALLS_PER_WAIT * lost) >= floor:
        return (
            f"the machine was busier: a rank waited for a core {best.cpu_wait:.0%} of the time, against"
            f" {then.cpu_wait:.0%}"
        )
    return None
