"""Records the weights that a rank evaluates, and the samples that one process could not load by itself."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from torch import nn

from harness.checks.evaluation.in_rank.listener import EvaluationListener
from harness.checks.evaluation.records import WITHOUT_LOADER, Evaluated, RecordEvaluations
from harness.instruments import rows
from harness.instruments.replay import values
from harness.instruments.replay.recording import RecordedCall, StepRecording, Value
from harness.instruments.replay.storage import NoRoom, Writer
from harness.rank import names, tensors
from harness.rank.hooks.events import Call, Epoch, Evaluation, Fetch

_MOST_INPUTS, _MOST_INPUT_BYTES = 512, 256 << 20  # for one evaluation
_FETCHED_AHEAD = 2  # batches, before the first forward pass shows that an epoch is an evaluation


class EvaluationRecorder(EvaluationListener[RecordEvaluations]):
    def install(self) -> None:
        super().install()
        assignment = self.observer.assignment
        ranks_on_node = int(assignment.variables["LOCAL_WORLD_SIZE"])
        self._writer = Writer(Path(assignment.scratch, self.options.folder), assignment.rank, ranks_on_node, None)
        self._recording = StepRecording()
        self._has_room = True
        self._input_bytes = 0

    def on_fetch(self, fetch: Fetch) -> None:
        super().on_fetch(fetch)
        loader = self.loader_of(fetch.epoch)
        is_stream = fetch.indices is None and not fetch.ended
        if loader and is_stream and (self.current or fetch.epoch.delivered <= _FETCHED_AHEAD):
            self._record_inputs(loader, values.record_batch, fetch.batch)

    def before_evaluation_forward(self, evaluation: Evaluation, model: nn.Module, call: Call) -> None:
        super().before_evaluation_forward(evaluation, model, call)
        if self.current and not evaluation.epoch:
            self._record_inputs(WITHOUT_LOADER, values.record_arguments, [call.args, call.kwargs])

    def on_training_epoch(self, epoch: Epoch) -> None:
        self._recording.calls.pop(self.loader_of(epoch) or "", None)
        super().on_training_epoch(epoch)

    def use_weights(self, name: str, model: nn.Module) -> None:
        held = names.parameters_in(model) | names.buffers_in(model)
        is_first = self.observer.assignment.rank == 0
        wanted = {path: one for path, one in held.items() if is_first or tensors.describe(one).sharded}
        try:
            self._recording.parameters[name] = {path: self._writer.store(one, True) for path, one in wanted.items()}
        except NoRoom:
            self._has_room = False

    def finish(self, evaluated: Evaluated) -> None:
        try:
            self._writer.end_step(self._recording)
        except NoRoom:
            self._has_room = False
        evaluated.has_weights, self._recording, self._input_bytes = self._has_room, StepRecording(), 0

    def _record_inputs(self, source: str, record: Callable[..., Value], inputs: object) -> None:
        recorded = self._recording.calls.setdefault(source, [])
        self._input_bytes += sum(one.nbytes for one in rows.inputs_in(inputs))
        if len(recorded) < _MOST_INPUTS and self._input_bytes <= _MOST_INPUT_BYTES:
            with suppress(NoRoom):
                recorded.append(RecordedCall(arguments=record(inputs, self._writer.store), buffers={}, random={}))
