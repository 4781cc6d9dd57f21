"""Scales that place values between 0 and 100 percent of a chart, with their ticks."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class ChartAxis:
    low: float
    high: float
    labels: dict[float, str]
    is_logarithmic: bool = False

    def place(self, value: float) -> float:
        """What lies beyond an end sits on it; NaN counts as too high."""
        value = self.high if math.isnan(value) else min(max(value, self.low), self.high)
        scale: Callable[[float], float] = math.log if self.is_logarithmic else float
        return round(100 * (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low)), 2)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        return [(self.place(value), label) for value, label in self.labels.items()]


def counting(first: int, last: int, most_ticks: int = 7) -> ChartAxis:
    """For ranks and steps: each number is the middle of a cell."""
    stride = max(1, int(_round_stride((last - first) / most_ticks)))
    numbers = range(-(-first // stride) * stride, last + 1, stride)
    return ChartAxis(first - 0.5, last + 0.5, {number: str(number) for number in numbers})


def from_zero(values: Iterable[float]) -> ChartAxis:
    """Zero is always in view, and values may lie on either side of it."""
    values = list(values)
    below = max(_ordinary(-value for value in values), default=0)
    above = max(_ordinary(values), default=0 if below else 1)
    stride = _round_stride((above + below) / 4)
    marks = [stride * index for index in range(-math.ceil(below / stride), math.ceil(above / stride) + 1)]
    return ChartAxis(marks[0], marks[-1], {mark: f"{mark:g}" for mark in marks})


def decades(values: Sequence[float]) -> ChartAxis:
    """Logarithmic. An exact zero, and a value that is not finite, each get a row of their own."""
    ordinary = _ordinary(values) or [1.0]
    low = math.floor(math.log10(min(ordinary)))
    high = max(low + 1, math.ceil(math.log10(max(ordinary))))
    stride = math.ceil((high - low) / 5)
    labels = {10.0**power: f"1e{power}" if power else "1" for power in range(low, high + stride, stride)}
    if 0 in values:
        labels[min(labels) / 10**stride] = "0"
    if not all(map(math.isfinite, values)):
        labels[max(labels) * 10**stride] = "NaN/∞"
    return ChartAxis(min(labels), max(labels), labels, is_logarithmic=True)


def logarithmic(values: Iterable[float], label: Callable[[float], str]) -> ChartAxis:
    """Its ticks are some of the values themselves."""
    distinct = sorted(set(_ordinary(values))) or [1.0]
    labels = {value: label(value) for value in distinct[:: math.ceil(len(distinct) / 4)]}
    return ChartAxis(distinct[0] / 1.5, distinct[-1] * 1.5, labels, is_logarithmic=True)


def groups(items: Sequence[_Item], most: int) -> list[Sequence[_Item]]:
    """Runs of neighbours, for when there are more items than a chart has room for."""
    size = max(1, math.ceil(len(items) / most))
    return [items[start : start + size] for start in range(0, len(items), size)]


def _ordinary(values: Iterable[float]) -> list[float]:
    """Positive and finite, with room left for the arithmetic of ticks."""
    return [min(max(value, 1e-100), 1e100) for value in values if 0 < value < math.inf]


def _round_stride(least: float) -> float:
    if least <= 0:
        return 1
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= least)
