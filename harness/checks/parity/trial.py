"""Runs the reference and the anchored ranks, helping the script to be comparable."""

from dataclasses import dataclass
from typing import Any

from harness.checks.base import Runs
from harness.checks.liveness.blame import explain
from harness.checks.training import data_ranks, tensors_of, training
from harness.errors import Unverified
from harness.evidence.run import Run
from harness.evidence.spec import Anchoring, RunSpec
from harness.evidence.training import Step
from harness.scenario.job import Job


@dataclass
class Trial:
    job: Job
    runs: Runs
    anchoring: Anchoring
    reference: Run
    anchored: Run
    main_steps: int

    @property
    def scaled(self) -> bool:
        """The script fixes its per-rank batch, and the reference loaded all the ranks' batches at once."""
        return self.anchoring.batch_factor > 1

    def alone(self, name: str, steps: int, **changes: Any) -> Run:
        """One more run in one process."""
        return _run(self.job, self.runs, name, 1, self.anchoring.model_copy(update=changes), steps=steps)

    def changes(self) -> list[str]:
        """What was done to make the runs comparable."""
        done = {
            "dropout was off": any(rank.traits.dropout for rank in self.anchored.ranks),
            "autocast was off": not self.anchoring.autocast,
            f"the reference's batch was multiplied by {self.anchoring.batch_factor}": self.scaled,
        }
        return [change for change, was_done in done.items() if was_done]

    def unfinished(self) -> Unverified | None:
        if self.anchored.complete and all(rank.steps for rank in self.anchored.ranks):
            return None
        cause = explain(self.anchored)[0].message if not self.anchored.complete else "a rank took no step"
        return Unverified(
            "anchored_run_failed", f"the ranks did not get through with the reference's gradients: {cause}"
        )


def prepare(job: Job, runs: Runs, main: Run) -> Trial:
    infos = tensors_of(main.ranks[0]).values()
    if any(info.opaque for info in infos):
        message = "the parameters are sharded in a way that does not say which part a rank holds"
        raise Unverified("unknown_sharding", message, "FSDP2 and tensor parallelism each work alone. Check them so.")
    anchoring = Anchoring(
        role="store",
        store_weights=any(info.sharded for info in infos),
        # In 16 bits, rounding is as large as a real fault.
        autocast=not (job.is_script and any(rank.traits.autocast for rank in main.ranks)),
    )
    steps = max(len(rank.steps) for rank in main.ranks)
    reference = _store(job, runs, main, anchoring, steps)
    if not reference.complete and not anchoring.autocast:  # the script casts by hand, and needs its autocast
        anchoring = anchoring.model_copy(update={"autocast": True})
        reference = _store(job, runs, main, anchoring, steps)
    if any(_fixes_its_batch(main, step) for step in reference.ranks[0].steps[:2]):  # a GAN's round has two
        anchoring = anchoring.model_copy(update={"batch_factor": len(data_ranks(main)), "store_weights": True})
        reference = _store(job, runs, main, anchoring, steps)
    if not reference.complete or not reference.ranks[0].steps:
        cause = explain(reference)[0].message if not reference.complete else "it took no optimizer step"
        hint = "It must also run with WORLD_SIZE=1, and take its batch as {per_rank_batch} or divide it by that."
        raise Unverified("no_reference", f"the script does not train as one process: {cause}", hint)

    following = anchoring.model_copy(update={"role": "follow", "batch_factor": 1})
    faults = [fault for fault in job.faults if fault.kind in ("nan", "bitflip")]
    stored = len(reference.ranks[0].steps)
    anchored = _run(job, runs, "anchored", job.world_size, following, steps=stored, faults=faults)
    return Trial(job, runs, anchoring, reference, anchored, steps)


def _store(job: Job, runs: Runs, main: Run, anchoring: Anchoring, steps: int) -> Run:
    sizes = {name: info.bytes for rank in main.ranks for name, info in tensors_of(rank).items()}
    gradients = sum(sizes[name] for step in main.ranks[0].steps for name in step.gradient_norms)
    runs.reserve(2 * gradients + sum(sizes.values()) if anchoring.store_weights else gradients)
    return _run(job, runs, "reference", 1, anchoring, steps=steps)


def _run(job: Job, runs: Runs, name: str, world_size: int, anchoring: Anchoring, **changes: Any) -> Run:
    program = training(job, runs.setting, world_size=world_size, anchoring=anchoring, **changes)
    return runs.get(RunSpec(name=name, world_size=world_size, program=program, vital=False))


def _fixes_its_batch(main: Run, alone: Step) -> bool:
    shares = [rank.steps[alone.number - 1] for rank in data_ranks(main) if len(rank.steps) >= alone.number]
    takes_slices = alone.samples == sum(step.samples for step in shares)
    return len(shares) > 1 and 0 < _loaded(alone) == _loaded(shares[0]) and not takes_slices


def _loaded(step: Step) -> int:
    return sum(len(batch.indices or batch.rows) for batch in step.batches)
