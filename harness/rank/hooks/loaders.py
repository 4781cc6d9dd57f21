"""The epochs and batches of every DataLoader."""

import functools
import numbers
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.weak import WeakIdKeyDictionary

from harness import torch_compat
from harness.rank import sizes
from harness.rank.callers import users_line
from harness.rank.hooks.events import Epoch, Fetch
from harness.rank.hooks.observer import Observer
from harness.rank.patching import Function, Patch

NEEDS = (torch_compat.loader_iterator, torch_compat.reset_iterator)
_STARTING = Patch("It sees epochs begin.", torch_compat.loader_iterator.member("__init__"), torch_compat.reset_iterator)
_INDICES = Patch("It sees each batch's indices.", torch_compat.next_index)
_FETCHING = Patch(
    "It sees each batch. An extra run may replace it, or end the epoch.",
    torch_compat.loader_iterator.member("__next__"),
    changes=True,
)


class LoaderHooks:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._epochs = WeakIdKeyDictionary()  # iterator -> its epoch, and the indices that it has yet to deliver
        self._depth = 0
        self._begin, self._announce = observer.boundary.own(self._begin_epoch), observer.boundary.own(self._deliver)
        _STARTING.wrap(self._start)
        _FETCHING.wrap(self._next)
        if torch_compat.next_index.exists:
            _INDICES.wrap(self._next_index)

    @contextmanager
    def _loading(self) -> Iterator[None]:
        is_heard = self._observer.is_listening
        self._depth += is_heard
        if is_heard and self._depth == 1:
            self._observer.is_loading = True
            self._observer.emit("before_loading")
        try:
            yield
        finally:
            self._depth -= is_heard
            if is_heard and not self._depth:
                self._observer.is_loading = False
                self._observer.emit("after_loading")

    def _start(self, original: Function, iterator: object, /, loader: Any, *args: Any, **kwargs: Any) -> None:
        with self._loading():
            original(iterator, loader, *args, **kwargs)
        if self._observer.is_listening:
            self._begin(iterator, loader)

    def _begin_epoch(self, iterator: object, loader: DataLoader[Any]) -> None:
        epoch = Epoch(loader, users_line(), sizes.length(sizes.index_sampler(loader)))
        has_indices = not isinstance(loader.dataset, IterableDataset) and getattr(loader, "in_order", True)
        self._epochs[iterator] = epoch, deque(maxlen=None if has_indices else 0)
        self._observer.emit("on_epoch", epoch)

    def _next_index(self, original: Function, iterator: object) -> object:
        with self._loading():
            index = original(iterator)
        if known := self._epochs.get(iterator):
            known[1].append(index)
        return index

    def _next(self, original: Function, iterator: object) -> object:
        self._observer.activity += 1
        known = self._epochs.get(iterator)
        if not (known and self._observer.is_listening):
            return original(iterator)
        fetch = Fetch(known[0], None, None, ended=False)
        fetch.advance = functools.partial(self._advance, fetch, lambda: original(iterator), known[1])
        try:
            fetch.advance()
            self._announce(fetch)
        finally:
            del fetch.advance  # or the cycle would keep the batch and the loader's workers alive
        if fetch.ended:
            raise StopIteration
        return fetch.batch

    def _advance(self, fetch: Fetch, load: Callable[[], object], asked: deque[Any]) -> None:
        self._observer.activity += 1
        try:
            with self._loading():
                fetch.batch = load()
        except StopIteration:
            fetch.batch, fetch.indices, fetch.ended = None, None, True
        if asked and not fetch.ended:
            index = asked.popleft()
            listed = index.tolist() if hasattr(index, "tolist") else index
            if isinstance(listed, list | tuple) and all(isinstance(one, numbers.Integral) for one in listed):
                fetch.indices = [int(one) for one in listed]
        fetch.epoch.delivered += 1

    def _deliver(self, fetch: Fetch) -> None:
        if torch.is_grad_enabled() and not self._observer.has_stepped:
            self._observer.overview.loader_length = fetch.epoch.length
        self._observer.emit("on_fetch", fetch)
        fetch.epoch.exhausted = fetch.ended
