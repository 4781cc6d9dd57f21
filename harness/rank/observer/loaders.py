"""The DataLoader batches that a script fetches, and which forward pass each went into."""

import numbers
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter as LoaderIterator
from torch.utils.weak import WeakIdKeyDictionary

from harness.evidence.training import Batch, Traits
from harness.rank.observer import datasets, samples, shares, tensors
from harness.rank.observer.clock import Clock
from harness.rank.patching import Function, wrap

_MOST_WAITING = 256
_PREFETCHED = 1  # by Accelerate and others, to see the end of an epoch coming


@dataclass
class _Source:
    """A dataset."""

    fingerprint: int | None
    size: int | None
    sketch: list[int]
    number: int | None = None  # None until it is trained on
    epochs: int = 0


@dataclass(eq=False)
class _Pass:
    source: _Source
    length: int | None
    shuffled: bool
    replacement: bool
    has_indices: bool
    workers: int
    indices: deque[object] = field(default_factory=deque)  # asked of the sampler and not yet delivered
    delivered: int = 0
    exhausted: bool = False
    epoch: int | None = None  # None until it is trained on


@dataclass(eq=False)
class _Fetched:
    during: _Pass
    rows: list[int]
    labels: list[int]
    indices: list[int] | None
    last: bool
    contents: set[int]  # a digest of each tensor
    with_gradients: bool


class Loaders:
    def __init__(
        self, clock: Clock, traits: Traits, fetching: Callable[[], AbstractContextManager[None]], sketches: bool
    ) -> None:
        self.fetches = 0
        self._sketches = sketches
        self._traits, self._fetching = traits, fetching
        self._begin, self._note = clock.own(self._begin_pass), clock.own(self._note_batch)
        self._thread = threading.get_ident()
        self._sources = WeakIdKeyDictionary()
        self._lists: dict[object, tuple[_Source, object]] = {}
        self._passes = WeakIdKeyDictionary()
        self._waiting: deque[_Fetched] = deque(maxlen=_MOST_WAITING)
        self._trained_sources = 0
        wrap(LoaderIterator, "__init__", self._start)
        wrap(LoaderIterator, "_reset", self._start)
        wrap(LoaderIterator, "_next_index", self._next_index)
        wrap(LoaderIterator, "__next__", self._next)

    def claim(self, inputs: Sequence[Tensor]) -> Callable[[], Batch] | None:
        """The batch that a model was just called on. Call the result once that is known to have been training."""
        if not self._waiting:
            return None
        contents = {tensors.digest(tensor) for tensor in inputs[:1]}
        fetched = next((other for other in self._waiting if other.contents & contents), None) or self._likeliest()
        if fetched is None:
            return None
        while self._waiting.popleft() is not fetched:
            pass
        return lambda: self._trained_on(fetched)

    def take_unclaimed(self) -> list[Batch]:
        """For a step whose forward passes were hidden, as in a compiled function."""
        likeliest = self._likeliest()
        taken = [self._trained_on(other) for other in self._waiting if likeliest and other.during is likeliest.during]
        self._waiting.clear()
        return taken

    def _likeliest(self) -> _Fetched | None:
        """The script changed the batch on its way to the model. Evaluation batches must not be taken for it."""
        fitting = [
            fetched
            for fetched in self._waiting
            if fetched.with_gradients and (fetched.during.source.number is not None or not fetched.during.exhausted)
        ]
        fitting = [fetched for fetched in fitting if fetched.during.epoch is not None] or fitting
        fitting = [fetched for fetched in fitting if fetched.during is fitting[-1].during]
        return (fitting[0] if len(fitting) <= 1 + _PREFETCHED else fitting[-1]) if fitting else None

    def _trained_on(self, fetched: _Fetched) -> Batch:
        during, source = fetched.during, fetched.during.source
        if source.number is None:
            source.number, self._trained_sources = self._trained_sources, self._trained_sources + 1
        if not source.number:
            self._traits.share_sketch = source.sketch
        if during.epoch is None:
            during.epoch, source.epochs = source.epochs, source.epochs + 1
        self._traits.loader_length = during.length
        return Batch(
            dataset=source.number,
            epoch=during.epoch,
            rows=fetched.rows,
            labels=fetched.labels,
            size=source.size,
            indices=fetched.indices,
            last=fetched.last,
            shuffled=during.shuffled,
            replacement=during.replacement,
            workers=during.workers,
            fingerprint=source.fingerprint,
        )

    def _start(self, original: Function, iterator: LoaderIterator, *args: Any, **kwargs: Any) -> None:
        with self._fetching():
            original(iterator, *args, **kwargs)
        self._begin(iterator)

    def _begin_pass(self, iterator: LoaderIterator) -> None:
        dataset, sampler = iterator._dataset, iterator._index_sampler
        # A list takes no weak reference, and is kept so that no other takes its id.
        known, key = (self._sources, dataset) if hasattr(dataset, "__weakref__") else (self._lists, id(dataset))
        if key not in known:
            sketch = shares.sketch(dataset, sampler) if self._sketches and not self._trained_sources else []
            source = _Source(datasets.fingerprint(dataset), datasets.length(dataset), sketch)
            known[key] = source, None if key is dataset else dataset
        mapped = not isinstance(dataset, IterableDataset) and getattr(iterator, "_in_order", True)
        self._passes[iterator] = _Pass(
            known[key][0],
            datasets.length(sampler),
            datasets.shuffles(sampler),
            datasets.draws_with_replacement(sampler),
            mapped,
            iterator._num_workers,
        )

    def _next_index(self, original: Function, iterator: LoaderIterator) -> object:
        with self._fetching():
            index = original(iterator)
        if (during := self._passes.get(iterator)) and during.has_indices:
            during.indices.append(index)
        return index

    def _next(self, original: Function, iterator: LoaderIterator) -> object:
        self.fetches += 1
        during = self._passes.get(iterator)
        try:
            with self._fetching():
                batch = original(iterator)
        except StopIteration:
            if during:
                during.exhausted = True
            raise
        if during and threading.get_ident() == self._thread:
            self._note(during, batch)
        return batch

    def _note_batch(self, during: _Pass, batch: object) -> None:
        during.delivered += 1
        asked = during.indices.popleft() if during.indices else None
        listed = asked.tolist() if hasattr(asked, "tolist") else asked
        whole = isinstance(listed, list | tuple) and all(isinstance(index, numbers.Integral) for index in listed)
        inputs = samples.inputs_in(batch)
        fetched = _Fetched(
            during,
            rows=samples.rows(inputs),
            labels=samples.rows(inputs[1:][-1:]),
            indices=[int(index) for index in listed] if whole and isinstance(listed, list | tuple) else None,
            last=during.delivered == during.length,
            contents={tensors.digest(tensor) for tensor in inputs},
            with_gradients=torch.is_grad_enabled(),
        )
        self._waiting.append(fetched)
