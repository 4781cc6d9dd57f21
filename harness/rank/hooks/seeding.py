"""Calls that seed a global random generator."""

import functools
import random
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from harness.rank.patching import Function, wrap

if TYPE_CHECKING:
    from harness.rank.hooks.observer import Observer


class SeedHooks:
    def __init__(self, observer: "Observer") -> None:
        self._observer = observer
        if observer.is_heard("on_seed"):
            wrap((torch, torch.random), "manual_seed", functools.partial(self._seed, "torch"))
            wrap(np.random, "seed", functools.partial(self._seed, "numpy"))
            wrap(random, "seed", functools.partial(self._seed, "python"))

    def _seed(self, generator: str, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if not torch.compiler.is_compiling() and self._observer.is_listening:
            self._observer.emit("on_seed", generator)
        return result
