"""Watches a sample of the weights, and BatchNorm's counters, while a script evaluates or saves between two steps."""

import gc
import threading
import weakref
from collections.abc import Iterator
from typing import Literal

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from harness.checks.updates.records import Pause, RecordPauses
from harness.evidence.record import Kind
from harness.instruments.saving import before_save
from harness.rank import tensors
from harness.rank.callers import users_location
from harness.rank.hooks.events import Call, Epoch, Evaluation
from harness.rank.hooks.listener import Listener

_SAMPLED_TENSORS = 12
_ROUNDING = 16  # times a dtype's epsilon; a schedule-free optimizer moves the weights there and back


class PauseRecorder(Listener[RecordPauses]):
    def install(self) -> None:
        self._record = Pause()
        self._watched: weakref.WeakValueDictionary[str, Tensor] = weakref.WeakValueDictionary()
        self._before: dict[str, Tensor] = {}
        self._stepped: dict[str, Tensor] = {}  # as the last step left them; empty once the next step has begun
        self._for_work: set[str] = set()
        self._counted: tuple[str, int, Evaluation] | None = None
        self._evaluation: Evaluation | None = None
        self._trained_on: set[int] = set()
        note_save = self.observer.boundary.own(lambda: self._begin_work("save"))
        before_save(self.observer, lambda _: note_save() if threading.get_ident() in self.observer.threads else None)

    def on_training_epoch(self, epoch: Epoch) -> None:
        self._trained_on.add(id(epoch.loader.dataset))

    def before_step(self, optimizer: Optimizer) -> None:
        held = [(name, one) for name, one in self.observer.optimized.items() if one.is_floating_point()]
        self._watched = weakref.WeakValueDictionary(held[:: len(held) // _SAMPLED_TENSORS + 1])
        self._before = self._samples()

    def step_records(self) -> Iterator[Kind]:
        yield self._record
        self._record, self._for_work, self._counted = Pause(), set(), None
        samples = self._samples().items()
        self._stepped = {name: one for name, one in samples if not torch.equal(one, self._before.get(name, one))}

    def before_evaluation_forward(self, evaluation: Evaluation, model: nn.Module, call: Call) -> None:
        if evaluation is not self._evaluation:
            self._evaluation = evaluation
            self._begin_work("evaluation")
        is_other_set = evaluation.epoch and id(evaluation.epoch.loader.dataset) not in self._trained_on
        if self._stepped and is_other_set and model.training and not self._counted:
            counters = (one for one in self.observer.names.buffers().items() if one[0].endswith("num_batches_tracked"))
            self._counted = next(((name, int(tensors.local(one)), evaluation) for name, one in counters), None)

    def on_step_begin(self) -> None:
        record = self._record
        record.trained, record.changed = len(self._stepped), self._changed()
        record.changed_for_work = len(self._for_work.intersection(record.changed))
        if self._counted:
            name, count, evaluation = self._counted
            now = self.observer.names.buffers().get(name)
            is_whole = evaluation.epoch is not None and evaluation.epoch.exhausted
            record.batch_norm = name if is_whole and now is not None and int(tensors.local(now)) > count else None
        self._stepped, self._counted, self._evaluation = {}, None, None

    def _begin_work(self, work: Literal["evaluation", "save"]) -> None:
        if not self._stepped:
            return
        if self._record.work is None or not self._for_work:
            is_first, self._for_work = self._record.work is None, set(self._changed())
            if is_first or self._for_work:
                self._record.is_copy_or_cast = any(map(self._is_copy_or_cast, sorted(self._for_work)[:1]))
                self._record.work, self._record.location = work, users_location(self.observer.assignment.locator)

    def _is_copy_or_cast(self, name: str) -> bool:
        weight, old = tensors.local(self._watched[name]), self._stepped[name]
        new = tensors.spread_sample(weight).to(old)
        if any(torch.equal(new, old.to(dtype).to(old)) for dtype in (torch.float16, torch.bfloat16)):
            return True
        own = 0, weight.data_ptr(), new.data_ptr()
        live = (one for one in gc.get_objects() if type(one) in (Tensor, nn.Parameter, DTensor))
        alike = (part for part in map(tensors.local, live) if not part.is_nested and part.shape == weight.shape)
        others = (one for one in alike if one.layout == torch.strided and one.data_ptr() not in own)
        return any(torch.equal(tensors.spread_sample(one).to(new), new) for one in others)

    def _samples(self) -> dict[str, Tensor]:
        return {name: tensors.spread_sample(one) for name, one in self._watched.items()}

    def _changed(self) -> list[str]:
        now = self._samples() if self._stepped else {}
        return [name for name, old in self._stepped.items() if name in now and _differ(old, now[name])]


def _differ(old: Tensor, new: Tensor) -> bool:
    if old.shape != new.shape:
        return False
    return bool((new.to(old) - old).float().norm() > _ROUNDING * torch.finfo(old.dtype).eps * old.float().norm())
