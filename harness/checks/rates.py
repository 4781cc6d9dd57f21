"""The rates that checks measure, and how they compare with a baseline's."""

from collections.abc import Iterator
from dataclasses import dataclass

from pydantic import Field

from harness.checks.timing import figure, percentile
from harness.results.verdict import Check, Finding
from harness.scenario.job import Job
from harness.scenario.options import Options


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


@dataclass(frozen=True)
class Change:
    name: str
    then: float
    now: float
    limit: float
    noisy: bool  # a few slow steps lower a short run's rate as much as a regression does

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
    found = {}
    if check.name == "throughput" and (seconds := series.get("step_seconds")):
        name = "samples_per_sec" if "samples_per_sec" in metrics else "steps_per_sec"
        found[name] = Rate(metrics.get(name, 0), percentile(seconds, 25), percentile(seconds, 75))
    if check.name == "bandwidth":
        for name in (name for name in metrics if name.endswith("/bus_gb_per_sec")):
            call = name.partition("/")[0]
            fast, slow = (series[f"{call}/latency_{part}_seconds"][-1] for part in ("p50", "p95"))
            found[name] = Rate(metrics[name], fast, slow)
    return {name: rate for name, rate in found.items() if rate.value > 0}


def compared(job: Job, checks: list[Check], earlier: list[Check]) -> Iterator[Change]:
    before = {check.name: of(check) for check in earlier}
    for check in checks:
        options = job.checks.get(check.name)
        for name, now in of(check).items():
            if isinstance(options, RateOptions) and (then := before.get(check.name, {}).get(name)):
                yield Change(name, then.value, now.value, options.max_regression, noisy=now.fast <= then.slow)
