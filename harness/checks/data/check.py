"""`data`: ranks train on different samples, and a shuffled order changes between epochs."""

import math
from collections import defaultdict
from collections.abc import Sequence

from harness import wording
from harness.checks.data.labels import other_labels
from harness.checks.data.overlap import uses_indices
from harness.checks.data.records import RecordEpochShare, RecordReplicatedInputs, ReplicatedInputs
from harness.checks.data.sharing import Sharing, examine_sharing, repeating_workers, share_sketch
from harness.evidence.run import RankEvidence, Run
from harness.evidence.spec import RunSpec
from harness.instruments.phases import Phases, RecordPhases
from harness.instruments.samples import RecordSamples, Samples
from harness.instruments.short_datasets import ShortenDatasets
from harness.judging.base import Definition, Judging, Runs, failed, passed, records, skipped, unverified
from harness.judging.extra_runs import confirm
from harness.judging.ranks import data_ranks, undeclared_model_parallelism
from harness.judging.split import find_split
from harness.judging.training import get_training_run, require_training, training_program
from harness.results.verdict import Finding
from harness.scenario.job import Job
from harness.scenario.options import Options

_BEYOND_CHANCE = 1e6


class DataOptions(Options):
    pass


def judge(job: Job, options: DataOptions, runs: Runs) -> Judging:
    run = get_training_run(runs, runs.main)
    split = find_split(job, runs, run)
    run = split.applied_to(run)
    ranks = data_ranks(run)
    epochs_compared, same_order = _epoch_order(ranks)
    sharing = examine_sharing(job, runs, ranks, run.ranks) if len(ranks) > 1 else Sharing()
    if sharing.findings and not split and (model_parallel := undeclared_model_parallelism(job, run)):
        sharing = Sharing(unverified=model_parallel)
    if findings := sorted(
        [*_other_samples_in_group(run), *sharing.findings, *repeating_workers(ranks), *same_order],
        key=lambda finding: finding.step or 0,
    ):
        yield failed(findings)
    require_training(run)
    if sharing.unverified:
        raise sharing.unverified
    if not run.spec.has(ShortenDatasets):  # shortening leaves samples out on purpose
        if not sharing.on_purpose and (findings := _samples_left_out(job, runs, ranks)):
            yield failed(findings)
        if findings := other_labels(job, runs, ranks):
            yield failed(findings)
    steps = [step for rank in ranks for step in rank.steps]
    samples = sum(
        len(step[Samples].rows) or sum(len(batch.indices or batch.rows) for batch in step[Samples].batches)
        for step in steps
    )
    if not samples:
        message = "the harness found no samples, either in a DataLoader or in a model's arguments"
        return unverified("no_samples", message, "Call model(batch), not model.forward(batch), and pass tensors.")
    if len(ranks) == 1 and not (epochs_compared or split):
        return skipped("one_share", "the data is not split, and no second shuffled epoch began")
    count = max(len(rank.steps) for rank in ranks)
    headline = f"{len(ranks)} ranks trained on different samples for {wording.count(count, 'step')}"
    if len(ranks) > 1 and not uses_indices(ranks):  # augmentation could then hide that the samples are the same
        headline = f"{len(ranks)} ranks gave the model different inputs for {wording.count(count, 'step')}"
    elif sharing.on_purpose:
        headline = "the ranks repeat samples no more than one process does"
    elif len(ranks) == 1 and split:
        headline = f"{job.world_size} ranks load each batch together, and split its work"
    elif len(ranks) == 1:
        headline = "the order of the samples changed between epochs"
    more = [
        f"The check saw {wording.count(samples, 'sample')}.",
        _order_seen(ranks, epochs_compared) if len(ranks) > 1 else "",
    ]
    batches = [batch for step in ranks[0].steps for batch in step[Samples].batches]
    if len(ranks) > 1 and batches and not (share_sketch(ranks[0]) or any(b.last or b.epoch for b in batches)):
        more.append("The samples in the rest of the epoch could not be compared.")
    return passed(headline, *more, findings=sharing.warnings, metrics={"steps": count, "samples": samples})


def _order_seen(ranks: list[RankEvidence], epochs_compared: bool) -> str:
    batches = [batch for step in ranks[0].steps for batch in step[Samples].batches]
    if epochs_compared:
        return "Their order changed between epochs."
    if not batches:
        return "No DataLoader fed the model, so the order of the epochs was not checked."
    if any(batch.shuffled for batch in batches):
        return "Too little of a second epoch ran to check that its order changes."
    return "The sampler is not known to shuffle, so the order of the epochs was not checked."


def _epoch_order(ranks: list[RankEvidence]) -> tuple[bool, list[Finding]]:
    """Returns whether two shuffled epochs could be compared, and a finding if one repeats the order of the last.

    That is what a DistributedSampler does without set_epoch. A repeat counts only if the odds against it are over a
    million to one: 4 equal indices out of 100 samples are enough, and 3 are not.
    """
    orders: dict[tuple[int, int], dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    starts: dict[tuple[int, int], int] = {}
    sizes: dict[int, int] = {}
    for rank in ranks:
        for step in rank.steps:
            for batch in step[Samples].batches:
                if batch.shuffled and batch.indices:
                    orders[batch.dataset, batch.epoch][rank.rank] += batch.indices
                    starts.setdefault((batch.dataset, batch.epoch), step.number)
                    sizes[batch.dataset] = batch.size or max(batch.indices) + 1
    compared = False
    for (dataset, epoch), order in sorted(orders.items()):
        before = orders.get((dataset, epoch - 1), {})
        pairs = [pair for rank, own in order.items() for pair in zip(own, before.get(rank, ()), strict=False)]
        if any(now != then for now, then in pairs):
            compared = True
        elif all(own == sorted(own) for own in order.values()):
            continue  # the sampler has an epoch like one that shuffles, but gives the indices in order
        elif math.perm(sizes[dataset], min(len(pairs), sizes[dataset], 20)) > _BEYOND_CHANCE:
            step_number = starts[dataset, epoch]
            finding = Finding(
                code="same_order",
                message=f"the epoch that starts at step {step_number} repeats the order of the one before, "
                "although the sampler shuffles",
                ranks=sorted(order),
                step=step_number,
                hint="Call sampler.set_epoch(epoch) before each epoch, and do not reseed its generator.",
            )
            return True, [finding]
    return compared, []


def _samples_left_out(job: Job, runs: Runs, ranks: Sequence[RankEvidence]) -> list[Finding]:
    """Returns a finding if the ranks together get fewer samples in an epoch than one process does.

    `ranks` has one rank for each share of the data. For example, data that is sharded twice over 4 ranks gives them 250
    of 1,000 samples. A shortfall that drop_last explains does not count. The measure is normally one process and not
    the dataset's size, because a script may train on a subset on purpose.
    """
    loaders = [rank[Phases].training for rank in ranks]
    counts = [_samples_in_epoch(rank) for rank in ranks]
    loader = loaders[0]
    if len(ranks) < 2 or not (loader and all(loaders) and all(counts)) or loader.replacement:
        return []
    total = sum(counts)
    # With drop_last, a rank's sampler may drop one sample, and its loader a batch (for a stream, one in each worker).
    last_batches = max(1, loader.workers) if loader.is_stream else 1
    explained = len(ranks) * ((loader.batch_size or 1) * last_batches + 1)
    is_split = len({one.fingerprint for one in loaders if one}) > 1
    if loader.size and not loader.is_stream and total + explained > loader.size * (len(ranks) if is_split else 1):
        return []
    if loader.size and loader.replicas and loader.replicas > len(ranks):
        whole = loader.size
        hint = f"Its DistributedSampler splits the dataset among {loader.replicas} ranks. Leave num_replicas out."
    else:
        whole = _samples_of_one_process(job, runs, job.workload.steps * job.world_size if loader.length is None else 1)
        hint = (
            "Is the data sharded twice, as by a DistributedSampler and then by a framework, or by a split of the "
            "dataset and then by a sampler?"
        )
    if total + explained > whole:
        return []
    message = f"the ranks together get {total:,} of the {whole:,} samples in an epoch, and no rank gets the rest"
    return [Finding(code="samples_left_out", message=message, ranks=[rank.rank for rank in ranks], hint=hint)]


def _samples_in_epoch(rank: RankEvidence) -> int:
    """Returns the number of samples in the rank's epoch, or 0 if unknown. Uneven batches need a finished epoch."""
    phases = rank[Phases]
    if phases.epoch_samples or not (phases.training and phases.has_even_batches):
        return phases.epoch_samples or 0
    return (phases.training.length or 0) * (phases.training.batch_size or 0)


def _samples_of_one_process(job: Job, runs: Runs, steps: int) -> int:
    program = training_program(job, runs.job_env, world_size=1, steps=steps).with_instruments(RecordPhases())
    spec = RunSpec(name="an epoch of one process", world_size=1, program=program, counts_for_liveness=False)
    alone = confirm(runs, spec, "how many samples one process gets in an epoch", _counts_an_epoch).ranks[0]
    loader, count = alone[Phases].training, _samples_in_epoch(alone)
    if loader and loader.size and not loader.is_stream:
        return min(count, loader.size)
    return count or _samples_trained_on(alone)


def _counts_an_epoch(run: Run) -> bool:
    return run.complete and bool(run.ranks[0].steps and run.ranks[0][Phases].training)


def _samples_trained_on(rank: RankEvidence) -> int:
    """Returns the number of samples loaded so far, which is a lower bound for an epoch that has not ended."""
    phases = rank[Phases]
    return phases.batches * (phases.training.batch_size or 0) if phases.training and phases.has_even_batches else 0


def _other_samples_in_group(run: Run) -> list[Finding]:
    """Returns a finding if the ranks of one tensor-parallel group get different samples.

    Both must differ: the model's inputs, and a tensor that the ranks declare to be replicated. Different inputs alone
    are no fault, since sequence parallelism gives each rank a slice, and declares it as a shard.
    """
    for steps in zip(*(rank.steps for rank in run.ranks), strict=False):
        for group in sorted({group for step in steps for group in step[ReplicatedInputs].digests}):
            ranks = list(map(int, group.split(",")))
            declared = {steps[rank][ReplicatedInputs].digests.get(group) for rank in ranks}
            if len(declared - {None}) > 1 and len({tuple(steps[rank][Samples].rows) for rank in ranks}) > 1:
                finding = Finding(
                    code="other_samples_in_group",
                    message=f"{wording.ranks(ranks)} hold parts of the same layers, but get different samples "
                    f"from step {steps[0].number}",
                    ranks=ranks,
                    step=steps[0].number,
                    hint="Tensor parallelism adds up their outputs as if they came from one batch.\n"
                    "Shard the data by the rank in the mesh's data-parallel dimension, not by the global rank.",
                )
                return [finding]
    return []


CHECK = Definition(
    "data",
    DataOptions,
    judge,
    records(RecordPhases(), RecordSamples(), RecordEpochShare(), RecordReplicatedInputs()),
    claim="ranks train on different samples",
    position=90,
    default_for=("script",),
    also_judges=("short epochs", "whole run"),
)
