"""Samples that no rank gets in an epoch."""

from collections.abc import Sequence

from harness.checks.base import Runs
from harness.checks.short_run import try_run
from harness.checks.training import training
from harness.evidence.instruments import RecordPhases
from harness.evidence.phases import Phases
from harness.evidence.run import RankEvidence
from harness.evidence.spec import RunSpec
from harness.results.verdict import Finding
from harness.scenario.job import Job


def samples_left_out(job: Job, runs: Runs, ranks: Sequence[RankEvidence]) -> list[Finding]:
    """`ranks` has one for each share. A script may train on a subset on purpose, so one process is the measure."""
    loaders = [rank[Phases].training for rank in ranks]
    counts = [_samples_in_epoch(rank) for rank in ranks]
    loader = loaders[0]
    if len(ranks) < 2 or not (loader and all(loaders) and all(counts)) or loader.replacement:
        return []
    total = sum(counts)
    # drop_last, in the sampler, the loader or each worker
    explained = len(ranks) * ((loader.batch_size or 1) * max(1, loader.workers * loader.is_stream) + 1)
    is_split = len({one.fingerprint for one in loaders if one}) > 1
    if loader.size and not loader.is_stream and total + explained > loader.size * (len(ranks) if is_split else 1):
        return []
    if loader.size and loader.replicas and loader.replicas > len(ranks):
        whole = loader.size
        hint = f"Its DistributedSampler splits the dataset among {loader.replicas} ranks. Leave num_replicas out."
    else:
        whole = _in_one_process(job, runs, job.workload.steps * job.world_size if loader.length is None else 1)
        hint = (
            "Is the data sharded twice, as by a DistributedSampler and then by a framework, or by a split of the "
            "dataset and then by a sampler?"
        )
    if total + explained > whole:
        return []
    message = f"the ranks together get {total:,} of the {whole:,} samples in an epoch, and no rank gets the rest"
    return [Finding(code="samples_left_out", message=message, ranks=[rank.rank for rank in ranks], hint=hint)]


def _samples_in_epoch(rank: RankEvidence) -> int:
    """0 if unknown. Batches of varying sizes are counted only once an epoch has ended."""
    phases = rank[Phases]
    if phases.epoch_samples or not (phases.training and phases.has_even_batches):
        return phases.epoch_samples or 0
    return (phases.training.length or 0) * (phases.training.batch_size or 0)


def _in_one_process(job: Job, runs: Runs, steps: int) -> int:
    program = training(job, runs.setting, world_size=1, steps=steps).with_instruments(RecordPhases())
    run = try_run(
        runs, RunSpec(name="an epoch of one process", world_size=1, program=program, counts_for_liveness=False)
    )
    if not (run and run.ranks[0].has(Phases) and (loader := run.ranks[0][Phases].training)):
        return 0
    count = _samples_in_epoch(run.ranks[0])
    return min(count, loader.size) if loader.size and not loader.is_stream else count
