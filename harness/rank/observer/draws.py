"""Notices random numbers that a step draws, apart from its data loading."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from harness.rank.observer import generators, tensors


class Draws:
    def __init__(self, device: torch.device, enabled: bool) -> None:
        self._device, self._enabled = device, enabled
        self._mark: dict[str, int] = {}
        self._drawn: set[str] = set()
        self._own: dict[str, generators.Generator] = {}
        self._depth = 0

    def states(self) -> dict[str, int]:
        states = {
            "torch": tensors.digest(torch.get_rng_state()),
            "numpy": generators.digest(np.random.get_state(legacy=False)),
            "python": generators.digest(random.getstate()),
        }
        if self._device.type == "cuda":
            states["cuda"] = tensors.digest(torch.cuda.get_rng_state(self._device))
        return states | {name: generators.state(generator) for name, generator in self._own.items()}

    def start(self) -> None:
        """What was drawn before this built the model and the data."""
        if self._enabled and not self._mark:
            self._own = generators.find_own()
            self._mark = self.states()

    @contextmanager
    def ignored(self) -> Iterator[None]:
        outermost = not self._depth and bool(self._mark)
        if outermost:
            self._catch_up()
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            if outermost:
                self._mark = self.states()

    def take(self) -> dict[str, int]:
        """The generators that were drawn from since the last call, each with its state now."""
        if self._mark:
            self._own |= generators.find_own()
            self._catch_up()
        drawn, self._drawn = self._drawn, set()
        return {name: self._mark[name] for name in sorted(drawn)}

    def _catch_up(self) -> None:
        before, self._mark = self._mark, self.states()
        self._drawn.update(name for name, state in self._mark.items() if state != before.get(name))
