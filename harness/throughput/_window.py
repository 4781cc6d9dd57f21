"""Rates over a sliding window of updates."""

import math
import numbers
from collections import deque
from typing import NamedTuple

_RATES = {"batches": "batches_per_sec", "samples": "samples_per_sec", "lengths": "items_per_sec"}


class _Update(NamedTuple):
    counters: dict[str, float]  # cumulative
    flops: float | None  # since the update before


class Throughput:
    """Turns one device's cumulative counters into rates over the last `window_size` updates.

    `available_flops` is that device's peak, for MFU. The rates for the whole world are this device's times
    `world_size`; nothing is communicated.
    """

    def __init__(
        self, available_flops: float | None = None, world_size: int = 1, window_size: int = 100, separator: str = "/"
    ) -> None:
        if available_flops is not None and not 0 < available_flops < math.inf:
            raise ValueError(f"available_flops must be a positive number or None, not {available_flops!r}")
        for name, value, lowest in (("world_size", world_size, 1), ("window_size", window_size, 2)):
            if not isinstance(value, numbers.Integral) or value < lowest:
                raise ValueError(f"{name} must be an integer of at least {lowest}, not {value!r}")
        self.available_flops = available_flops
        self.world_size = world_size
        self.separator = separator
        self._window: deque[_Update] = deque(maxlen=int(window_size))

    def update(
        self, *, time: float, batches: int, samples: int, lengths: int | None = None, flops: float | None = None
    ) -> None:
        """Record this device's totals so far, and its `flops` since the last update.

        `time` is in seconds, and `lengths` counts items such as tokens. A refused update changes nothing.
        """
        given = {"time": time, "batches": batches, "samples": samples}
        if lengths is not None:
            given["lengths"] = lengths
        counters = {name: _plain_number(name, value) for name, value in given.items()}
        flops = None if flops is None else _plain_number("flops", flops)

        if flops is not None and flops < 0:
            raise ValueError(f"Expected flops ({flops}) to be 0 or more")
        if samples < batches:
            raise ValueError(f"Expected samples ({samples}) to be greater or equal than batches ({batches})")
        if lengths is not None and lengths < samples:
            raise ValueError(f"Expected lengths ({lengths}) to be greater or equal than samples ({samples})")
        if self._window:
            last = self._window[-1].counters
            if last.keys() != counters.keys():
                raise RuntimeError("lengths was given in only some updates. Give it in all of them, or in none.")
            for name, value in counters.items():
                if value <= last[name]:
                    raise ValueError(
                        f"Expected {name} to increase, but it went from {last[name]} to {value}. "
                        "Pass totals, and call reset() before counting anew."
                    )
        self._window.append(_Update(counters, flops))

    def compute(self) -> dict[str, float]:
        """Return the latest totals and, once the window is full, the rates."""
        if not self._window:
            return {"time": 0.0, "batches": 0, "samples": 0}
        first, last = self._window[0].counters, self._window[-1].counters
        metrics = dict(last)
        if len(self._window) != self._window.maxlen:
            return metrics

        elapsed = last["time"] - first["time"]
        rates = {rate: (last[name] - first[name]) / elapsed for name, rate in _RATES.items() if name in last}
        flops = [update.flops for update in self._window if update.flops is not None]
        if len(flops) == len(self._window):
            rates["flops_per_sec"] = sum(flops[1:]) / elapsed  # the first update's were spent before the window
        for name, rate in rates.items():
            metrics[f"device{self.separator}{name}"] = rate
            if self.world_size > 1:
                metrics[name] = rate * self.world_size
        if self.available_flops and "flops_per_sec" in rates:
            metrics[f"device{self.separator}mfu"] = rates["flops_per_sec"] / self.available_flops
        return metrics

    def reset(self) -> None:
        """Forget every update."""
        self._window.clear()


def _plain_number(name: str, value: float) -> float:
    # A tensor that the caller adds to in place would change the whole window.
    number: float = value.item() if hasattr(value, "item") else value
    if not isinstance(number, numbers.Real):
        raise TypeError(f"Expected {name} to be a number, not {value!r}")
    if not math.isfinite(number):
        raise ValueError(f"Expected {name} to be finite, not {number}")
    return number
