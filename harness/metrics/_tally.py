"""The arithmetic of a logged metric: over time on one rank, then across ranks."""

import math
from collections.abc import Callable, Sequence

import torch

from harness.metrics._group import op_name

Reduction = str | Callable[[torch.Tensor], torch.Tensor | float]

_KNOWN_FUNCTIONS: dict[object, str] = {
    torch.mean: "mean",
    torch.sum: "sum",
    torch.min: "min",
    torch.max: "max",
    sum: "sum",
    min: "min",
    max: "max",
}


def checked_reduction(reduce_fx: Reduction) -> Reduction:
    """The name of a reduction that can be kept as a running value, or else the user's function."""
    return _KNOWN_FUNCTIONS.get(reduce_fx, reduce_fx) if callable(reduce_fx) else op_name(reduce_fx, "reduce_fx")


def as_scalar(value: torch.Tensor | float) -> torch.Tensor:
    """A float64 copy: sums stay exact, and the caller may go on changing its own tensor."""
    if not isinstance(value, torch.Tensor):
        return torch.tensor(float(value), dtype=torch.float64, device="cpu")
    if value.is_mps:  # has no float64
        value = value.cpu()
    return value.reshape(()).to(torch.float64, copy=True)


class Tally:
    """One rank's values of one metric, over a step or an epoch."""

    def __init__(self, reduction: Reduction) -> None:
        self.weight = 0.0
        self._reduction = reduction
        self._values: list[torch.Tensor] = []  # one running value, unless the reduction is the user's function

    def add(self, value: torch.Tensor, weight: float) -> None:
        if weight == 0:  # an empty batch, whose mean is NaN
            return
        self.weight += weight
        if self._reduction == "mean":
            value = value * weight
        if self._values and isinstance(self._reduction, str):
            so_far = self._values.pop().to(value.device)
            fold = {"min": torch.minimum, "max": torch.maximum}.get(self._reduction, torch.add)
            value = fold(so_far, value)
        self._values.append(value)

    def result(self) -> torch.Tensor:
        if not self._values:
            return as_scalar(0 if self._reduction == "sum" else math.nan)
        if callable(self._reduction):
            device = self._values[-1].device
            return as_scalar(self._reduction(torch.stack([value.to(device) for value in self._values])))
        return self._values[0] / self.weight if self._reduction == "mean" else self._values[0].clone()


def across_ranks(parts: Sequence[tuple[torch.Tensor, float]], reduction: Reduction, op: str) -> torch.Tensor:
    """Combine each rank's result and weight. Only a mean of means is weighted."""
    if all(weight == 0 for _, weight in parts):
        return parts[0][0]
    total = Tally(op)
    for value, weight in parts:
        # Having seen nothing, a rank has no mean, min or max, but it has a sum.
        total.add(value, weight if reduction == "mean" else float(weight > 0 or reduction == "sum"))
    return total.result()
