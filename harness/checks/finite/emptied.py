"""Follows the memory that `Module.to_empty` gives, up to the first step."""

import math
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from harness.checks.finite.records import PoisonEmptied, RecordEmptied, StillEmpty
from harness.rank import names, tensors
from harness.rank.callers import users_location
from harness.rank.hooks.listener import Listener
from harness.rank.patching import Function, Patch

_WATCHING = Patch("It sees which tensors are never filled afterwards.", "torch.nn:Module.to_empty")
_POISONING = Patch("In one extra run, it fills the tensors with NaN.", "torch.nn:Module.to_empty", changes=True)


class EmptiedRecorder(Listener[RecordEmptied]):
    def install(self) -> None:
        self._emptied: weakref.WeakKeyDictionary[nn.Module, tuple[dict[str, int], str | None]]
        self._emptied = weakref.WeakKeyDictionary()
        _WATCHING.wrap(self._to_empty)

    def on_step_begin(self) -> None:
        for module, (before, location) in self._emptied.items():
            now = _fingerprints(module, recurse=True)
            if unchanged := [name for name, fingerprint in before.items() if now.get(name) == fingerprint]:
                self.observer.note(StillEmpty(names=unchanged, location=location))
        self._emptied.clear()

    def _to_empty(self, to_empty: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        result = to_empty(module, *args, **kwargs)
        if not self.observer.has_stepped:
            location = users_location(self.observer.assignment.locator)
            self._emptied[module] = _fingerprints(module, kwargs.get("recurse", True)), location
        return result


class EmptiedPoisoner(Listener[PoisonEmptied]):
    def install(self) -> None:
        _POISONING.wrap(self._to_empty)

    def _to_empty(self, to_empty: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        result = to_empty(module, *args, **kwargs)
        for _, part in _parts(module, kwargs.get("recurse", True)):
            part.fill_(math.nan)
        return result


def _parts(module: nn.Module, recurse: bool) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in (names.parameters_in(module) | names.buffers_in(module)).items():
        part = tensors.local(tensor)
        has_memory = type(part) is Tensor and part.numel() and not (part.is_meta or tensors.is_freed(part))
        if has_memory and part.is_floating_point() and (recurse or "." not in name):
            yield name, part


def _fingerprints(module: nn.Module, recurse: bool) -> dict[str, int]:
    return {name: tensors.digest(tensors.spread_sample(part)) for name, part in _parts(module, recurse)}
