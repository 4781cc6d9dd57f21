"""Tells the epochs that are trained on from evaluations, and counts both, and the saves."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from harness.evidence.record import Kind
from harness.instruments import datasets
from harness.instruments.phases import Loader, Phases, RecordPhases, TrainingLoader
from harness.instruments.replay import places
from harness.instruments.saving import before_save
from harness.rank import sizes
from harness.rank.hooks.events import Call, Epoch, Evaluation, Fetch, Forward
from harness.rank.hooks.listener import Listener
from harness.rank.patching import Function, Patch

_LOADERS_KEPT = 16
_LOADERS = Patch("It sees the sizes of datasets.", "torch.utils.data:DataLoader.__init__")


@dataclass
class _Use:
    """What the script has done with the batches of one epoch."""

    batch_size: int | None
    batches: int = 0
    samples: int = 0
    evaluated: int = 0  # its batches that an evaluation has had
    is_trained: bool = False
    is_counted: bool = False  # it is an epoch of the first loader that was trained on
    has_ended: bool = False


class PhaseRecorder(Listener[RecordPhases]):
    def install(self) -> None:
        self._record = Phases()
        self._places = places.Places(self.observer)
        self._uses: weakref.WeakKeyDictionary[Epoch, _Use] = weakref.WeakKeyDictionary()
        self._fetched: dict[Epoch, None] = {}  # with gradients on, since the last backward pass
        self._current: Epoch | None = None
        self._site: str | None = None
        self._batches = 0
        self._evaluations: list[Evaluation] = []  # since training last went on
        _LOADERS.wrap(self._build_loader)
        self._saved_after: set[int] = set()
        before_save(self.observer, self._count_save)

    def on_fetch(self, fetch: Fetch) -> None:
        epoch = fetch.epoch
        samples = None if fetch.ended else places.samples_in(fetch)
        use = self._uses.setdefault(epoch, _Use(samples))
        if not fetch.ended:
            use.batches, use.samples = use.batches + 1, use.samples + (samples or 0)
            self._batches += use.is_counted
            if use.is_counted and samples != use.batch_size and use.batches != epoch.length:
                self._record.has_even_batches = False
            self._current = epoch
            if torch.is_grad_enabled():
                self._fetched[epoch] = None
        if use.is_counted and (fetch.ended or use.batches == epoch.length):
            self._end_epoch(use)

    def before_forward(self, forward: Forward, model: nn.Module, call: Call) -> None:
        """Decides whether this forward pass belongs to an evaluation.

        A pass with gradients in training mode never does. Any other does if the latest batch came from an epoch that is
        not trained on, as in `for batch in val_loader`. Without such an epoch, it must be a no_grad pass of a model
        that an optimizer holds, made in eval mode or between two steps. A teacher's pass on the first batch of a
        training epoch fits too, and is taken back once a backward pass shows that this epoch is trained on.
        """
        if not forward.has_parameters:
            return
        if forward.with_grad and model.training:
            self._resume_training()
            return
        epoch = self._current if self._current and not self._uses[self._current].is_trained else None
        if epoch and epoch.exhausted and not self._is_evaluating(epoch):
            epoch = None if self._uses[epoch].evaluated else epoch
        follows_step = not (self._fetched or self.observer.step.backward_passes) and self._current is not None
        stands_alone = not forward.with_grad and (follows_step or not model.training)
        if not (epoch or (stands_alone and self._places.is_optimized(model))):
            return
        if not self._is_evaluating(epoch):
            self._evaluations.append(Evaluation(epoch))
        if epoch:
            self._uses[epoch].evaluated = self._uses[epoch].batches
        self.observer.emit("before_evaluation_forward", self._evaluations[-1], model, call)

    def before_backward(self, roots: list[Tensor]) -> None:
        self._resume_training()
        for epoch in self._training_epochs():
            if not self._uses[epoch].is_trained:
                self._begin_training_epoch(epoch)
        self._fetched.clear()
        if self._current and not self._uses[self._current].is_trained:
            self._current = None

    def run_records(self, is_end: bool) -> Iterator[Kind]:
        if is_end:
            self._record.batches = self._batches
            self._resume_training()
        yield self._record

    def _is_evaluating(self, epoch: Epoch | None) -> bool:
        return bool(self._evaluations) and self._evaluations[-1].epoch is epoch

    def _training_epochs(self) -> list[Epoch]:
        """Returns the epochs that the coming backward pass trains on, among those fetched from since the last one.

        An epoch that was trained on before still is. A new one is if it has not run out, and at most two of its batches
        were evaluated, as a teacher or a prefetch may cause. Failing both, it is the last epoch that ran out without
        being evaluated, as when a script fetches all its batches ahead.
        """
        uses = {epoch: self._uses[epoch] for epoch in self._fetched}
        known = [epoch for epoch, use in uses.items() if use.is_trained]
        going_on = [epoch for epoch, use in uses.items() if use.evaluated <= 2 and not epoch.exhausted]
        used_up = [epoch for epoch, use in uses.items() if not use.evaluated]
        return [*known, *(epoch for epoch in going_on if not (known and uses[epoch].evaluated))] or used_up[-1:]

    def _resume_training(self) -> None:
        if not self._evaluations:
            return
        training = self._training_epochs()
        for evaluation in self._evaluations:
            evaluation.was_training = evaluation.epoch in training
        self._record.evaluations += not all(evaluation.was_training for evaluation in self._evaluations)
        self._evaluations = []
        self.observer.emit("after_evaluations")

    def _begin_training_epoch(self, epoch: Epoch) -> None:
        """Marks the epoch as trained on, and counts it if it is an epoch of the main training loop.

        That loop is the line of the script that began the first such epoch. Two loaders in one zip() count once.
        """
        use, loader = self._uses[epoch], epoch.loader
        use.is_trained = True
        if self._site is None:
            self._site, sampler = epoch.site, sizes.index_sampler(loader)
            self._record.training = TrainingLoader(
                size=sizes.length(loader.dataset),
                batch_size=use.batch_size,
                length=epoch.length,
                is_stream=isinstance(loader.dataset, IterableDataset),
                workers=loader.num_workers,
                replacement=datasets.draws_with_replacement(loader),
                replicas=datasets.replicas(sampler),
                fingerprint=datasets.fingerprint([b"", loader.dataset]),
            )
        beside = [self._uses[other] for other in self._fetched]  # as with two loaders in one zip()
        if epoch.site == self._site and not any(other.is_counted and not other.has_ended for other in beside):
            use.is_counted = True
            self._batches += use.batches
            self._record.epochs += 1
            if epoch.exhausted or use.batches == epoch.length:
                self._end_epoch(use)
        self.observer.emit("on_training_epoch", epoch)

    def _end_epoch(self, use: _Use) -> None:
        if not use.has_ended:
            use.has_ended = True
            self._record.epoch_ends += 1
            self._record.epoch_samples = self._record.epoch_samples or use.samples or None
            self.observer.send_overview()

    def _build_loader(self, init: Function, loader: DataLoader[Any], /, *args: Any, **kwargs: Any) -> None:
        init(loader, *args, **kwargs)
        if len(self._record.built) < _LOADERS_KEPT and not isinstance(loader.dataset, IterableDataset):
            batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
            batch_size = batch_size if isinstance(batch_size, int) else None
            self._record.built.append(Loader(size=sizes.length(loader.dataset), batch_size=batch_size))

    def _count_save(self, held: list[Tensor]) -> None:
        self._saved_after.add(self.observer.step.number)
        self._record.saves = len(self._saved_after)
