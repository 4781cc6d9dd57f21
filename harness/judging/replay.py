"""Record and replay, for any check that holds one run to another: record the ranks, and replay them under one change.

    recording = Recording.of(job, runs)
    if difference := recording.first_difference(recording.replay("no dropout", DisableDropout()), limit=1e-5):
        ...  # its step, rank and tensor

At each step the replay is given the recorded weights, batches and random states. Its gradients are compared with the
recorded ones and then replaced by them, so rounding never builds up, and a difference belongs to its own step.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, TypeVar

import xxhash

from harness import wording
from harness.errors import HarnessError, Unverified
from harness.evidence.instruments import Instrument, Intervention, Recorder
from harness.evidence.run import Run
from harness.evidence.spec import RunSpec
from harness.instruments.faults import InjectFaults
from harness.instruments.layout import Joins, Layout
from harness.instruments.operators import TraceOperators
from harness.instruments.replay import (
    Comparison,
    LacksTensors,
    Recorded,
    RecordForReplay,
    Replay,
    Replayed,
    ReplayRanks,
)
from harness.judging import operators
from harness.judging.base import Runs
from harness.judging.extra_runs import unanswered
from harness.judging.ranks import tensors_of
from harness.judging.split import Split
from harness.judging.training import training_program
from harness.scenario.job import Job, Workload

SHARED_FOLDER = "recording"  # a check that gives the main run a RecordForReplay with this folder saves a run
_MORE_ROOM = "Point TMPDIR at a folder with more room, or raise the check's max_scratch."

RecordingT = TypeVar("RecordingT", bound="Recording")


@dataclass(frozen=True)
class ReplayDifference:
    step: int
    rank: int
    what: Literal["gradient", "update"]
    tensor: str
    error: float  # relative to the recorded tensor; infinite if only one of the runs has it


@dataclass(frozen=True)
class Recording:
    """A run of the ranks that stored what each step was given and what it computed."""

    job: Job
    runs: Runs
    run: Run
    folder: str
    switches: tuple[Intervention, ...]  # these and the recorders are in each replay too
    recorders: tuple[Recorder, ...]
    max_bytes: int | None
    split: Split = field(default_factory=Split)  # `run` already has it applied

    @classmethod
    def of(
        cls: type[RecordingT],
        job: Job,
        runs: Runs,
        *switches: Intervention,
        recorders: Sequence[Recorder] = (),
        max_bytes: int | None = None,
        split: Split | None = None,
        with_draws: bool = False,
    ) -> RecordingT:
        spec = recording_spec(job, runs, *switches, recorders=recorders, max_bytes=max_bytes, with_draws=with_draws)
        split = split or Split()
        folder = next(one.folder for one in spec.recorders if isinstance(one, RecordForReplay))
        recording = cls(
            job, runs, split.applied_to(runs.get(spec)), folder, switches, tuple(recorders), max_bytes, split
        )
        if not recording.steps and recording.shortage:
            message = f"there is no room to record even one step: {recording.shortage}"
            raise Unverified("no_scratch_space", message, _MORE_ROOM)
        return recording

    @cached_property
    def steps(self) -> int:
        """The number of steps that every rank recorded. Under DDP's join(), they end when one runs out of data."""
        recorded = min(min(rank[Recorded].steps, len(rank.steps)) for rank in self.run.ranks)
        uneven = (n for n in range(recorded) if len({rank.steps[n][Joins].ended for rank in self.run.ranks}) > 1)
        return next(uneven, recorded)

    @property
    def shortage(self) -> str | None:
        return next(filter(None, (rank[Recorded].stopped for rank in self.run.ranks)), None)

    @property
    def is_sharded(self) -> bool:
        return holds_shards(self.run)

    def cut_short(self) -> Unverified | None:
        """Returns a reason not to pass if the disk filled up, since a fault may begin in an unrecorded step."""
        if not self.shortage:
            return None
        message = f"only {wording.count(self.steps, 'step')} could be compared, because {self.shortage}"
        retry = ("--set", f"workload.steps={self.steps}")
        return Unverified("no_scratch_space", message, f"{_MORE_ROOM} Or ask for fewer steps.", retry)

    def replay(
        self,
        name: str,
        *changes: Instrument,
        how: Replay | None = None,
        workload: Workload | None = None,
        steps: int | None = None,
    ) -> Run:
        """Returns a replay with one change: more instruments, another `workload`, or other processes (`how`)."""
        how = how or ReplayRanks(folder=self.folder, ranks=self.job.world_size)
        if not self.steps:
            raise unanswered(self.run, "what each step computes")
        if how.runs_on == "ranks" and self.is_sharded:
            message = "ranks that hold shards can only be replayed by processes that hold the whole model"
            raise Unverified("unknown_sharding", message, "Check the script without sharding.")
        may_reduce_in_step = not self.run.ranks[0][Layout].ddp
        if how.runs_on == "one process" or self.is_sharded or may_reduce_in_step:
            self.runs.share(self.folder, with_all=how.runs_on != "one process")
        return self.runs.get(self.replay_spec(name, *changes, how=how, workload=workload, steps=steps))

    def replay_spec(
        self, name: str, *changes: Instrument, how: Replay, workload: Workload | None = None, steps: int | None = None
    ) -> RunSpec:
        world_size = self.job.world_size
        told = world_size if how.runs_on == "ranks" else 1
        program = training_program(self.job, self.runs.job_env, workload, told, steps=steps or self.steps)
        return RunSpec(
            name=name,
            world_size=1 if how.runs_on == "one process" else world_size,
            program=program.with_instruments(*self.recorders, *self.switches, *changes, how),
            counts_for_liveness=False,
            copies=how.runs_on == "copies",
        )

    def first_difference(self, replayed: Run, limit: float) -> ReplayDifference | None:
        """Returns the worst difference above the limit in the first step that has one, preferring a gradient's.

        None means that all steps were compared and match. If some could not be compared, it raises Unverified.
        """
        for number, steps in enumerate(zip(*(rank.steps for rank in replayed.ranks), strict=False), start=1):
            found = [
                ReplayDifference(number, rank, what, tensor, error)
                for step in steps
                for rank, comparison in step[Replayed].ranks.items()
                for what, tensor, error in _errors(comparison, step[Replayed].unmatched)
                if not error <= limit
            ]
            if found:
                return min(found, key=lambda one: (one.what != "gradient", -one.error))
        if not self.run.complete:
            raise unanswered(self.run, "what each step computes")
        compared = [step[Replayed].ranks for rank in replayed.ranks for step in rank.steps]
        has_gradients = any(one.gradients for of_step in compared for one in of_step.values())
        if not has_gradients or min(len(rank.steps) for rank in replayed.ranks) < self.steps:
            raise unanswered(replayed, "whether it computes the same")
        if cut_short := self.cut_short():
            raise cut_short
        return None

    def differing_operator(
        self: RecordingT, step: int, replay: Callable[[RecordingT], Run]
    ) -> tuple[int, operators.DifferingCall] | None:
        """The rank, and the first operator of this step's forward pass that differs. It only explains a difference.

        The ranks are recorded again up to that step with their operators traced, and `replay` is called with that.
        """
        job = replace(self.job, workload=replace(self.job.workload, steps=step))
        switches = (*self.switches, TraceOperators(step=step))
        try:
            traced = self.of(job, self.runs, *switches, recorders=self.recorders, max_bytes=self.max_bytes)
            replayed = replay(traced)
        except HarnessError:
            return None
        for pair in zip(traced.run.ranks, replayed.ranks, strict=False):
            calls, others = (
                [call for call in operators.traced(one, step).calls if not (call.in_backward or call.in_loader)]
                for one in pair
            )
            # The replay replaces what a loader does, and so it does with whatever else precedes the model.
            start = next((index for index, call in enumerate(calls) if call.module), 0)
            loading = {call.location for call in calls[:start]} - {call.location for call in calls[start : start + 1]}
            kept = [call for call in calls if call.module or call.location not in loading]
            if difference := operators.first_difference(kept, others):
                return pair[0].rank, difference
        return None


def recording_spec(
    job: Job,
    runs: Runs,
    *switches: Intervention,
    recorders: Sequence[Recorder] = (),
    max_bytes: int | None = None,
    with_draws: bool = False,
) -> RunSpec:
    """Returns the spec of a run that records.

    That is the main run's, if it records already, nothing is switched, and no replay has lacked tensors in it.
    """
    may_be_main = not (switches or with_draws or any(map(lacks_tensors, runs.so_far)))
    if may_be_main and all(runs.main.has(kind) for kind in (RecordForReplay, *map(type, recorders))):
        return runs.main
    # Each recording has a folder of its own, since another check may still need an earlier one.
    described = repr(
        [job.workload.steps, with_draws, *(one.filed_as() + one.model_dump_json() for one in (*switches, *recorders))]
    )
    folder = f"{SHARED_FOLDER}-{xxhash.xxh3_64_hexdigest(described.encode())}"
    faults = InjectFaults(faults=[fault for fault in job.faults if fault.kind in ("nan", "bitflip")])
    recorder = RecordForReplay(folder=folder, max_bytes=max_bytes, with_draws=with_draws)
    program = training_program(job, runs.job_env).with_instruments(*recorders, recorder, faults, *switches)
    return RunSpec(name="recording", world_size=job.world_size, program=program, counts_for_liveness=False)


def holds_shards(run: Run) -> bool:
    return any(info.sharded for info in tensors_of(run.ranks[0]).values())


def lacks_tensors(replayed: Run) -> bool:
    return any(rank.all(LacksTensors) for rank in replayed.ranks)


def _errors(comparison: Comparison, unmatched: list[str]) -> Iterator[tuple[Literal["gradient", "update"], str, float]]:
    for name in (*comparison.missing, *comparison.extra, *comparison.uncompared, *unmatched):
        yield "gradient", name, math.inf
    for name, difference in comparison.gradients.items():
        yield "gradient", name, difference.relative
    for name, difference in (comparison.between_steps | comparison.weights).items():
        yield "update", name, difference.relative
    for name in comparison.settings:
        yield "update", name, math.inf
