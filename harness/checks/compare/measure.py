"""Turns what the ranks of a replay report into one relative error for each tensor and step."""

import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from harness.checks.compare.records import Compared, Gap, Quantity
from harness.evidence.run import Run

FLOAT32_UNIT = 2.0**-23
PLAINLY_ROUNDING = 100 * FLOAT32_UNIT
OF_FORWARD, OF_BACKWARD = ("output", "loss"), ("unclipped", "gradient")
_ABOVE_NOISE = 4
_FEWEST_UNITS = 4  # that any value may be off by, so that a noise of exactly zero sets no limit of zero
# A fused Adam computes 1 - 0.999 in float32, which is off by 6e-5. No change of its inputs brings that out as noise.
_OF_ANOTHER_KERNEL = 2e-4
_SHARE_OF_ALL = 0.01  # of the whole gradient's norm, added to each tensor's: one that should be zero is all rounding


@dataclass
class Error:
    step: int
    quantity: Quantity
    tensor: str  # its name in the base
    ranks: list[int]  # where it is largest
    size: float
    floor: float  # the least limit
    only_in: str | None = None
    noise: float = 0  # the most that any perturbation brought about...
    least_noise: float = 0  # ...and what that of one rounding unit did

    @property
    def key(self) -> tuple[int, str, str]:
        return self.step, self.quantity, self.tensor

    @property
    def limit(self) -> float:
        return max(self.floor, _ABOVE_NOISE * self.noise)

    @property
    def least_limit(self) -> float:
        return max(self.floor, _ABOVE_NOISE * self.least_noise)

    @property
    def is_over(self) -> bool:
        return self.size > self.limit


def errors_of(replay: Run, recorded: Run) -> list[Error]:
    """In the order of the steps that every rank has finished."""
    found: list[Error] = []
    losses = [mean_loss(recorded, step) for step in range(1, steps_of(recorded) + 1)]
    typical_loss = max((abs(loss) for loss in losses if loss is not None and math.isfinite(loss)), default=0)
    for step in range(1, steps_of(replay) + 1):
        found += _of_tensors(step, [rank.steps[step - 1][Compared] for rank in replay.ranks])
        own, base = mean_loss(replay, step), losses[step - 1]
        if own is not None and base is not None:
            size = 0 if repr(own) == repr(base) else _ratio(abs(own - base), typical_loss)
            found.append(Error(step, "loss", "", list(range(len(replay.ranks))), size, _FEWEST_UNITS * FLOAT32_UNIT))
    return found


def add_noise(errors: Sequence[Error], noisy: Sequence[Error], is_least: bool) -> None:
    """A loss is a single number, which may come out the same by chance, so it gets the largest noise of any step.

    A gradient gets at least the median noise of its step, if that is small. One that should be zero, as that of a bias
    before a batch norm, depends on the order of a sum and hardly on the weights.
    """
    sizes = {one.key: one.size for one in noisy if math.isfinite(one.size)}
    of_loss = max((size for (_, quantity, _), size in sizes.items() if quantity == "loss"), default=0)
    of_gradients = defaultdict(list)
    for (step, quantity, _), size in sizes.items():
        if quantity in OF_BACKWARD:
            of_gradients[step, quantity].append(size)
    medians = {key: min(statistics.median(values), PLAINLY_ROUNDING) for key, values in of_gradients.items()}
    for error in errors:
        noise = of_loss if error.quantity == "loss" else max(sizes.get(error.key, 0), medians.get(error.key[:2], 0))
        error.noise, error.least_noise = max(error.noise, noise), max(error.least_noise, noise if is_least else 0)


def allow_for_switches(errors: Sequence[Error], last_step: int) -> None:
    """Gives the gradients of a few steps the largest noise of any step, if their outputs and loss agree.

    Where an input of a ReLU or max-pool lies at its edge, rounding switches it, and the gradients jump while the
    outputs do not. A perturbation shows how large such jumps are, but it need not bring about the very same one.
    """
    steps = {error.step for error in errors if error.is_over and error.quantity in OF_BACKWARD}
    if not steps or is_persistent(steps, min(steps), last_step):
        return
    steps &= {error.step for error in errors if error.quantity in OF_FORWARD}
    steps -= {error.step for error in errors if error.is_over and error.quantity in OF_FORWARD}
    largest: dict[object, float] = defaultdict(float)
    for error in errors:
        largest[error.key[1:]] = max(largest[error.key[1:]], error.noise)
    for error in errors:
        if error.step in steps and error.quantity in OF_BACKWARD and not error.only_in:
            error.noise = largest[error.key[1:]]


def is_persistent(steps: Collection[int], first: int, last: int) -> bool:
    """Whether these are most of the steps from the first on. A ReLU that switches affects a step here and there."""
    return first in steps and len(steps) >= max(3, 0.75 * (last - first + 1))


def steps_of(run: Run) -> int:
    return min(len(rank.steps) for rank in run.ranks)


def mean_loss(run: Run, step: int) -> float | None:
    losses = [loss for rank in run.ranks if (loss := rank.steps[step - 1].loss) is not None]
    return sum(losses) / len(losses) if losses else None


def typical_size(errors: Sequence[Error], quantity: Quantity) -> float:
    """The median over the steps of each one's largest error."""
    largest: dict[int, float] = defaultdict(float)
    for error in errors:
        if error.quantity == quantity:
            largest[error.step] = max(largest[error.step], error.size)
    return statistics.median(largest.values()) if largest else 0


def _of_tensors(step: int, of_ranks: Sequence[Compared]) -> Iterator[Error]:
    by_tensor: dict[tuple[Quantity, str], list[tuple[int, Gap]]] = defaultdict(list)
    for rank, compared in enumerate(of_ranks):
        for gap in compared.gaps:
            by_tensor[gap.quantity, gap.tensor].append((rank, gap))
    wholes = {key: _whole(parts) for key, parts in by_tensor.items()}
    has_other_kernel = any(one.is_fused or len(set(one.optimizers)) > 1 for one in of_ranks)
    totals: dict[Quantity, float] = defaultdict(float)
    for _, gap in wholes.values():
        totals[gap.quantity] += gap.reference
    for ranks, gap in wholes.values():
        scale, floor = math.sqrt(gap.reference), _FEWEST_UNITS * gap.unit
        if gap.quantity in ("gradient", "unclipped"):
            scale += _SHARE_OF_ALL * math.sqrt(totals[gap.quantity])
        elif gap.quantity == "update":
            resolution = 2 * gap.unit * math.sqrt(gap.weights)  # a smaller change is lost when it is added to them
            scale = max(scale, resolution)
            floor += _ratio(resolution, scale) + (_OF_ANOTHER_KERNEL if has_other_kernel else 0)
        yield Error(step, gap.quantity, gap.tensor, ranks, _ratio(math.sqrt(gap.error), scale), floor, gap.only_in)


def _whole(parts: Sequence[tuple[int, Gap]]) -> tuple[list[int], Gap]:
    """Adds up the shards of a tensor. Of replicas, or of several calls, the one that differs most counts."""

    def relative(gap: Gap) -> float:
        return _ratio(gap.error, gap.reference)

    worst = {gap.shard: gap for _, gap in sorted(parts, key=lambda part: relative(part[1]))}
    ranks = sorted({rank for rank, gap in parts if relative(gap) >= relative(worst[gap.shard]) / 100})
    sums = {name: sum(getattr(gap, name) for gap in worst.values()) for name in ("error", "reference", "weights")}
    return ranks, max(worst.values(), key=relative).model_copy(update=sums)


def _ratio(error: float, scale: float) -> float:
    """It is never NaN, which would compare as small."""
    ratio = error / scale if scale else math.inf if error else 0.0
    return math.inf if math.isnan(ratio) else ratio
