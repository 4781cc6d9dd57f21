"""The variants of the main run that only `thorough` adds: a rare batch, and three ranks."""

from collections.abc import Iterator
from contextlib import suppress

from harness.errors import Unverified, UsageError
from harness.evidence.run import Run
from harness.instruments.phases import Phases
from harness.instruments.read_ahead import BatchStructures, ReadAhead, SkipBatches
from harness.judging import short_run
from harness.judging.base import Runs
from harness.judging.variants import Variant
from harness.scenario.job import Job

_STEPS_AFTER_SKIPPING = 4


def variants(job: Job, runs: Runs) -> Iterator[Variant]:
    return (trial for trial in trials(job, runs) if isinstance(trial, Variant))


def trials(job: Job, runs: Runs) -> Iterator[Variant | str]:
    """Yields each variant, or a sentence that says why there is none."""
    if job.thorough and job.is_script and not job.faults and (main := runs.get(runs.main)).complete:
        if job.world_size > 1 and main.ranks[0].has(Phases) and main.ranks[0][Phases].training:
            yield _rare_batch(job, runs, main)
        if job.world_size % 3:
            yield from _three_ranks(job, runs)


def _rare_batch(job: Job, runs: Runs, main: Run) -> Variant | str:
    """Returns a run that trains on the first batches whose structure differs between ranks, such as text and images."""
    optimizers = main.optimizers
    reading = Variant("reading ahead", "", 3 * optimizers, interventions=(ReadAhead(),), with_main_recorders=False)
    read = [record for rank in reading.get(job, runs).ranks for record in rank.all(BatchStructures)]
    if len(read) < 2:
        return "The harness could not read ahead in the ranks' loaders."
    rows = list(zip(*(one.structures for one in read), strict=False))
    if (odd := next((index for index, row in enumerate(rows) if len(set(row)) > 1), None)) is None:
        return f"The ranks' next {len(rows):,} batches have the same structure."
    number = read[0].first + odd
    prefix = f"skipping to batch {number:,} of the epoch, the first whose structure differs between the ranks, "
    return Variant("rare batch", prefix, _STEPS_AFTER_SKIPPING * optimizers, interventions=(SkipBatches(to=number),))


def _three_ranks(job: Job, runs: Runs) -> Iterator[Variant | str]:
    """A script that cannot start on three ranks is not at fault, since many need a power of two."""
    has_room = job.nodes == 1 and (runs.job_env.device == "cpu" or runs.job_env.shared_gpus or job.world_size > 3)
    if not has_room or job.model_parallel_size > 1 or job.asked_world_size:
        yield "This job cannot run on 3 ranks."
        return
    plain = Variant("3 ranks", "on 3 ranks, ", job.workload.steps, world_size=3)
    with suppress(UsageError, Unverified):
        run = plain.get(job, runs)
        if any(rank.steps for rank in run.ranks):
            yield plain
            if (short := short_run.choose(job, runs)) and short.run.complete and short.plan.shortening:
                stretch = short.plan.shortening.stretch
                if plan := short_run.plan(plain.runs(job, runs).job, run, stretch):
                    prefix = plain.prefix + plan.prefix
                    yield Variant(f"{plan.name} on 3 ranks", prefix, plan.steps, plan.shortening, world_size=3)
            return
    yield "The script does not start on 3 ranks."
