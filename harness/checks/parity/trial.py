"""The two runs of a comparison: ranks that record, and one process that replays them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from statistics import median
from typing import Any

from harness import torch_messages
from harness.checks.parity.records import RecordClipping, ReplayJoined, ReplayOnCopies
from harness.errors import Unverified
from harness.evidence.instruments import Intervention
from harness.evidence.run import Run
from harness.instruments.generators import Draws, RecordGenerators
from harness.instruments.layout import Layout
from harness.instruments.precision import Precision, RecordPrecision
from harness.instruments.replay import Recorded, Replay, Replayed
from harness.instruments.samples import RecordSamples
from harness.instruments.switches import (
    BatchNormSynchronized,
    DisableDropout,
    DropoutDisabled,
    FixCudnnAlgorithms,
    ReduceExactly,
    ShareTargets,
    SynchronizeBatchNorm,
    UseFullPrecision,
)
from harness.judging import replay
from harness.judging.base import Runs
from harness.judging.blame import blame
from harness.judging.ranks import data_ranks, stages_of
from harness.judging.split import Split
from harness.judging.training import ONE_PROCESS_HINT
from harness.scenario.job import Job

# On both sides of a comparison.
RECORDERS = (
    RecordClipping(),
    RecordGenerators(),
    RecordPrecision(),
    RecordSamples(),
)


class NeedsAllTensors(Exception):
    """The recording's checksums do not settle the comparison, so it must begin again with one that has the tensors."""


class Recording(replay.Recording):
    """A recording of the ranks, with what `parity` needs to know of their precision and layout."""

    @property
    def has_stages(self) -> bool:
        return any(map(stages_of, self.run.ranks))

    @property
    def autocast(self) -> str | None:
        """The dtype of autocast, or None if it was off."""
        used = next(filter(None, (rank[Precision].autocast for rank in self.run.ranks)), None)
        return None if self.is_full_precision else used

    @property
    def is_full_precision(self) -> bool:
        return any(isinstance(one, UseFullPrecision) and not one.keep_autocast for one in self.switches)

    @property
    def synchronized_batch_norm(self) -> bool:
        return any(rank.has(BatchNormSynchronized) and rank[BatchNormSynchronized].was_used for rank in self.run.ranks)

    @property
    def bytes(self) -> int:
        return max(rank[Recorded].bytes for rank in self.run.ranks)

    def failure(self) -> Unverified | None:
        if self.run.complete:
            return None
        changes = " and ".join(self.changes()) or "their steps were being recorded"
        message = f"an extra run failed while {changes}: {blame(self.run)[0].message}"
        return Unverified("anchored_run_failed", message, "Fix that failure, or leave out `parity` with --checks.")

    def changes(self) -> list[str]:
        """What was done to make the runs comparable."""
        ranks = self.run.ranks
        done = {
            "dropout was off": any(rank.has(DropoutDisabled) and rank[DropoutDisabled].was_used for rank in ranks),
            "mixed precision was off": self.is_full_precision,
            "BatchNorm was synchronized": self.synchronized_batch_norm,
            f"an exact average replaced {_approximation(self.runs.get(self.runs.main))}": self.run.spec.has(
                ReduceExactly
            ),
        }
        return [change for change, was_done in done.items() if was_done]


@dataclass(frozen=True)
class Trial:
    """One comparison: the ranks' recording, how it was replayed, and the reference run that replayed it."""

    recording: Recording
    replay: Replay
    reference: Run

    @property
    def job(self) -> Job:
        return self.recording.job

    @property
    def ranks(self) -> Run:
        return self.recording.run

    @property
    def is_joined(self) -> bool:
        return isinstance(self.replay, ReplayJoined)

    @cached_property
    def shares(self) -> int:
        """The number of parts that the global batch is split into, which is the data-parallel size."""
        return len(data_ranks(self.ranks))

    @cached_property
    def repeats(self) -> float:
        """The number of backward passes that one process makes in a step, for each one that a rank makes."""
        pairs = zip(self.reference.ranks[0].steps, self.ranks.ranks[0].steps, strict=False)
        return median([one.backward_passes / own.backward_passes for one, own in pairs if own.backward_passes] or [1])

    @cached_property
    def batch_ratio(self) -> float:
        """The batch size that the script chooses as one process, divided by a rank's."""
        return median([step[Replayed].batch_ratio for copy in self.reference.ranks for step in copy.steps] or [1])

    @property
    def fixes_global_batch(self) -> bool:
        """Whether the script keeps its global batch fixed, and not its per-rank batch, when the world size changes.

        It does if one process takes about as many samples in a step as all the ranks together, through a larger batch
        or more accumulation. `batch_size=64 // world_size` fixes the global batch, and `batch_size=16` does not.
        """
        was_fed = any(step[Replayed].was_fed for step in self.reference.ranks[0].steps)
        return (self.is_joined and not was_fed) or self.batch_ratio * self.repeats >= 0.75 * self.shares

    def again(self, name: str, steps: int, **changes: Any) -> "Trial":
        return _replay(self.recording, self.replay.model_copy(update=changes), name, steps)

    def unfinished(self) -> Unverified | None:
        """Returns a reason if either run ended early, so that some steps could not be compared."""
        if replay.lacks_tensors(self.reference):
            raise NeedsAllTensors
        if failure := self.recording.failure():
            return failure
        taken = min(len(copy.steps) for copy in self.reference.ranks)
        ended_itself = self.reference.complete and all(
            copy.ended and copy.ended.how == "finished" for copy in self.reference.ranks
        )
        if taken == self.recording.steps or (taken and ended_itself):
            return None
        if not self.reference.complete:
            cause = blame(self.reference)[0].message
        else:
            cause = (
                "the replays of the ranks took different paths through the script"
                if taken or not ended_itself
                else "it took no optimizer step"
            )
        if any(
            copy.ended and torch_messages.OUT_OF_MEMORY.occur_in(copy.ended.message) for copy in self.reference.ranks
        ):
            hint = "One process must hold the whole model, and sometimes all ranks' batches. Check a smaller model."
            return Unverified("reference_too_large", f"one process does not fit on its device: {cause}", hint)
        hint = ONE_PROCESS_HINT
        retry = ("--set", f"workload.steps={taken}") if taken else ()
        return Unverified("no_reference", f"the script does not train as one process: {cause}", hint, retry)


def record(
    job: Job,
    runs: Runs,
    max_bytes: int | None,
    *switches: Intervention,
    split: Split | None = None,
    with_draws: bool = False,
) -> Recording:
    if _approximation(runs.get(runs.main)):
        switches += (ReduceExactly(),)
    if runs.job_env.device == "cuda" and job.is_script:
        switches += (FixCudnnAlgorithms(),)
    has_shards = bool(split) or replay.holds_shards(runs.get(runs.main))
    recorders = (*RECORDERS, RecordClipping(is_for_shards=True)) if has_shards else RECORDERS
    return Recording.of(
        job, runs, *switches, recorders=recorders, max_bytes=max_bytes, split=split, with_draws=with_draws
    )


def _approximation(run: Run) -> str:
    return next((rank[Layout].approximation for rank in run.ranks if rank.steps), "")


def on_copies(recording: Recording) -> ReplayOnCopies:
    return ReplayOnCopies(folder=recording.folder, ranks=recording.job.world_size)


def replay_on_copies(recording: Recording) -> Trial:
    """Replays each rank on a copy. If one process accumulates more batches in a step, they are given repeatedly."""
    trial = _replay(recording, on_copies(recording), "copies")
    for one, own in zip(trial.reference.ranks[0].steps, trial.ranks.ranks[0].steps, strict=False):
        if one[Replayed].needs_repeats(own.backward_passes):
            return trial.again("copies", recording.steps, repeats=one.backward_passes // own.backward_passes)
    # A copy that accumulates on may crash before its step can show that, if the rank's batches differ in shape.
    copy, first = trial.reference.ranks[0], trial.ranks.ranks[0].steps[0]
    if not copy.steps and copy.overview.passes_since_step >= first.backward_passes > 0:
        return trial.again("copies", recording.steps, repeats=trial.shares)
    return trial


def replay_joined(
    as_written: Recording, max_bytes: int | None, feed: bool, fused: Mapping[str, int] | None = None
) -> Trial:
    """Replays the ranks in one process. With `feed`, it is given their batches, joined; otherwise it loads its own.

    Dropout masks, 16-bit rounding and BatchNorm's statistics all depend on how the batch is split. So where those
    occur, the ranks are first recorded again without dropout, in full precision and with BatchNorm synchronized. Other
    noise is recorded and joined like the batches. `fused` names the parts that hold several matrices.
    """
    job, ranks = as_written.job, as_written.run.ranks
    switches: list[Intervention] = []
    if any({"torch", "cuda"} & set(step[Draws].in_step) for rank in ranks for step in rank.steps):
        switches.append(DisableDropout())
    if job.is_script and any(rank[Layout].batch_norm for rank in ranks):
        switches.append(SynchronizeBatchNorm())
    draws = feed and any(step[Draws].in_step for rank in ranks for step in rank.steps)
    recording = in_full_precision(as_written, max_bytes, *switches, with_draws=draws)
    parts = {
        rank: {name: part.model_copy(update={"fused": (fused or {}).get(part.name, 1)}) for name, part in own.items()}
        for rank, own in recording.split.parts.items()
    }
    leaders = [rank.rank for rank in data_ranks(recording.run)] if feed else []
    joined = ReplayJoined(
        folder=recording.folder,
        ranks=job.world_size,
        data_ranks=leaders,
        has_stages=recording.has_stages,
        parts=parts,
        with_draws=draws,
    )
    return _replay(recording, joined, "reference")


def in_full_precision(
    as_written: Recording, max_bytes: int | None, *switches: Intervention, with_draws: bool = False
) -> Recording:
    """Returns a recording of the ranks with autocast off, where that is possible.

    Autocast stays on for a script that fails without it, as one that casts by hand may. It also stays on for a built-in
    workload, whose precision is what the job is there to test.
    """
    job, runs = as_written.job, as_written.runs
    switches += tuple(one for one in as_written.switches if isinstance(one, ShareTargets))
    again = partial(record, job, runs, max_bytes, split=as_written.split, with_draws=with_draws)
    if as_written.autocast and job.is_script:
        recording = again(*switches, UseFullPrecision())
        if recording.run.complete:
            return recording
    if runs.job_env.device == "cuda":
        switches += (UseFullPrecision(keep_autocast=True),)
    return again(*switches)


def _replay(recording: Recording, how: Replay, name: str, steps: int | None = None) -> Trial:
    if not recording.steps:
        raise recording.failure() or Unverified("no_steps", "a rank took no optimizer step in the recorded run")
    reference = recording.replay(name, how=how, steps=steps)
    # The copies' first steps may already show a fault, so `unfinished` decides for them.
    if replay.lacks_tensors(reference) and not (name == "copies" and all(copy.steps for copy in reference.ranks)):
        raise NeedsAllTensors
    return Trial(recording, how, reference)
