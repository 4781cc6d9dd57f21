"""Step times, as the checks that measure speed read and write them."""

import math
from collections.abc import Iterable

from harness.evidence.run import RankEvidence
from harness.evidence.training import Step, Timing

WARMUP_STEPS = 3


def timed_steps(rank: RankEvidence, warmup: int) -> list[Step]:
    """The steps after warm-up. A run that is shorter keeps its last."""
    return [step for step in rank.steps[warmup:] or rank.steps[-1:] if step[Timing].seconds > 0]


def compute_seconds(step: Step) -> float:
    return step[Timing].seconds - step[Timing].waiting_seconds


def percentile(values: Iterable[float], percent: float) -> float:
    """Interpolated, as numpy's is."""
    ordered = sorted(values)
    position = (len(ordered) - 1) * percent / 100
    below, above = ordered[math.floor(position)], ordered[math.ceil(position)]
    return below + (above - below) * (position % 1)


def figure(value: float) -> str:
    """'0.412', '41.2', '41,235'."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def duration(seconds: float) -> str:
    return f"{figure(seconds)} s" if seconds >= 1 else f"{figure(seconds * 1000)} ms"
