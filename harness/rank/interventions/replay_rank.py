"""One of N copies of a script. It runs as one process on what one rank saw, and the copies' gradients are averaged."""

import functools
import itertools
import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from harness.evidence.instruments import ReplayRank
from harness.evidence.record import Kind
from harness.evidence.replay import BackwardPass, LossTerm
from harness.rank import generators, names, rows, tensors
from harness.rank.hooks.events import Call, Fetch, Forward
from harness.rank.hooks.optimizers import parameters_of
from harness.rank.patching import users_line
from harness.rank.replay import graph, places, recording, values, weighing
from harness.rank.replay.averaging import Copies, OutOfStep
from harness.rank.replay.recording import RecordedFetch, RecordedPass, States
from harness.rank.replay.replayer import Replayer


class RankReplayer(Replayer[ReplayRank]):
    def install(self) -> None:
        self.source = self.observer.assignment.rank
        self.compared = [self.source]
        super().install()
        self._copies = Copies(self.observer.assignment)
        self._fetches: dict[str, Iterator[RecordedFetch | None]] = {}
        self._last_batches: dict[str, Any] = {}
        self._fetch_ratio = 1.0  # of its own batch's size to the rank's
        self._own_samples = self._given_samples = self._samples = 0
        self._rows: tuple[list[int], list[int]] | None = None  # its own and the rank's, where they were swapped
        self._pass: tuple[RecordedPass | None, graph.GradientSketch] | None = None
        self._is_averaged = self._defers = False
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
                fetch.batch = values.lay_over(self._last_batches[loader], recorded.batch, self.reader.load)
                fetch.indices, fetch.ended, self._samples = recorded.indices, False, recorded.samples or 0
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
            self._samples = self._samples if self._fetches else len(given[0])
            self._rows = (rows.digests(own_inputs), rows.digests(given)) if len(given[0]) < len(own_inputs[0]) else None

    def before_loss(self, name: str, call: Call) -> None:
        if losses := self.recorded.losses.get(key := f"{name} {users_line()}"):
            recorded, own = losses[self.count(key) % len(losses)], [call.args, call.kwargs]
            if list(next(tensors.leaves(own)).shape) == recorded.shape:
                call.args, call.kwargs = values.lay_over(own, recorded.arguments, self.reader.load)
                self._compare_targets(rows.inputs_in(own), rows.inputs_in([call.args, call.kwargs]))

    def before_backward(self, roots: list[Tensor]) -> None:
        passes, number = self.recorded.passes, self.observer.step.backward_passes
        recorded = passes[number % len(passes)] if passes else None
        found = graph.loss_terms(roots)
        terms, rank_terms = [term for _, term in found], recorded.terms if recorded else []
        factors = self._weigh(terms, rank_terms, unsynced=bool(recorded and recorded.unsynced))
        for (node, _), factor in zip(found, factors, strict=True):
            if factor != 1:
                node.register_prehook(functools.partial(_scaled, factor))
        self.record.passes.append(
            BackwardPass(terms=terms, rank_terms=rank_terms, factors=factors, samples=self._samples)
        )
        self._pass = recorded, graph.GradientSketch(roots, self.observer.boundary.own, self._samples)

    def after_backward(self) -> None:
        assert self._pass
        (recorded, sketch), described = self._pass, self.record.passes[-1]
        match = graph.compare_sketches(recorded.sketch if recorded else {}, sketch.finish())
        described.ratio, described.residual = match or (None, None)
        described.compares_samples = sketch.compares_samples
        self._is_averaged = False
        if not self._defers:
            self._average()

    def before_clip(self, parameters: list[Tensor]) -> None:
        self._average()

    def before_engine_step(self, model: nn.Module) -> None:
        utils, held = sys.modules["deepspeed.utils"], dict(model.named_parameters())
        gradients = {name: utils.safe_get_full_grad(p) for name, p in held.items() if p.requires_grad}
        carriers = {name: _carrying(gradient) for name, gradient in gradients.items() if gradient is not None}
        try:
            self._copies.average(f"engine {self.observer.step.number}", carriers)
        except OutOfStep:
            self.observer.stop_run()
        for name, carrier in carriers.items():
            utils.safe_set_full_grad(held[name], carrier.grad)
        self._is_averaged = True

    def before_step(self, optimizer: Optimizer) -> None:
        self._average()
        super().before_step(optimizer)
        self._set_random(self.recorded.random.get("update"))

    def step_records(self) -> Iterator[Kind]:
        self.record.was_fed = bool(self._fetches)
        self.record.batch_ratio = self._fetch_ratio * (self._own_samples or 1) / (self._given_samples or 1)
        self._own_samples = self._given_samples = 0
        self._is_averaged = False
        if self.record.needs_repeats(len(self.recorded.passes)) and self.options.repeats == 1:
            self.observer.last_step = self.observer.step.number  # the judge starts it again, with the repeats
        return super().step_records()

    def _recorded_fetches(self, loader: str) -> Iterator[RecordedFetch | None]:
        """Where one process takes several times a rank's micro-batches in a step, it takes the rank's again."""
        fetches = recording.fetches_of(self.folder, self.source, loader, self.observer.program.steps)
        per_step = max(1, len(recording.read(self.folder, self.source, 1).passes))
        group: list[RecordedFetch] = []
        for fetch in fetches:
            group += [fetch] if fetch else []
            if fetch is None or len(group) == per_step:
                yield from group * self.options.repeats
                yield from [None] * (fetch is None)
                group = []
        yield from group

    def _weigh(self, terms: list[LossTerm], rank_terms: list[LossTerm], unsynced: bool) -> list[float]:
        own = [[term.model_dump() for term in side] for side in (terms, rank_terms)]
        try:
            everyones = self._copies.exchange(f"backward {self.observer.step.number}", [*own, self._samples, unsynced])
        except OutOfStep:
            self.observer.stop_run()
        copies, ranks = ([[LossTerm(**term) for term in one[side]] for one in everyones] for side in (0, 1))
        self._defers = all(one[3] for one in everyones)
        if self.options.weigh_as_ranks and len(terms) == len(rank_terms):
            return [
                theirs.weight / ours.weight if ours.weight else 1.0
                for ours, theirs in zip(terms, rank_terms, strict=True)
            ]
        return weighing.factors(copies, ranks, everyones[0][2], repeated=self.options.repeats > 1)[self.source]

    def _average(self) -> None:
        if self._is_averaged:
            return
        self._is_averaged = True
        found = {
            id(p): (f"{key} {path}", p)
            for model, key in self.places.models()
            for path, p in names.parameters_in(model).items()
        }
        for number, optimizer in enumerate(self.observer.optimizers()):
            for index, parameter in enumerate(parameters_of(optimizer)):
                found.setdefault(id(parameter), (f"optimizer {number} {index}", parameter))
        parameters = {key: p for key, p in found.values() if p.is_leaf and not nn.parameter.is_lazy(p)}
        try:
            self._copies.average(f"average {self.observer.step.number}", parameters)
        except OutOfStep:
            self.observer.stop_run()

    def _compare_targets(self, own: list[Tensor], given: list[Tensor]) -> None:
        """Taking the rank's labels would hide that it pairs them with the wrong inputs."""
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
                generators.load_state(generator, self.reader.load(states[name]))


def _carrying(gradient: Tensor) -> Tensor:
    """A stand-in for its parameter, which ZeRO 3 does not hold whole."""
    carrier = gradient.detach()
    carrier.grad = gradient.detach()
    return carrier


def _scaled(factor: float, gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return tuple(None if gradient is None else gradient * factor for gradient in gradients)
