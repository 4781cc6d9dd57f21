"""Stores what each of the base's steps was given and what it computed."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor, nn
from torch.optim import Optimizer

from harness.checks.compare.in_rank import recording
from harness.checks.compare.in_rank.recording import MOST_CALLS, BaseStep, ModelCall, ModelTensors
from harness.checks.compare.records import RecordBase
from harness.evidence.record import Kind
from harness.instruments import random_states
from harness.instruments.replay import Recorded, values
from harness.instruments.replay.recording import Stored
from harness.instruments.replay.storage import NoRoom, Writer
from harness.rank import tensors
from harness.rank.flat_shards import parameters_of
from harness.rank.hooks.events import Call, Forward
from harness.rank.hooks.listener import Listener


class BaseRecorder(Listener[RecordBase]):
    def install(self) -> None:
        assignment = self.observer.assignment
        ranks_on_node = int(assignment.variables["LOCAL_WORLD_SIZE"])
        self._writer = Writer(Path(assignment.scratch, self.options.folder), assignment.rank, ranks_on_node, None)
        self._tensors, self._step, self._progress = ModelTensors(self.observer), BaseStep(), Recorded()
        self._call: ModelCall | None = None

    def before_forward(self, forward: Forward, model: nn.Module, call: Call) -> None:
        if forward.with_grad and forward.has_parameters and len(self._step.calls) < MOST_CALLS:
            with self._while_there_is_room():
                self._note_new_tensors(model)
                generators = random_states.global_ones(self.observer.device).items()
                self._call = ModelCall(
                    arguments=values.record_arguments([call.args, call.kwargs], self._writer.store),
                    random={name: self._writer.store(random_states.save_state(one)) for name, one in generators},
                )
                self._step.calls.append(self._call)

    def after_forward(self, forward: Forward, model: nn.Module, call: Call, output: object) -> None:
        recorded, self._call = self._call, None
        if recorded and (first := recording.first_output(output)) is not None:
            with self._while_there_is_room():
                recorded.output, recorded.output_shape = self._writer.store(recording.sample(first)), list(first.shape)

    def before_loss(self, name: str, call: Call) -> None:
        if len(self._step.losses) < MOST_CALLS:
            with self._while_there_is_room():
                self._step.losses.append(values.record_arguments([call.args, call.kwargs], self._writer.store))

    def before_clip(self, parameters: list[Tensor]) -> None:
        with self._while_there_is_room():
            unclipped = self._store(tensors.gradients_of(self._tensors.named(parameters)))
            self._step.unclipped = unclipped | self._step.unclipped

    def before_step(self, optimizer: Optimizer) -> None:
        with self._while_there_is_room():
            self._note_new_tensors(None)
            self._step.gradients = self._store(tensors.gradients_of(self._tensors.named(parameters_of(optimizer))))
            self._step.optimizer, self._step.settings = type(optimizer).__name__, self._tensors.settings(optimizer)
            self._step.is_fused = recording.is_fused(optimizer)
            self._step.random_state = recording.random_state(self.observer.device)

    def after_step(self, optimizer: Optimizer) -> None:
        with self._while_there_is_room():
            self._step.after = self._store(self._tensors.names.parameters())
            self._step.buffers_after = self._store(self._tensors.names.buffers())
            self._writer.end_step(self._step)
            self._progress.steps = self.observer.step.number
        self._step = BaseStep()
        self._tensors.end_step()

    def run_records(self, is_end: bool) -> Iterator[Kind]:
        yield self._progress

    def _note_new_tensors(self, model: nn.Module | None) -> None:
        parameters, buffers = self._tensors.first_seen_in_step(model)
        self._step.before |= self._store(parameters)
        self._step.buffers_before |= self._store(buffers)

    def _store(self, named: Mapping[str, Tensor]) -> dict[str, Stored]:
        return {name: self._writer.store(tensor, replicated=True) for name, tensor in named.items()}

    @contextmanager
    def _while_there_is_room(self) -> Iterator[None]:
        try:
            yield
        except NoRoom as reason:
            self._progress.stopped = str(reason)
            self.observer.stop_run()
