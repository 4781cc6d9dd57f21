"""Follows a script through its steps, passes events to the listeners, and stops it at the step limit."""

import math
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import NoReturn, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from harness.evidence.assignment import Assignment
from harness.evidence.record import Kind, by_kind
from harness.evidence.run import Noted
from harness.evidence.spec import Training
from harness.evidence.training import Overview, Step
from harness.rank import allocator, flat_shards, names, tensors
from harness.rank.event_sender import EventSender
from harness.rank.groups import Groups
from harness.rank.hooks.boundary import Boundary
from harness.rank.hooks.events import Forward

_MOST_SKIPPED_IN_A_ROW = 100  # GradScaler has by then halved its scale to nothing
_MOST_NONFINITE_IN_A_ROW = 1000  # backward passes, of a script that itself skips such steps
_MOST_FORWARDS = 4096  # between two steps; a long evaluation may keep gradients on
_KEPT_FOR_NEXT_STEP = 8  # a GAN runs its generator before the discriminator's step, and trains it after


class _Reporter(Protocol):
    def step_records(self) -> Iterable[Kind]: ...

    def run_records(self, is_end: bool) -> Iterable[Kind]: ...


class Observer:
    """Listeners read its public attributes, which say where the script is."""

    def __init__(
        self,
        assignment: Assignment,
        program: Training,
        device: torch.device,
        sender: EventSender,
        groups: Groups,
        stop_run: Callable[[], NoReturn],
        on_device: Callable[[torch.device], None],
    ) -> None:
        self.assignment, self.program, self._on_device = assignment, program, on_device
        self.sender, self.groups, self.stop_run = sender, groups, stop_run
        self.boundary = Boundary(device, sender)
        self.names = names.Names()
        self.overview = Overview()
        self.step = Step(number=1)
        self.forwards: list[Forward] = []  # with gradients on, since the last step
        self.optimized: dict[str, Tensor] = {}  # this and `new_parameters` are filled only during an optimizer's step
        self.new_parameters: dict[str, Tensor] = {}
        self.ever_optimized: set[str] = set()
        self.activity = 0  # grows while the script makes progress
        self.threads = {threading.get_ident()}  # those that train
        self.training_thread: int | None = None  # the one that last ran a backward pass
        self.has_stepped = self.is_loading = False
        self.last_step = program.steps

        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._stepped: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._step_begun = False
        self._collectives = 0
        self._sent = Overview().model_dump()
        self._listeners: list[_Reporter] = []
        self._handlers: dict[str, list[Callable[..., None]]] = {}
        self._deliver = self.boundary.own(self._call_handlers)
        os.register_at_fork(after_in_child=self._stop_listening)

    def add_listener(self, listener: _Reporter, events: Iterable[str]) -> None:
        """`events` names the methods of it that are to be called."""
        self._listeners.append(listener)
        for event in events:
            self._handlers.setdefault(event, []).append(getattr(listener, event))

    @property
    def device(self) -> torch.device:
        """On a job with GPUs, it has no index until the script has shown which it uses."""
        return self.boundary.device

    def note_device_of(self, parameter: Tensor) -> None:
        """Takes the rank's device from a parameter. The CPU is not final, since parameters may be moved later."""
        if self.assignment.job_env.device == "cuda" and self.device.index is None:
            device = tensors.device_of(parameter)
            if device.type in ("cuda", "cpu") and device != self.device:
                self.boundary.device = device
                self._on_device(device)

    def note(self, record: Kind) -> None:
        """Sends the record at once. A judge finds it in `rank.all(kind)`."""
        self.sender.send(Noted(records=by_kind(record)))

    def is_heard(self, *events: str) -> bool:
        return any(self._handlers.get(event) for event in events)

    def emit(self, event: str, *args: object) -> None:
        if self._handlers.get(event):
            self._deliver(event, *args)

    @property
    def is_listening(self) -> bool:
        """False in the harness's own work, in threads that do not train, and in loader workers."""
        return not self.boundary.inside and threading.get_ident() in self.threads

    def optimizers(self) -> list[Optimizer]:
        """Returns the live optimizers, in the order in which they were built."""
        return [optimizer for reference in self._optimizers if (optimizer := reference()) is not None]

    def trained_models(self) -> list[nn.Module]:
        """Returns the models that a backward pass has reached in this step."""
        reached = (forward.model() for forward in self.forwards if forward.reached and forward.has_parameters)
        return list({id(model): model for model in reached if model is not None}.values())

    def note_optimizer(self, optimizer: Optimizer) -> None:
        self.threads.add(threading.get_ident())
        if not any(known is optimizer for known in self.optimizers()):
            self._optimizers.append(weakref.ref(optimizer))
            self.emit("on_optimizer", optimizer)

    def note_forward(self, forward: Forward) -> None:
        self.forwards.append(forward)
        del self.forwards[:-_MOST_FORWARDS]

    def begin_step(self) -> None:
        if not self._step_begun:
            self._step_begun = True
            self.boundary.own(self._begin_step)()

    def note_backward(self, loss: float | None) -> None:
        overview, self.training_thread = self.overview, threading.get_ident()
        self.step.backward_passes += 1
        overview.passes_since_step += 1
        if loss is not None:
            self.step.loss = (self.step.loss or 0.0) + loss
            overview.nonfinite_losses = 0 if math.isfinite(loss) else overview.nonfinite_losses + 1
        if overview.passes_since_step > 1:  # the script may never step again
            self.send_overview()
        if overview.nonfinite_losses >= _MOST_NONFINITE_IN_A_ROW:
            self.stop_run()

    def before_step(self, optimizer: Optimizer) -> None:
        self.threads.add(threading.get_ident())
        parameters = flat_shards.parameters_of(optimizer)
        for parameter in parameters[:1]:
            self.note_device_of(parameter)
        self.new_parameters = self.names.learn(parameters, self.trained_models())
        self.optimized = {self.names[parameter]: parameter for parameter in parameters}
        self.ever_optimized.update(self.optimized)
        self.step.optimizer = self._stepped.setdefault(optimizer, len(self._stepped))
        self.step.learning_rates = [float(one["lr"]) for one in optimizer.param_groups if one.get("lr") is not None]
        self.emit("before_step", optimizer)

    def after_step(self, optimizer: Optimizer, evaluations: int) -> None:
        step, collectives = self.step, self.groups.collectives()
        step.collectives, self._collectives = collectives - self._collectives, collectives
        step.evaluations = evaluations
        self.emit("after_step", optimizer)
        step.records = by_kind(*(record for listener in self._listeners for record in listener.step_records()))
        self.optimized, self.new_parameters, self.has_stepped = {}, {}, True
        self.overview.passes_since_step = self.overview.skipped_since_step = self.overview.nonfinite_losses = 0
        self.forwards = [forward for forward in self.forwards[-_KEPT_FOR_NEXT_STEP:] if not forward.reached]
        self.send_overview()
        self.sender.send(step)
        if step.number >= self.last_step:
            self.stop_run()
        self.step, self._step_begun = Step(number=step.number + 1), False

    def skip_step(self) -> None:
        self.step.skipped += 1
        self.step.loss = None
        self.overview.skipped_steps += 1
        self.overview.skipped_since_step += 1
        self.emit("on_step_skipped")
        if self.step.skipped >= _MOST_SKIPPED_IN_A_ROW:
            self.stop_run()

    def finish(self) -> None:
        self.boundary.own(self.send_overview)(is_end=True)

    def send_overview(self, is_end: bool = False) -> None:
        self.overview.communicated = self.groups.collectives() > 0
        self.overview.records = by_kind(*(record for own in self._listeners for record in own.run_records(is_end)))
        if self.sender.in_rank and (current := self.overview.model_dump()) != self._sent:
            self._sent = current
            self.sender.send(self.overview)

    def _begin_step(self) -> None:
        self.emit("on_step_begin")
        if not self.has_stepped:
            # Not before the model is built, so that memory which it leaves uninitialized holds what it would otherwise.
            if not self.program.is_timed:
                allocator.keep_freed_tensors()
            self._collectives = self.groups.collectives()
            self.send_overview()

    def _call_handlers(self, event: str, *args: object) -> None:
        for handler in self._handlers[event]:
            handler(*args)

    def _stop_listening(self) -> None:
        self.threads.clear()
        self._handlers.clear()
