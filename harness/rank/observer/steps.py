"""Assembles the evidence of each optimizer step, and parks the rank at the step limit."""

import math
from collections.abc import Callable
from typing import NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from harness.evidence.assignment import Assignment
from harness.evidence.spec import Anchoring, Training
from harness.evidence.training import State, Step, Traits
from harness.rank import recorder
from harness.rank.channel import Channel
from harness.rank.groups import Groups
from harness.rank.observer import comparable, optimizers, tensors
from harness.rank.observer.anchors import Anchors, Following, Storing
from harness.rank.observer.clock import Clock
from harness.rank.observer.draws import Draws
from harness.rank.observer.faults import Faults
from harness.rank.observer.forwards import Forwards
from harness.rank.observer.gradients import EarlyGradients
from harness.rank.observer.layout import Layout
from harness.rank.observer.loaders import Loaders
from harness.rank.observer.names import Names
from harness.seeding import _tf32
from harness.throughput._flops import flop_counter

_MOST_SKIPPED_IN_A_ROW = 100  # GradScaler has by then halved its scale to nothing


class Observer:
    def __init__(
        self,
        assignment: Assignment,
        program: Training,
        device: torch.device,
        channel: Channel,
        groups: Groups,
        park: Callable[[], NoReturn],
    ) -> None:
        self._program, self._device, self._channel, self._groups, self._park = program, device, channel, groups, park
        self._traits, self._sent_traits = Traits(), Traits()
        self._step = Step(number=1)
        self._step_begun = False
        self._weights: dict[str, int] = {}
        self._optimized: dict[str, Tensor] = {}
        self._trained: set[str] = set()
        self._optimizers = WeakIdKeyDictionary()
        self._collectives = self._collectives_before_update = self._flops = 0

        anchoring = program.anchoring
        self._clock = clock = Clock(device, channel)
        self._names = Names()
        self._layout = Layout(assignment.rank, program.model_group_size)
        self._draws = Draws(device, enabled=bool(anchoring or program.record_state))
        self._loaders = Loaders(clock, self._traits, self._draws.ignored, sketches=program.sketch_shares)
        self._forwards = Forwards(clock, self._loaders, self._before_forward, detailed=bool(anchoring))
        self._early = EarlyGradients(clock)
        self._faults = Faults(assignment, program.faults, channel)
        self._anchors = self._anchor(anchoring, assignment.scratch) if anchoring else Anchors()
        self._counter = flop_counter().__enter__() if program.count_flops else None
        self._read_gradients = clock.own(self._gather_gradients)
        if program.record_state and assignment.spec.world_size > 2:
            comparable.keep_buckets()
        comparable.watch_autocast(self._traits, allowed=anchoring.autocast if anchoring else True)
        optimizers.OptimizerCalls(self._before_update, clock.own(self._after_update), clock.own(self._skipped))

    @property
    def activity(self) -> int:
        """Grows while the script makes progress."""
        return self._forwards.calls + self._loaders.fetches

    def note_mapped_cuda(self) -> None:
        if not self._traits.mapped_cuda and self._channel.in_rank:
            self._traits.mapped_cuda = True
            self._send_traits()

    def finish(self) -> dict[str, int]:
        """The final weights: of the parameters that are still alive, and else as the last step left them."""
        self._send_traits()
        return self._weights | self._clock.own(tensors.digests)(self._names.parameters())

    def _anchor(self, anchoring: Anchoring, scratch: str) -> Anchors:
        comparable.switch_dropout_off(self._traits)
        self._early.watch_clipping()
        if anchoring.batch_factor > 1:
            (comparable.repeat_batches if anchoring.repeat_batch else comparable.join_batches)(anchoring.batch_factor)
        if anchoring.role == "store":
            return Storing(anchoring, scratch, self._channel)
        return Following(anchoring, scratch) if anchoring.role == "follow" else Anchors()

    def _before_forward(self, model: nn.Module) -> None:
        if not self._step_begun:
            self._begin_step()
        if self._program.trace_nonfinite:
            self._early.trace(model)
        self._anchors.before_forward(model)

    def _begin_step(self) -> None:
        self._step_begun = True
        collectives = self._groups.collectives()
        if self._step.number == 1:
            self._clock.start()
            self._draws.start()
            self._collectives = collectives
            self._flops = self._counter.get_total_flops() if self._counter else 0
            if self._program.anchoring and self._device.type == "cuda":
                _tf32.switch_off()  # it rounds as coarsely as autocast does
            self._send_traits()
        elif collectives != self._collectives:  # the script may have shared its weights after the step
            now = tensors.digests(self._names.parameters())
            self._step.settled = {name: digest for name, digest in now.items() if digest != self._weights.get(name)}
        if self._program.record_state:
            self._step.state = State(random=self._draws.states())

    def _before_update(self, optimizer: Optimizer) -> None:
        if self._program.faults:
            self._faults.delay(self._step.number)
        self._read_gradients(optimizer)

    def _gather_gradients(self, optimizer: Optimizer) -> None:
        step = self._step
        self._anchors.restore()
        parameters = optimizers.parameters_of(optimizer)
        new = self._names.learn(parameters, self._forwards.models())
        step.tensors = {name: self._layout.describe(parameter) for name, parameter in new.items()}
        step.initial = tensors.digests(new)
        step.optimizer = self._optimizers.setdefault(optimizer, len(self._optimizers))
        step.joins = self._layout.joins
        step.learning_rates = optimizers.learning_rates(optimizer)
        step.drew = self._draws.take()
        self._draws.start()
        if self._program.record_state:
            step.state = step.state or State()
            step.state.weights = tensors.digests(self._names.parameters())
            step.state.bystanders = sorted(map(tensors.digest, self._names.bystanders()))
            step.state.optimizer = optimizers.state_digest(optimizer)

        self._optimized = {str(self._names.of(parameter)): parameter for parameter in parameters}
        self._faults.spoil_gradient(step.number, self._optimized)
        gradients = {name: p.grad for name, p in self._optimized.items() if p.grad is not None}
        step.gradient_norms = tensors.norms(gradients)
        step.nonfinite_gradients = [name for name, norm in step.gradient_norms.items() if not math.isfinite(norm)]
        if new or not self._trained.issuperset(gradients):
            self._trained.update(gradients)
            trained = {name: p for name, p in self._names.parameters().items() if name in self._trained}
            self._layout.update(self._traits, self._names, trained)
        self._early.report(step, self._names)
        self._anchors.before_update(step, new, self._optimized)
        self._collectives_before_update = self._groups.collectives()

    def _after_update(self, optimizer: Optimizer, evaluations: int) -> None:
        step = self._step
        self._faults.flip_bit(step.number, self._optimized)
        self._weights = step.weights = tensors.digests(self._names.parameters())
        step.buffers = tensors.digests(self._names.buffers())
        step.nonfinite_weights = tensors.nonfinite(self._optimized)
        self._anchors.after_update(step, self._optimized)
        if step.comparison and step.comparison.weights:
            self._weights = tensors.digests(self._names.parameters())
        self._optimized = {}
        self._forwards.report(step)

        collectives = self._groups.collectives()
        step.collectives, self._collectives = collectives - self._collectives, collectives
        step.optimizer_communicates = collectives != self._collectives_before_update
        step.evaluations = evaluations
        if self._counter:
            step.flops, self._flops = self._counter.get_total_flops() - self._flops, self._counter.get_total_flops()
        if self._program.anchoring and step.number <= 2:
            self._traits.reduced_in = recorder.narrowest_reduction()
        self._send_traits()
        self._clock.lap(step)
        self._channel.send(step)
        if step.number >= self._program.steps:
            self._park()
        self._step, self._step_begun = Step(number=step.number + 1), False

    def _skipped(self) -> None:
        self._step.skipped += 1
        self._traits.unapplied_steps += 1
        self._early.forget()
        self._forwards.forget_loss()
        if self._step.skipped >= _MOST_SKIPPED_IN_A_ROW:
            self._park()

    def _send_traits(self) -> None:
        self._traits.communicated = self._groups.collectives() > 0
        narrow = sorted(map(tensors.dtype_name, self._forwards.narrow_dtypes))
        self._traits.computed_in = narrow[0] if narrow else None
        if self._traits != self._sent_traits:
            self._sent_traits = self._traits.model_copy()
            self._channel.send(self._traits)
