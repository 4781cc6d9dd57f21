"""Finds a device that multiplies matrices more slowly than others of its model.

A busy machine makes some samples slow, and a slow device all of them. So a suspect's best time, in a second run, must
still be far above the usual time of its peers.
"""

import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from harness import wording
from harness.checks.base import Runs, probe, require_complete
from harness.checks.compute.values import reports
from harness.checks.timing import duration
from harness.evidence.run import Run
from harness.results.verdict import Finding
from harness.scenario.job import Job

_SAMPLES_TO_CONFIRM = 60
_HINT = "Look for throttling (the check `hosts` does), a low power limit, or another process on that device."


@dataclass(frozen=True)
class Timing:
    best: float
    median: float
    model: int | None  # None where ranks share the GPU, so that its speed cannot be compared


def timings(run: Run) -> dict[int, Timing]:
    return {
        rank.rank: Timing(
            min(one["seconds"]), statistics.median(one["seconds"]), None if one["is_shared"] else one["model"]
        )
        for rank in run.ranks
        for one in reports(rank, "timed")
    }


def examine(
    job: Job, runs: Runs, first: Mapping[int, Timing], asked: dict[str, Any], ratio: float
) -> tuple[list[Finding], str]:
    """The slow devices, and else a remark."""
    if not (fastest := _of_peers(first, lambda timing: timing.best)):
        return [], "no two devices are alike, so their speed was not compared"
    if not (suspects := [rank for rank, usual in fastest.items() if first[rank].best > ratio * usual]):
        return [], ""
    options = asked | {"samples": _SAMPLES_TO_CONFIRM}
    run = runs.get(probe(job, "compute again", "harness.rank.probes.compute:time_products", options))
    require_complete(run)
    again = timings(run)
    usual = _of_peers(again, lambda timing: timing.median)
    findings = [
        Finding(
            code="slow_device",
            message=f"rank {rank} takes {duration(again[rank].best)} for a matrix product, "
            f"{again[rank].best / usual[rank]:.1f} times as long as like devices",
            rank=rank,
            ranks=[rank],
            expected=usual[rank],
            actual=again[rank].best,
            hint=_HINT,
        )
        for rank in suspects
        if again[rank].best > ratio * usual[rank]
    ]
    return findings, f"{wording.ranks(suspects)} seemed slow, which a second run did not confirm"


def _of_peers(timed: Mapping[int, Timing], seconds: Callable[[Timing], float]) -> dict[int, float]:
    """For each rank that has peers, the median time of its model. Of two devices, the faster counts."""
    by_model = defaultdict(list)
    for timing in timed.values():
        by_model[timing.model].append(seconds(timing))
    usual = {model: statistics.median_low(times) for model, times in by_model.items() if model and len(times) > 1}
    return {rank: usual[timing.model] for rank, timing in timed.items() if timing.model in usual}
