"""Finds the operator at which a step first parts from its base's, although the two may be written quite differently.

Lines and operators cannot be paired across a commit, so values are. A value *agrees* if the base computed the same one
anywhere in that step. A rewrite shows as a stretch of values that do not, and it is harmless if later ones agree again.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from harness.checks.compare.records import Trace, Traced


@dataclass(frozen=True)
class Culprit:
    phase: Literal["forward", "loss", "backward"]
    entry: Traced

    def __str__(self) -> str:
        return f"`{self.entry.operator}`" + (f" in {self.entry.module}" if self.entry.module else "")


class Traces:
    def __init__(
        self, own: Trace, base: Trace, renamed: Mapping[str, str], of_values: float, of_gradients: float
    ) -> None:
        """The last two are the relative differences that rounding explains."""
        self._own, self._base, self._renamed = own, base, renamed
        self._of_values, self._of_gradients = of_values, of_gradients
        self._by_size: dict[int, list[Traced]] = defaultdict(list)
        for entry in base.entries:
            self._by_size[entry.size].append(entry)

    def in_forward(self) -> Culprit | None:
        """Walks back from the first layer, or else loss, whose result differs, to where values last agreed.

        Layers are paired by their parameters. For example, if the layer after an attention is the first to differ, and
        queries times keys still agree, the culprit is the multiplication that scales them.
        """
        entries = self._own.entries
        layers = dict(_by_parameter(self._base.entries, self._renamed))
        own_layers = {id(entry): key for key, entry in _by_parameter(entries, {})}
        for index, entry in enumerate(entries):
            other = layers.get(own_layers.get(id(entry)))
            is_other_layer = other is not None and other.size == entry.size and not self._twins(entry)
            if is_other_layer or (index in self._own.losses and not self._twins(entry)):
                stretch = sorted(self._ancestors([index], lambda one: not self._twins(one)))
                culprit = next((entries[one] for one in stretch if not entries[one].is_view), entry)
                is_loss = culprit.module is None or "loss" in culprit.operator or "entropy" in culprit.operator
                return Culprit("loss" if is_loss else "forward", culprit)
        return None

    def in_backward(self) -> Culprit | None:
        """Finds the last value that agrees while its gradient does not. The culprit is what it was passed to.

        If the value has no gradient at all, as after `x.detach()`, the culprit is where that was stopped.
        """
        entries = self._own.entries
        used = self._ancestors(self._own.losses, lambda one: True)
        for index in sorted(used, reverse=True):
            entry, twins = entries[index], self._twins(entries[index])
            if not twins or any(_is_close(entry.gradient, twin.gradient, self._of_gradients) for twin in twins):
                continue
            cut = sorted(self._ancestors([index], lambda one: one.gradient is None)) if entry.gradient is None else []
            users = [one for one in sorted(used, reverse=True) if index in entries[one].inputs]
            stops = (one for one in (*cut, *users) if entries[one].stops_gradient)
            return Culprit("backward", entries[next(stops, users[0] if users else index)])
        return None

    def _ancestors(self, starts: Sequence[int], is_followed: Callable[[Traced], bool]) -> set[int]:
        found, waiting = set(starts), list(starts)
        while waiting:
            for index in self._own.entries[waiting.pop()].inputs:
                if index not in found and is_followed(self._own.entries[index]):
                    found.add(index)
                    waiting.append(index)
        return found

    def _twins(self, entry: Traced) -> list[Traced]:
        return [other for other in self._by_size[entry.size] if _is_close(entry.values, other.values, self._of_values)]


def _is_close(own: list[float] | None, base: list[float] | None, tolerance: float) -> bool:
    if own is None or base is None:
        return own is base
    return len(own) == len(base) and math.dist(own, base) <= tolerance * math.hypot(*base)


def _by_parameter(entries: Sequence[Traced], renamed: Mapping[str, str]) -> Iterator[tuple[object, Traced]]:
    seen: Counter[tuple[str, str]] = Counter()
    for entry in entries:
        if entry.parameter:
            seen[key := (renamed.get(entry.parameter, entry.parameter), entry.operator)] += 1
            yield (key, seen[key]), entry
