"""Records what a rank trains on and what it gets, for `parity` to replay."""

import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from harness.evidence.record import Kind
from harness.instruments import random_states, rows
from harness.instruments.loss_terms import graph
from harness.instruments.replay import Recorded, RecordForReplay, places, values
from harness.instruments.replay.draws import DrawHook
from harness.instruments.replay.recording import (
    RecordedCall,
    RecordedFetch,
    RecordedLoss,
    RecordedPass,
    States,
    StepRecording,
    Stored,
    Value,
)
from harness.instruments.replay.storage import NoRoom, Writer
from harness.rank import names, tensors
from harness.rank.callers import users_line
from harness.rank.flat_shards import parameters_of
from harness.rank.hooks.events import Call, Epoch, Fetch, Forward
from harness.rank.hooks.listener import Listener
from harness.workloads import exports

_MOST_WITHOUT_BACKWARD = 64  # batches or calls in a row; any more are an evaluation

HandlerT = TypeVar("HandlerT", bound=Callable[..., None])


def _while_there_is_room(event: HandlerT) -> HandlerT:
    @functools.wraps(event)
    def record(recorder: "ReplayRecorder", *args: Any) -> None:
        try:
            if not recorder.progress.stopped:
                event(recorder, *args)
        except NoRoom as reason:
            recorder.progress.stopped = str(reason)

    return cast(HandlerT, record)


class ReplayRecorder(Listener[RecordForReplay]):
    needs = graph.NEEDS

    def install(self) -> None:
        assignment = self.observer.assignment
        folder = Path(assignment.scratch, self.options.folder)
        ranks_on_node = int(assignment.variables["LOCAL_WORLD_SIZE"])
        self._writer = Writer(folder, assignment.rank, ranks_on_node, self.options.max_bytes)
        self._places = places.Places(self.observer)
        self.progress = Recorded()
        self._step = StepRecording()
        self._weights: dict[int, Stored] = {}  # stored since the last forward pass
        self._fetched: dict[str, tuple[Epoch, bool]] = {}  # since the last backward pass, and whether it ended
        self._in_eval_mode: list[tuple[Forward, str, RecordedCall]] = []
        self._of_frozen_models: list[tuple[Forward, RecordedCall]] = []  # before the step's first batch
        self._sketch: graph.GradientSketch | None = None
        self._idle: dict[str, int] = {}  # loader or call -> its events since the last backward pass
        self._before: dict[int, Stored] = {}  # each parameter as this step first saw it
        self._call: RecordedCall | None = None
        self._keeps_checksums = False
        self._note_random("start")
        if self.options.with_draws:
            DrawHook(self.observer, self._note_draw)

    def on_seed(self, generator: str) -> None:
        self._note_random(self._places.next_of(f"seed {generator} {users_line()}"))

    def on_optimizer(self, optimizer: Optimizer) -> None:
        self._places.generators(search=True)
        self._note_random(self._places.next_of(f"optimizer {users_line()}"))

    def on_epoch(self, epoch: Epoch) -> None:
        self._places.begin_epoch(epoch)

    @_while_there_is_room
    def on_fetch(self, fetch: Fetch) -> None:
        loader = self._places.loader(fetch.epoch)
        if not torch.is_grad_enabled() or self._is_idle(loader):
            return
        self._fetched.pop(loader, None)
        self._fetched[loader] = fetch.epoch, fetch.ended
        fetches = self._step.fetches.setdefault(loader, [])
        if fetch.ended:
            fetches.append(None)
            return
        batch = values.record_batch(fetch.batch, self._writer.store)
        fetches.append(
            RecordedFetch(batch=batch, indices=fetch.indices, samples=places.samples_in(fetch), random=self._random())
        )

    @_while_there_is_room
    def on_step_begin(self) -> None:
        self._places.generators(search=self.observer.step.number <= 2)
        self._step.forward_seen = True
        self._note_optimizers()

    @_while_there_is_room
    def before_forward(self, forward: Forward, model: nn.Module, call: Call) -> None:
        if (state := self._places.state(forward, model)) not in self._step.parameters:
            self._step.parameters[state] = {path: self._weight(p) for path, p in names.parameters_in(model).items()}
        self._weights.clear()
        key = self._places.call(forward, model)
        is_teacher = not forward.with_grad and not self._places.is_optimized(model)
        if (forward.with_grad or is_teacher or model.training) and not self._is_idle(key):
            # Without gradients, inputs follow from a loader's batch, and may be an evaluation's.
            with_inputs = forward.with_grad or (is_teacher and not self._step.fetches)
            recorded = RecordedCall(
                arguments=self._arguments(call) if with_inputs else Value(kind="own"),
                buffers={path: self._writer.store(b, replicated=True) for path, b in names.buffers_in(model).items()},
                random=self._random(),
            )
            self._step.calls.setdefault(key, []).append(recorded)
            self._call = recorded
            if not (model.training or self._step.fetches or self._places.is_optimized(model)):
                self._of_frozen_models.append((forward, recorded))
            elif not model.training and forward.with_grad and self._places.is_optimized(model):
                self._in_eval_mode.append((forward, key, recorded))

    def after_forward(self, forward: Forward, model: nn.Module, call: Call, output: object) -> None:
        if self._call:
            self._call.first_output, self._call = rows.first_values(output), None

    @_while_there_is_room
    def before_loss(self, name: str, call: Call) -> None:
        if not self._is_idle(key := f"{name} {users_line()}"):
            shape = list(next(tensors.leaves([call.args, call.kwargs])).shape)
            self._step.losses.setdefault(key, []).append(RecordedLoss(arguments=self._arguments(call), shape=shape))

    @_while_there_is_room
    def before_backward(self, roots: list[Tensor]) -> None:
        self._note_training()
        terms = [term for _, term in graph.loss_terms(roots)]
        self._step.passes.append(RecordedPass(terms=terms, unsynced=self.observer.step.ddp_synced is False))
        self._sketch = graph.GradientSketch(roots, self.observer.boundary.own)

    def after_backward(self) -> None:
        if self._sketch:
            self._step.passes[-1].sketch, self._sketch = self._sketch.finish(), None

    @_while_there_is_room
    def before_step(self, optimizer: Optimizer) -> None:
        self._note_training()
        gradients = tensors.gradients_of(self.observer.optimized)
        in_all = 2 * self.observer.program.steps * sum(one.numel() * one.itemsize for one in gradients.values())
        self._keeps_checksums |= in_all > (self.options.checksums_above or math.inf)
        checksum_only = self._keeps_checksums and self.observer.has_stepped
        self._step.gradients = {name: self._writer.store(g, True, checksum_only) for name, g in gradients.items()}
        named = self.observer.names.parameters().items()
        self._step.by_name = {name: self._before[id(one)] for name, one in named if id(one) in self._before}
        self._before = {}
        self._step.settings = places.settings_of(optimizer)
        self._note_random("update")
        while exports.pending:
            export = exports.pending.popleft()
            self._step.exports[export.name] = self._writer.store(export.local)._replace(offsets=list(export.offsets))

    @_while_there_is_room
    def after_step(self, optimizer: Optimizer) -> None:
        self._step.weights = {
            name: self._writer.store(one, True, self._keeps_checksums) for name, one in self.observer.optimized.items()
        }
        self._weights.clear()
        self._before.clear()
        for forward, key, recorded in self._in_eval_mode:
            if not forward.reached:  # an evaluation that left gradients on
                self._step.calls[key] = [call for call in self._step.calls[key] if call is not recorded]
        for forward, recorded in self._of_frozen_models if self._step.fetches else ():
            if not forward.reached:  # such as a moving average that draws sample images, in batches of its own size
                recorded.arguments = Value(kind="own")
        self._writer.end_step(self._step)
        self._step, self._in_eval_mode, self._of_frozen_models = StepRecording(), [], []
        self.progress.steps, self.progress.bytes = self.observer.step.number, self._writer.used

    def run_records(self, is_end: bool) -> Iterator[Kind]:
        yield self.progress

    def _is_idle(self, key: str) -> bool:
        self._idle[key] = self._idle.get(key, 0) + 1
        return self._idle[key] > _MOST_WITHOUT_BACKWARD

    def _note_training(self) -> None:
        """Notes the loaders fetched from since the last backward pass as training loaders.

        A loader that ran out before another was fetched from is left out, since it served an evaluation.
        """
        for position, (loader, (epoch, ended)) in enumerate(reversed(self._fetched.items())):
            if not (ended and position):
                self._step.training_loaders[loader] = places.dataset_key(epoch.loader), epoch.length
        self._fetched.clear()
        self._idle.clear()
        if not self._step.optimizers:
            self._note_optimizers()

    def _note_optimizers(self) -> None:
        self._step.optimizers = [list(map(self._weight, parameters_of(one))) for one in self.observer.optimizers()]

    def _weight(self, parameter: Tensor) -> Stored:
        if (stored := self._weights.get(id(parameter))) is None:
            value = torch.empty(0) if nn.parameter.is_lazy(parameter) else parameter
            stored = self._weights[id(parameter)] = self._writer.store(value, replicated=True)
        self._before.setdefault(id(parameter), stored)
        return stored

    @_while_there_is_room
    def _note_draw(self, key: str, numbers: Tensor) -> None:
        if not self._is_idle(key):
            self._step.draws.setdefault(key, []).append(self._writer.store(numbers))

    def _arguments(self, call: Call) -> Value:
        return values.record_arguments([call.args, call.kwargs], self._writer.store)

    @_while_there_is_room
    def _note_random(self, moment: str) -> None:
        self._step.random[moment] = self._random()

    def _random(self) -> States:
        return {
            name: self._writer.store(random_states.save_state(one)) for name, one in self._places.generators().items()
        }
