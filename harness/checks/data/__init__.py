"""`data`: ranks train on different samples, and a shuffled order changes between epochs."""

import math
from collections import defaultdict

from harness import wording
from harness.checks import short_run
from harness.checks.base import Definition, Judgement, Runs, failed, passed, records, skipped, unverified
from harness.checks.data.coverage import samples_left_out
from harness.checks.data.model_groups import other_samples_in_group
from harness.checks.data.shares import repeating_workers, share_sketch
from harness.checks.data.sharing import Sharing, examine_sharing
from harness.checks.training import data_ranks, observe, require_training, undeclared_model_parallelism
from harness.evidence.instruments import RecordEpochShare, RecordPhases, RecordReplicatedInputs, RecordSamples
from harness.evidence.run import RankEvidence
from harness.evidence.training import Samples
from harness.results.verdict import Finding
from harness.scenario.job import Job
from harness.scenario.options import Options

_BEYOND_CHANCE = 1e6


class DataOptions(Options):
    pass


def judge(job: Job, options: DataOptions, runs: Runs) -> Judgement:
    run = observe(runs, runs.main)
    ranks = data_ranks(run)
    epochs_compared, same_order = _epoch_order(ranks)
    sharing = examine_sharing(job, runs, ranks, run.ranks) if len(ranks) > 1 else Sharing()
    if sharing.findings and (doubt := undeclared_model_parallelism(job, run)):
        sharing = Sharing(doubt=doubt)
    if findings := sorted(
        [*other_samples_in_group(run), *sharing.findings, *repeating_workers(ranks), *same_order],
        key=lambda finding: finding.step or 0,
    ):
        return failed(findings)
    require_training(run)
    if sharing.doubt:
        raise sharing.doubt
    if not sharing.on_purpose and (findings := samples_left_out(job, runs, ranks)):
        return failed(findings)
    if not epochs_compared and (short := short_run.short_run(job, runs)) and all(rank.steps for rank in short.ranks):
        epochs_compared, same_order = _epoch_order(data_ranks(short))
        for finding in same_order:
            finding.message = short_run.prefix(short) + finding.message
            return failed([finding])
    steps = [step for rank in ranks for step in rank.steps]
    samples = sum(
        len(step[Samples].rows) or sum(len(batch.indices or batch.rows) for batch in step[Samples].batches)
        for step in steps
    )
    if not samples:
        message = "no samples were seen, in a DataLoader or in the arguments of a model"
        return unverified("no_samples", message, "Call the model, not its forward method, with the batch as tensors.")
    if len(ranks) == 1 and not epochs_compared:
        return skipped("one_share", "the data is not split among ranks, and no second shuffled epoch began")
    count = max(len(rank.steps) for rank in ranks)
    shares = f"{len(ranks)} ranks trained on different samples ({samples:,} in {wording.count(count, 'step')})"
    if sharing.on_purpose:
        shares = f"{len(ranks)} ranks share samples no more often than their sampler repeats them in one process"
    parts = [shares if len(ranks) > 1 else "", _order_seen(ranks, epochs_compared)]
    batches = [batch for step in ranks[0].steps for batch in step[Samples].batches]
    if len(ranks) > 1 and batches and not (share_sketch(ranks[0]) or any(b.last or b.epoch for b in batches)):
        parts.append("the rest of the epoch could not be compared")
    return passed("; ".join(filter(None, parts)), metrics={"steps": count, "samples": samples})


def _order_seen(ranks: list[RankEvidence], epochs_compared: bool) -> str:
    batches = [batch for step in ranks[0].steps for batch in step[Samples].batches]
    if epochs_compared:
        return "the order changed between epochs"
    if not batches:
        return "epochs went unseen, as no DataLoader fed the model"
    if any(batch.shuffled for batch in batches):
        return "too little of a second epoch ran to compare its order"
    return "the sampler does not say that it shuffles, so the epochs' order was not judged"


def _epoch_order(ranks: list[RankEvidence]) -> tuple[bool, list[Finding]]:
    """Whether two shuffled epochs could be compared, and the first that repeats the one before it."""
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
            continue  # it keeps an epoch, but does not shuffle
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


CHECK = Definition(
    "data", DataOptions, judge, records(RecordPhases(), RecordSamples(), RecordEpochShare(), RecordReplicatedInputs())
)
