"""Takes batches from the training loader without giving them to the script."""

import time
from collections.abc import Mapping
from contextlib import suppress

import xxhash
from torch import Tensor

from harness.instruments.read_ahead import BatchStructures, ReadAhead, SkipBatches
from harness.rank.hooks.events import Epoch, Fetch
from harness.rank.hooks.listener import InstrumentT, Listener

_MOST_BATCHES = 2000
_MOST_SECONDS = 30


class _AfterFirstStep(Listener[InstrumentT]):
    _epoch: Epoch | None = None

    def on_training_epoch(self, epoch: Epoch) -> None:
        self._epoch = self._epoch or epoch

    def _is_due(self, fetch: Fetch) -> bool:
        return fetch.epoch is self._epoch and self.observer.has_stepped and not fetch.ended


class AheadReader(_AfterFirstStep[ReadAhead]):
    def on_fetch(self, fetch: Fetch) -> None:
        if not self._is_due(fetch):
            return
        record = BatchStructures(first=fetch.epoch.delivered, structures=[])
        deadline = time.monotonic() + _MOST_SECONDS
        with suppress(Exception):  # the script's own loader failed, and the batches up to there still count
            while not fetch.ended and len(record.structures) < _MOST_BATCHES and time.monotonic() < deadline:
                record.structures.append(xxhash.xxh3_64_intdigest(repr(_structure(fetch.batch)).encode()))
                fetch.advance()
        self.observer.note(record)
        self.observer.stop_run()


class BatchSkipper(_AfterFirstStep[SkipBatches]):
    def on_fetch(self, fetch: Fetch) -> None:
        while self._is_due(fetch) and fetch.epoch.delivered < self.options.to:
            fetch.advance()


def _structure(value: object) -> object:
    """Returns what a model may branch on: keys, types, and whether a tensor or list is empty. Lengths do not count."""
    if isinstance(value, Tensor):
        return value.dim(), value.numel() == 0
    if isinstance(value, Mapping):
        return sorted((str(key), repr(_structure(one))) for key, one in value.items())
    if isinstance(value, list | tuple):
        return sorted({repr(_structure(one)) for one in value})
    return type(value).__name__
