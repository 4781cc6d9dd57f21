"""Records the base, replays the workload on that, and measures how far rounding alone moves the base."""

import statistics
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from harness import wording
from harness.checks.compare.first_operator import Culprit, Traces
from harness.checks.compare.measure import (
    OF_FORWARD,
    Error,
    add_noise,
    allow_for_switches,
    errors_of,
    is_persistent,
    steps_of,
)
from harness.checks.compare.paired_runs import PairedRuns
from harness.checks.compare.records import AlignRandomness, Pairs, RecordBase, ReplayBase, Trace, TraceValues
from harness.errors import HarnessError, Unverified
from harness.evidence.instruments import Instrument
from harness.evidence.run import Run
from harness.instruments.replay import Recorded
from harness.instruments.samples import RecordSamples, Samples
from harness.instruments.switches import FixCudnnAlgorithms, UseFullPrecision
from harness.judging.extra_runs import confirm, unanswered

_FOLDER = "base"
# (rounding units, pattern). Most are tried with both signs, so a ReLU that sits on its edge switches in one of them.
_PERTURBATIONS = ((1, 0), (8, 0), (-8, 0), (32, 1), (-32, 1), (32, 2), (-32, 2))
_MOST_UNITS = 32


@dataclass(frozen=True)
class Replayed:
    run: Run
    errors: list[Error]
    feeds_inputs: bool
    steps_with_other_data: frozenset[int] = frozenset()  # where the workload chose its own

    @property
    def pairs(self) -> Pairs:
        return self.run.ranks[0][Pairs]


class Replays:
    def __init__(self, trial: PairedRuns) -> None:
        """Records the base. Mixed precision is off, since its rounding is as large as a real change."""
        self._trial, self._runs = trial, trial.runs
        self.steps = min(steps_of(trial.own[0]), steps_of(trial.other[0]))
        for self.keeps_autocast in (False, True):  # some kernels take only 16 bits
            switch = UseFullPrecision(keep_autocast=self.keeps_autocast)
            self._switches: tuple[Instrument, ...] = (switch, AlignRandomness(), FixCudnnAlgorithms(), RecordSamples())
            self.recorded = self._run("recording the base", True, self.steps, RecordBase(folder=_FOLDER))
            if self.recorded.complete:
                break
        self.cut_short = self._cut_short()
        self.steps = min(self.steps, *(rank[Recorded].steps for rank in self.recorded.ranks))
        if not self.steps:
            raise self.cut_short or unanswered(self.recorded, "what the base computes")
        self._runs.share(_FOLDER, with_all=True)
        self._noise: dict[tuple[int, int], tuple[int, list[Error]]] = {}

    def replay(self, feeds_inputs: bool = False) -> Replayed:
        """The run may have failed, and its finished steps still count."""
        name = "replay with the base's inputs" if feeds_inputs else "replay"
        run = self._run(name, False, self.steps, ReplayBase(folder=_FOLDER, feeds_inputs=feeds_inputs))
        return Replayed(run, errors_of(run, self.recorded), feeds_inputs)

    def require_whole(self, replayed: Replayed) -> None:
        if not replayed.run.complete or steps_of(replayed.run) < self.steps:
            raise unanswered(replayed.run, "whether it computes what the base does")
        if self.cut_short:
            raise self.cut_short

    def set_limits(self, errors: Sequence[Error]) -> None:
        """Raises each limit to four times what the base itself is moved by a change of a few rounding units.

        Larger changes are tried only while they could matter. They cannot if most steps are so far above their limits
        that noise which grows with the perturbation would not reach them. They are then still tried for an output or a
        loss of the first such step that is near its limit, since that decides which pass the change is said to be in.
        """
        for units, pattern in _PERTURBATIONS:
            if not (suspects := [error for error in errors if error.is_over]):
                return
            noisy = self._measure_noise((units, pattern), max(error.step for error in suspects))
            add_noise(errors, noisy, is_least=units == 1)
            allow_for_switches(errors, self.steps)
            suspects = [error for error in suspects if error.is_over]
            far = [error for error in suspects if error.size > _MOST_UNITS / abs(units) * error.limit]
            first = min((error.step for error in suspects), default=0)
            if far and is_persistent({error.step for error in far}, first, self.steps):
                errors = [
                    one for one in suspects if one.step == first and one.quantity in OF_FORWARD and one not in far
                ]

    def has_other_samples(self, replayed: Replayed, step: int) -> bool:
        """Whether the step trained on other data, however that was split among ranks and micro-batches."""
        own, base = (_samples(run, step) for run in (replayed.run, self.recorded))
        if not (own and base):
            return False
        errors = {error.quantity: error for error in replayed.errors if error.step == step}
        if "input" in errors and not errors["input"].is_over and own.total() == base.total():
            return "target" in errors and errors["target"].is_over
        return own != base

    def has_other_split(self, replayed: Replayed, step: int) -> bool:
        """Whether the step had another number of micro-batches than the base's."""
        return len({run.ranks[0].steps[step - 1].backward_passes for run in (replayed.run, self.recorded)}) > 1

    def culprit(self, replayed: Replayed, error: Error) -> Culprit | None:
        """It only explains a difference. Both sides are replayed up to its step, with their values traced."""
        how = ReplayBase(folder=_FOLDER, feeds_inputs=replayed.feeds_inputs), TraceValues(step=error.step)
        limits = [one for one in replayed.errors if one.step == error.step and one.quantity in ("output", "gradient")]
        of_gradients = statistics.median([one.least_limit for one in limits] or [error.least_limit])
        of_values = next((one.least_limit for one in limits if one.quantity == "output"), of_gradients)
        # Where the difference is large, wider tolerances still find it, and keep a kernel's rounding from being named.
        of_values, of_gradients = (
            min(max(one, error.size / 100), _MOST_UNITS * one) for one in (of_values, of_gradients)
        )
        with suppress(HarnessError):
            if not self.has_other_split(replayed, error.step):  # or no two values have the same shape
                own = self._run("values", False, error.step, *how)
                base = self._run("values of the base", True, error.step, *how)
                traces = [
                    Traces(
                        own.ranks[rank][Trace], base.ranks[rank][Trace], replayed.pairs.renamed, of_values, of_gradients
                    )
                    for rank in error.ranks
                ]
                searches = (search(one) for search in (Traces.in_forward, Traces.in_backward) for one in traces)
                return next(filter(None, searches), None)
        return None

    def _run(self, name: str, is_base: bool, steps: int, *instruments: Instrument) -> Run:
        return self._runs.get(self._trial.spec(name, is_base, *self._switches, *instruments, steps=steps))

    def _measure_noise(self, perturbation: tuple[int, int], steps: int) -> list[Error]:
        if self._noise.get(perturbation, (0, []))[0] < steps:
            how = ReplayBase(folder=_FOLDER, perturbation=perturbation[0], perturbation_seed=perturbation[1])
            spec = self._trial.spec("rounding noise", True, *self._switches, how, steps=steps)
            run = confirm(self._runs, spec, "what rounding can do", lambda run: run.complete and steps_of(run) >= steps)
            errors = errors_of(run, self.recorded)
            # Where the base did not repeat its own inputs, what moved it was no rounding.
            replayed = Replayed(run, errors, feeds_inputs=False)
            unlike = {step for step in range(1, steps + 1) if self.has_other_samples(replayed, step)}
            self._noise[perturbation] = steps, [error for error in errors if error.step not in unlike]
        return self._noise[perturbation][1]

    def _cut_short(self) -> Unverified | None:
        if why := next(filter(None, (rank[Recorded].stopped for rank in self.recorded.ranks)), None):
            steps = min(rank[Recorded].steps for rank in self.recorded.ranks)
            message = f"only {wording.count(steps, 'step')} could be compared, because {why}"
            retry = ("--set", f"workload.steps={steps}") if steps else ()
            hint = "Point TMPDIR at a folder with more room, or ask for fewer steps."
            return Unverified("no_scratch_space", message, hint, retry)
        is_whole = self.recorded.complete and steps_of(self.recorded) >= self.steps
        return None if is_whole else unanswered(self.recorded, "what the base computes")


def _samples(run: Run, step: int) -> Counter[int]:
    return Counter(row for rank in run.ranks for row in rank.steps[step - 1][Samples].rows)
