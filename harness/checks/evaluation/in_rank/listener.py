"""What the ranks and one process both note of an evaluation: its samples, and what is printed or logged after it."""

import re
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from harness.checks.evaluation.in_rank.log_files import LogFiles
from harness.checks.evaluation.in_rank.printed_output import LONGEST_LINE, PrintedOutput, as_lines
from harness.checks.evaluation.records import Evaluated, EvaluationPass, PrintedLine
from harness.evidence.record import Kind
from harness.instruments import rows
from harness.instruments.replay.places import Places
from harness.rank import names, sizes, tensors
from harness.rank.callers import users_line, users_location
from harness.rank.hooks.events import Call, Epoch, Evaluation, Fetch
from harness.rank.hooks.listener import InstrumentT, Listener

_MOST_AT_ONE_LINE, _MOST_EVALUATIONS = 4, 12
_MOST_SAMPLES = 20_000
_MOST_LINES = 60
_MOST_WEIGHT_SETS = 4
_PROGRESS_BAR = re.compile(r"\d%\||it/s|s/it|━")
_DIGITS = re.compile(r"[\d\s.+-]+")


class EvaluationListener(Listener[InstrumentT]):
    def install(self) -> None:
        self.current: Evaluated | None = None
        self._places = Places(self.observer)
        self._counts: Counter[str] = Counter()
        self._is_evaluating = False  # `current` is None all the same once there have been too many evaluations
        self._passes: dict[Evaluation, EvaluationPass] = {}
        self._of_epochs: weakref.WeakKeyDictionary[Epoch, EvaluationPass] = weakref.WeakKeyDictionary()
        self._weight_sets: dict[str, list[float]] = {}  # model -> a sample of each set that it had in this evaluation
        self._progress: set[str] = set()  # the forms of lines that were printed while a pass went on
        self._collectives = 0
        self._log_files = LogFiles(self.observer)
        PrintedOutput(self._hear)

    def on_scalars_logged(self, scalars: Mapping[str, Any]) -> None:
        for line in as_lines(scalars) if self.current else ():
            self._keep_line(line)

    def on_metric_named(self, name: str) -> None:
        if self.current and (location := users_location(self.observer.assignment.locator)):
            self.current.named_at.setdefault(name, location)

    def use_weights(self, name: str, model: nn.Module) -> None:
        """The model is about to be evaluated with weights that it has not had in this evaluation."""
        raise NotImplementedError

    def finish(self, evaluated: Evaluated) -> None:
        pass

    def loader_of(self, epoch: Epoch) -> str | None:
        return self._of_epochs[epoch].loader if epoch in self._of_epochs else None

    def on_epoch(self, epoch: Epoch) -> None:
        size = sizes.length(epoch.loader.dataset)
        self._of_epochs[epoch] = EvaluationPass(loader=self._places.next_of(str(size)))

    def on_training_epoch(self, epoch: Epoch) -> None:
        self._of_epochs.pop(epoch, None)

    def on_fetch(self, fetch: Fetch) -> None:
        if (one := self._of_epochs.get(fetch.epoch)) is not None:
            self._forget_progress(one)
            one.is_whole = fetch.ended or fetch.epoch.delivered == fetch.epoch.length
            if fetch.indices and len(one.batches) * len(fetch.indices) <= _MOST_SAMPLES:
                one.batches.append(fetch.indices)

    def before_evaluation_forward(self, evaluation: Evaluation, model: nn.Module, call: Call) -> None:
        if evaluation not in self._passes and (self.current or not self._is_evaluating):
            self._read_log_files()
        self.begin_evaluation(evaluation)
        if not (current := self.current):
            return
        collectives = self.observer.groups.collectives()
        if evaluation not in self._passes:
            self._passes[evaluation] = (evaluation.epoch and self._of_epochs.get(evaluation.epoch)) or EvaluationPass()
            self._collectives = collectives
        one = self._passes[evaluation]
        self._forget_progress(one)
        one.forwards += 1
        one.collectives, self._collectives = one.collectives + collectives - self._collectives, collectives
        current.is_too_long |= len(one.rows) > _MOST_SAMPLES
        if not current.is_too_long and rows.is_first_stage(arguments := [call.args, call.kwargs]):
            one.rows += rows.digests(rows.inputs_in(arguments))
        self._notice_weights(current, model)

    def after_evaluations(self) -> None:
        self._read_log_files()
        current, self.current, self._is_evaluating = self.current, None, False
        if current:
            current.passes = [one for evaluation, one in self._passes.items() if not evaluation.was_training]
            self.finish(current)
            self.observer.note(current)

    def run_records(self, is_end: bool) -> Iterator[Kind]:
        if is_end:
            self.after_evaluations()
        return iter(())

    def begin_evaluation(self, evaluation: Evaluation) -> None:
        """Sets `current`, unless an evaluation is going already.

        It is known by the line of its loop, since ranks may call `model.module(x)` where one process calls `model(x)`.
        """
        if self._is_evaluating:
            return
        self._is_evaluating, self._passes, self._weight_sets = True, {}, {}
        self._counts[line := evaluation.epoch.site if evaluation.epoch else users_line()] += 1
        number = sum(min(count, _MOST_AT_ONE_LINE) for count in self._counts.values())
        if self._counts[line] <= _MOST_AT_ONE_LINE and number <= _MOST_EVALUATIONS:
            self.current = Evaluated(
                key=f"{line} #{self._counts[line]}",
                number=number,
                step=self.observer.step.number - 1,
                location=users_location(self.observer.assignment.locator),
            )

    def _notice_weights(self, current: Evaluated, model: nn.Module) -> None:
        """Calls `use_weights` when the model's weights are new, as when a moving average is swapped in."""
        seen = self._weight_sets.setdefault(key := self._places.model(model), [])
        if seen and (seen[-1] == _sample(model) or len(seen) == _MOST_WEIGHT_SETS):
            return
        self.use_weights(f"{key} {len(seen)}", model)
        seen.append(_sample(model))
        buffers = sorted(tensors.digests(names.buffers_in(model)).items())
        current.buffers = hash((current.buffers, *(digest for _, digest in buffers)))
        is_narrow = any(parameter.element_size() < 4 for parameter in model.parameters())
        current.is_16_bit |= is_narrow or torch.is_autocast_enabled(self.observer.device.type)

    def _forget_progress(self, one: EvaluationPass) -> None:
        """Drops the lines printed during a pass as progress reports, and remembers their form to drop later ones."""
        self._progress.update(_DIGITS.sub("", line.text) for line in one.lines)
        one.lines = []

    def _hear(self, text: str) -> None:
        if self.observer.is_listening:
            self._keep_line(text)

    def _read_log_files(self) -> None:
        for line, location in self._log_files.new_lines():
            self._keep_line(line, location)

    def _keep_line(self, text: str, location: str | None = None) -> None:
        if not (self.current and self._passes and re.search(r"\d", text)):
            return
        lines = next(reversed(self._passes.values())).lines
        is_progress = _PROGRESS_BAR.search(text) or _DIGITS.sub("", text) in self._progress
        if not is_progress and len(lines) < _MOST_LINES and len(text) <= LONGEST_LINE:
            collectives, location = (
                self.observer.groups.collectives() - self._collectives,
                location or users_location(self.observer.assignment.locator),
            )
            lines.append(PrintedLine(text=text, collectives=collectives, location=location))


def _sample(model: nn.Module) -> float:
    """Returns a cheap fingerprint of the model's weights, from the first values of its last parameter."""
    *_, last = names.parameters_in(model).values()
    return float(tensors.dense(last).flatten()[:64].abs().double().sum().nan_to_num())
