"""`data`: ranks train on different samples, and a shuffled order changes between epochs."""

import math
from collections import defaultdict

from harness import wording
from harness.checks.base import Definition, Judgement, Runs, failed, passed, records, skipped, unverified
from harness.checks.data.overlap import Overlap, by_contents, by_indices, uses_indices
from harness.checks.data.repeated import repeats_on_purpose
from harness.checks.data.shares import overlapping_shares, repeating_workers, share_sketch
from harness.checks.training import data_ranks, observe, require_training
from harness.evidence.instruments import RecordEpochShare, RecordSamples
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
    overlap = None
    if len(ranks) > 1:
        overlap = (by_indices(ranks) if uses_indices(ranks) else None) or by_contents(ranks)
    on_purpose = overlap is not None and repeats_on_purpose(job, runs, ranks)
    overlap = None if on_purpose else overlap
    epochs_compared, same_order = _epoch_order(ranks)
    findings = [_shared(overlap, run.ranks)] if overlap and overlap.certain else []
    if not overlap and uses_indices(ranks):
        findings = overlapping_shares(ranks)
    findings += [*repeating_workers(ranks), *same_order]
    if findings := sorted(findings, key=lambda finding: finding.step or 0):
        return failed(findings)
    require_training(run)
    if overlap:
        message = f"{wording.ranks(overlap.ranks)} read the same indices of equal datasets, but got other contents"
        hint = "That is a fault if the dataset augments its samples, and none if it picks each rank's share itself."
        return unverified("same_indices", message, f"{hint}\nA DistributedSampler settles it.")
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
    if on_purpose:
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


def _shared(overlap: Overlap, everyone: list[RankEvidence]) -> Finding:
    first, second = (everyone[rank] for rank in overlap.ranks[:2])
    has_loader = any(step[Samples].batches for step in first.steps)
    local_ranks = {rank.environment.get("variables", {}).get("LOCAL_RANK") for rank in (first, second)}
    if overlap.identical and first.node != second.node and len(local_ranks) == 1 and len(everyone) > len(overlap.ranks):
        hint = "They have the same LOCAL_RANK on different nodes. Shard the data by RANK."
    elif overlap.identical and has_loader:
        hint = "Their batches are identical. Does the DataLoader have a DistributedSampler, with the global rank?"
    elif overlap.identical:
        hint = "Their batches are identical. Give each rank its own share, or offset the data's seed by the rank."
    elif not has_loader:
        seeds = {rank.ended.settings.get("torch_seed") if rank.ended else None for rank in (first, second)}
        hint = "They draw from one random stream, at different points of it. Offset the data's seed by the rank."
        hint = hint if len(seeds) == 1 else "Their parts of the data overlap. Give each rank a part of its own."
    else:
        hint = "Their shares overlap. Every rank must shuffle with the same seed, and then take its own part."
    if overlap.identical and first.node != second.node and "LOCAL_RANK" not in hint:
        hint += "\nThey are on different nodes: is the data sharded by LOCAL_RANK?"
    return Finding(
        code="shared_samples",
        message=f"{wording.ranks(overlap.ranks)} train on the same samples from step {overlap.step}: "
        f"{overlap.repeats:,} of {overlap.seen:,} were repeats",
        ranks=overlap.ranks,
        step=overlap.step,
        hint=hint,
    )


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


CHECK = Definition("data", DataOptions, judge, records(RecordSamples(), RecordEpochShare()))
