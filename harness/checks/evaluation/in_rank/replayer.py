"""One process evaluates with the weights that the ranks had."""

import functools
import random
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from harness.checks.evaluation.in_rank.listener import EvaluationListener
from harness.checks.evaluation.in_rank.ranks_inputs import RecordedInputs
from harness.checks.evaluation.records import Evaluated, ReplayEvaluations
from harness.instruments.replay import recording
from harness.instruments.replay.recording import Stored
from harness.instruments.replay.storage import Reader
from harness.rank import names, sizes, tensors
from harness.rank.hooks.events import Call, Epoch, Evaluation, Fetch, Forward
from harness.rank.patching import Function, Patch

# The clock jumps at each forward pass. Only the first few are long, so that a time budget still holds.
_LONG_JUMP, _SHORT_JUMP, _LONG_JUMPS = 1.37, 0.02, 3
_CLOCKS = Patch(
    "One replay shifts the clocks, to show which printed numbers follow them.",
    "time:time,perf_counter,monotonic,process_time",
    changes=True,
)
_LENGTH = Patch(
    "A replay of the ranks' batches gets their number.", "torch.utils.data:DataLoader.__len__", changes=True
)


class EvaluationReplayer(EvaluationListener[ReplayEvaluations]):
    def install(self) -> None:
        super().install()
        assignment = self.observer.assignment
        self._variant = self.options.variants[assignment.rank]
        self._folder = Path(assignment.scratch, self.options.folder)
        self._reader = Reader(self._folder)
        self._awaited = set(self.options.numbers)
        self._perturbed: list[tuple[Tensor, Tensor]] = []
        self._given: weakref.WeakKeyDictionary[Epoch, Iterator[list[int]]] = weakref.WeakKeyDictionary()
        self._seconds = 0.0
        self._forwards = 0  # since the last step, or the start of an evaluation
        wanted = self._variant.ranks_inputs
        self._inputs = RecordedInputs(self._folder, self.options.numbers.values(), wanted) if wanted else None
        if self._variant.other_history:
            _CLOCKS.wrap(lambda read: read() + self._seconds)
        if self._variant.batches:
            _LENGTH.wrap(self._length)

    def on_epoch(self, epoch: Epoch) -> None:
        super().on_epoch(epoch)
        if batches := self._variant.batches.get(self.loader_of(epoch) or ""):
            self._given[epoch] = iter(batches)

    def on_fetch(self, fetch: Fetch) -> None:
        if fetch.epoch in self._given:
            loader, fetch.indices = fetch.epoch.loader, next(self._given[fetch.epoch], None)
            fetch.ended = True
            if fetch.indices:
                with suppress(Exception):  # the script's own code; the samples that went in are compared later
                    fetch.batch, fetch.ended = loader.collate_fn([loader.dataset[i] for i in fetch.indices]), False
        elif self._inputs and (stream := self.loader_of(fetch.epoch)):
            self._inputs.replace_batch(stream, fetch)
        super().on_fetch(fetch)

    def before_forward(self, forward: Forward, model: nn.Module, call: Call) -> None:
        self._forwards += 1
        self._seconds += _LONG_JUMP if self._forwards <= _LONG_JUMPS else _SHORT_JUMP

    def before_evaluation_forward(self, evaluation: Evaluation, model: nn.Module, call: Call) -> None:
        if self._inputs and not evaluation.epoch:
            self.begin_evaluation(evaluation)
            if self.current and (number := self.options.numbers.get(self.current.key)):
                self._inputs.replace_arguments(number, [call.args, call.kwargs])
        if not self.current:
            self._forwards = 0
        super().before_evaluation_forward(evaluation, model, call)
        if self._variant.other_history:
            for seed in (torch.manual_seed, np.random.seed, random.seed):
                seed(round(100 * self._seconds))

    def after_step(self, optimizer: Optimizer) -> None:
        """Each weight shrinks by a factor of its own, since one factor for all would leave a ranking as it is."""
        self._forwards = 0
        if self._variant.other_history:
            source = torch.Generator().manual_seed(self.observer.step.number)
            for part in map(tensors.local, self.observer.optimized.values()):
                part.mul_(torch.empty(part.shape, device="cpu").uniform_(0.3, 1, generator=source).to(part))

    def use_weights(self, name: str, model: nn.Module) -> None:
        assert self.current
        if (number := self.options.numbers.get(self.current.key)) is None:
            return
        stored = functools.cache(functools.partial(self._stored, number, name))
        for path, tensor in (names.parameters_in(model) | names.buffers_in(model)).items():
            own, part = stored(0).get(path), tensors.local(tensor)
            parts = (stored(rank).get(path) for rank in range(self.options.ranks))
            whole = self._reader.load_whole(own, parts) if own else None
            if whole is None or whole.numel() != part.numel() or tensors.is_freed(part):
                self.current.has_weights = False
                continue
            with torch.inference_mode(part.is_inference()):
                part.copy_(whole.view(part.shape) if whole.shape != part.shape else whole)
                if self._variant.other_weights and part.is_floating_point() and part.dim() > 1:
                    self._perturb(part, whole)

    def finish(self, evaluated: Evaluated) -> None:
        """Undoes the perturbation, so that training and the numbers that it prints stay as in the other copies."""
        while self._perturbed:
            part, whole = self._perturbed.pop()
            with torch.inference_mode(part.is_inference()):
                part.copy_(whole.view(part.shape) if whole.shape != part.shape else whole)
        self._awaited.discard(evaluated.key)
        if not self._awaited:
            self.observer.last_step = self.observer.step.number

    def _perturb(self, part: Tensor, whole: Tensor) -> None:
        self._perturbed.append((part, whole))
        source = torch.Generator().manual_seed(len(self._perturbed))
        part.mul_(torch.randn(part.shape, generator=source, device="cpu").mul_(1.5).to(part))

    def _stored(self, number: int, name: str, rank: int) -> dict[str, Stored]:
        path = recording.path_of(self._folder, rank, number)
        return recording.read(self._folder, rank, number).parameters.get(name, {}) if path.exists() else {}

    def _length(self, length: Function, loader: DataLoader[Any]) -> Any:
        size = f"{sizes.length(loader.dataset)} "
        given = (batches for key, batches in self._variant.batches.items() if key.startswith(size))
        return len(next(given, ())) or length(loader)
