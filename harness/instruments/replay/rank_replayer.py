"""Gives a process all that one rank was given: its batches, model inputs, labels and random states."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from harness.evidence.record import Kind
from harness.instruments import random_states, rows
from harness.instruments.replay import places, recording, values
from harness.instruments.replay.recording import RecordedFetch, States
from harness.instruments.replay.replayer import Replayer, ReplayT
from harness.rank import tensors
from harness.rank.callers import users_line
from harness.rank.hooks.events import Call, Fetch, Forward


class RankReplayer(Replayer[ReplayT]):
    def install(self) -> None:
        self.source = self.observer.assignment.rank
        self.compared = [self.source]
        super().install()
        self._fetches: dict[str, Iterator[RecordedFetch | None]] = {}
        self._last_batches: dict[str, Any] = {}
        self._fetch_ratio = 1.0  # of its own batch's size to the rank's
        self._own_samples = self._given_samples = 0
        self.samples = 0  # in the latest batch
        self._rows: tuple[list[int], list[int]] | None = None  # its own and the rank's, where they were swapped
        self.report_ranks_lengths()
        self._set_random(self.recorded.random.get("start"))

    def on_seed(self, generator: str) -> None:
        self._set_random(self.recorded.random.get(self.places.next_of(f"seed {generator} {users_line()}")))

    def on_optimizer(self, optimizer: Optimizer) -> None:
        super().on_optimizer(optimizer)
        self.places.generators(search=True)
        self._set_random(self.recorded.random.get(self.places.next_of(f"optimizer {users_line()}")))

    def on_fetch(self, fetch: Fetch) -> None:
        super().on_fetch(fetch)
        if (loader := self.places.loader(fetch.epoch)) not in self.training_loaders:
            return
        if loader not in self._fetches:
            self._fetches[loader] = self._recorded_fetches(loader)
        if not fetch.ended:
            self._last_batches[loader] = fetch.batch
        for recorded in itertools.islice(self._fetches[loader], 1):
            if recorded is None:
                fetch.ended = True
            elif loader in self._last_batches:
                if not fetch.ended and fetch.epoch.delivered == 1:
                    self._fetch_ratio = (places.samples_in(fetch) or 1) / (recorded.samples or 1)
                fetch.batch = values.replace_batch(self._last_batches[loader], recorded.batch, self.reader.load)
                fetch.indices, fetch.ended, self.samples = recorded.indices, False, recorded.samples or 0
                self._set_random(recorded.random)

    def on_step_begin(self) -> None:
        super().on_step_begin()
        self.places.generators(search=self.observer.step.number <= 2)

    def replay_call(self, forward: Forward, call: Call, key: str, index: int) -> None:
        recorded, own = self.recorded.calls[key][index], [call.args, call.kwargs]
        # A later stage may be given what the ranks gathered, which is just what one process must not be given.
        is_first_stage = rows.is_first_stage(own)
        call.args, call.kwargs = values.lay_over(own, recorded.arguments, self.reader.load, resize=is_first_stage)
        self._set_random(recorded.random)
        if is_first_stage and forward.with_grad and forward.has_parameters:
            own_inputs, given = rows.inputs_in(own), rows.inputs_in([call.args, call.kwargs])
            self._own_samples += len(own_inputs[0])
            self._given_samples += len(given[0])
            self.samples = self.samples if self._fetches else len(given[0])
            self._rows = (rows.digests(own_inputs), rows.digests(given)) if len(given[0]) < len(own_inputs[0]) else None

    def before_loss(self, name: str, call: Call) -> None:
        if losses := self.recorded.losses.get(key := f"{name} {users_line()}"):
            recorded, own = losses[self.count(key) % len(losses)], [call.args, call.kwargs]
            if list(next(tensors.leaves(own)).shape) == recorded.shape:
                call.args, call.kwargs = values.lay_over(own, recorded.arguments, self.reader.load)
                self._compare_targets(rows.inputs_in(own), rows.inputs_in([call.args, call.kwargs]))

    def before_step(self, optimizer: Optimizer) -> None:
        super().before_step(optimizer)
        self._set_random(self.recorded.random.get("update"))

    def step_records(self) -> Iterator[Kind]:
        self.record.was_fed = bool(self._fetches)
        self.record.batch_ratio = self._fetch_ratio * (self._own_samples or 1) / (self._given_samples or 1)
        self._own_samples = self._given_samples = 0
        return super().step_records()

    def _recorded_fetches(self, loader: str) -> Iterator[RecordedFetch | None]:
        """Where one process takes several times a rank's micro-batches in a step, it takes the rank's again."""
        fetches = recording.fetches_of(self.folder, self.source, loader, self.observer.program.steps)
        per_step = max(1, len(recording.read_inputs(self.folder, self.source, 1).passes))
        group: list[RecordedFetch] = []
        for fetch in fetches:
            group += [fetch] if fetch else []
            if fetch is None or len(group) == per_step:
                yield from group * self.options.repeats
                if fetch is None:
                    yield None
                group = []
        yield from group

    def _compare_targets(self, own: list[Tensor], given: list[Tensor]) -> None:
        """Notes whether the rank pairs an input with another label than this process does by itself.

        The replay takes the rank's labels, which would hide a script that slices its inputs by rank but not its labels.
        """
        if not (self._rows and own and given):
            return
        pairs = []
        for inputs, targets in zip(self._rows, (own[0], given[0]), strict=True):
            if targets.numel() % len(inputs):
                return
            pairs.append(set(zip(inputs, rows.digests([targets.reshape(len(inputs), -1)]), strict=False)))
        self.record.other_targets |= set(self._rows[1]) <= set(self._rows[0]) and not pairs[1] <= pairs[0]

    def _set_random(self, states: States | None) -> None:
        for name, generator in self.places.generators().items():
            if states and name in states:
                random_states.load_state(generator, self.reader.load(states[name]))
