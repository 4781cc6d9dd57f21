"""Decides whether ranks train on the same samples, from the steps that ran and from their shares of an epoch."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, groupby

from harness import wording
from harness.checks.data.overlap import Overlap, by_contents, by_indices, by_labels, by_nearness, uses_indices
from harness.checks.data.records import EpochShare, ProbeDataset, ProbedDataset, ProbedSample
from harness.errors import Unverified
from harness.evidence.run import RankEvidence
from harness.evidence.spec import RunSpec
from harness.instruments.samples import Batch, RecordSamples, Samples
from harness.judging.base import Runs
from harness.judging.extra_runs import explain
from harness.judging.training import training_program
from harness.results.verdict import Finding
from harness.scenario.job import Job

_WHEN_A_FAULT = "That is a fault if the ranks only augment the same samples, but fine if the dataset shards itself."
_FEWEST_REPEATS = 10  # besides a sampler's padding
_SMALLEST_SHARE = 0.1  # of repeats; shuffling by rank gives a quarter or more
_PROBED = 8


@dataclass
class Sharing:
    findings: list[Finding] = field(default_factory=list)
    unverified: Unverified | None = None
    on_purpose: bool = False
    warnings: list[Finding] = field(default_factory=list)


def examine_sharing(job: Job, runs: Runs, ranks: list[RankEvidence], everyone: list[RankEvidence]) -> Sharing:
    """Returns whether the ranks share samples. `ranks` has one rank for each share of the data.

    Equal indices that gave equal samples prove it, and so do equal contents. Equal indices with different contents
    prove nothing, since the dataset may shard itself or may augment its samples. An extra run then loads a few indices
    with the same random state on each rank. Without indices, equal labels leave the check unverified, and nearly equal
    batches give a warning.
    """
    has_indices = uses_indices(ranks)
    overlap = by_indices(ranks) if has_indices else None
    if overlap and _repeats_on_purpose(job, runs, ranks):
        return Sharing(on_purpose=True)
    if not (overlap and overlap.certain):
        overlap = by_contents(ranks) or overlap
    if overlap and overlap.certain:
        return Sharing([_shared(overlap, everyone)])
    if not has_indices:
        if (overlap := by_labels(ranks)) is None:
            return Sharing(warnings=[_shared_under_noise(near)] if (near := by_nearness(ranks)) else [])
        message = f"{wording.ranks(overlap.ranks)} get different inputs, but the same labels in the same order"
        return Sharing(unverified=Unverified("same_labels", message, f"{_WHEN_A_FAULT}\nSplit the stream by rank."))
    of_shares = _overlapping_shares(ranks)
    if of_shares and not _sketches_indices(ranks[0]):
        return Sharing([_shared(overlap, everyone)] if overlap else of_shares)
    if not (suspected := [_shared(overlap, everyone)] if overlap else of_shares):
        return Sharing()
    involved = suspected[0].ranks or []
    if (same := _hold_same_data(job, runs, [everyone[rank] for rank in involved[:2]])) is None:
        message = (
            f"{wording.ranks(involved)} read the same indices, and the harness cannot tell if the samples are the same"
        )
        return Sharing(
            unverified=Unverified("same_indices", message, f"{_WHEN_A_FAULT}\nUse a DistributedSampler to be sure.")
        )
    return Sharing(suspected if same else [])


def _shared(overlap: Overlap, everyone: list[RankEvidence]) -> Finding:
    """Returns the finding for a certain overlap, with a hint that fits its pattern.

    Identical batches point to a missing DistributedSampler, and a partial overlap to a shuffle that is seeded by rank.
    If ranks 0 and 8 of two nodes have identical batches and the same LOCAL_RANK, the data is sharded by that.
    """
    first, second = (everyone[rank] for rank in overlap.ranks[:2])
    has_loader = any(step[Samples].batches for step in first.steps)
    local_ranks = {rank.environment.get("variables", {}).get("LOCAL_RANK") for rank in (first, second)}
    across_nodes = overlap.identical and first.node != second.node
    follows_local_rank = across_nodes and len(local_ranks) == 1 and len(everyone) > len(overlap.ranks)
    if follows_local_rank:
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
    if across_nodes and not follows_local_rank:
        hint += "\nThey are on different nodes: is the data sharded by LOCAL_RANK?"
    return Finding(
        code="shared_samples",
        message=f"{wording.ranks(overlap.ranks)} train on the same samples from step {overlap.step}: "
        f"{overlap.repeats:,} of {overlap.seen:,} samples were repeats",
        ranks=overlap.ranks,
        step=overlap.step,
        hint=hint,
    )


def _shared_under_noise(overlap: Overlap) -> Finding:
    return Finding(
        code="nearly_same_samples",
        severity="warning",
        message=f"{wording.ranks(overlap.ranks)} train on nearly the same batches: {overlap.repeats:,} of the "
        f"{overlap.seen:,} samples that were compared differ only slightly",
        ranks=overlap.ranks,
        step=overlap.step,
        hint="If they pick the same samples and only add their own noise, offset the seed that picks them by the rank.",
    )


def share_sketch(rank: RankEvidence) -> list[int]:
    """Returns the smallest digests of the rank's share of its first dataset, or nothing if that share is unknown."""
    first = next((batch for step in rank.steps for batch in step[Samples].batches), None)
    return rank[EpochShare].sketches.get(EpochShare.key(first.fingerprint, first.size), []) if first else []


def _sketches_indices(rank: RankEvidence) -> bool:
    sketches = rank[EpochShare]
    return any(sketches.sketches[key] is share_sketch(rank) for key in sketches.of_indices)


def _overlapping_shares(ranks: Sequence[RankEvidence]) -> list[Finding]:
    """Returns a finding if the ranks' shares of a whole epoch overlap, as estimated from their sketches.

    At least a tenth of the sketched samples must be repeats, and more than a sampler's padding explains. For example,
    two ranks that each shuffle with their own seed and take half the data have a quarter of repeats.
    """
    sketches = {rank.rank: sketch for rank in ranks if (sketch := share_sketch(rank))}
    ceiling = min((sketch[-1] for sketch in sketches.values()), default=0)  # below it, each sketch is complete
    holders: dict[int, list[int]] = defaultdict(list)
    for rank, sketch in sketches.items():
        for digest in sketch:
            if digest <= ceiling:
                holders[digest].append(rank)
    total = sum(map(len, holders.values()))
    repeats = total - len(holders)
    if repeats < max(_FEWEST_REPEATS + len(ranks), _SMALLEST_SHARE * total):
        return []
    involved = sorted({rank for group in holders.values() if len(group) > 1 for rank in group})
    hint = (
        "Each rank goes through the whole dataset. Give the DataLoader a DistributedSampler."
        if len({tuple(sketches[rank]) for rank in involved}) == 1
        else "Every rank must list, split and shuffle the samples alike, and then take its own part.\n"
        "Does the sampler's seed, a random split or the order of a file list differ by rank?"
    )
    message = (
        f"the shares of {wording.ranks(involved)} overlap: about {repeats / total:.0%} of an epoch's samples "
        "are repeats"
    )
    return [Finding(code="shared_samples", message=message, ranks=involved, hint=hint)]


def repeating_workers(ranks: Sequence[RankEvidence]) -> list[Finding]:
    """Returns a finding if all loader workers of a rank give the same batches.

    Workers take turns, so two that both read a whole IterableDataset give the batches A, A, B, B.
    """
    found: dict[int, tuple[int, int]] = {}
    for rank in ranks:
        batches = [(step.number, batch) for step in rank.steps for batch in step[Samples].batches if not batch.dataset]
        workers = batches[0][1].workers if batches else 0
        rows = [tuple(batch.rows) for _, batch in batches[: 2 * workers] if batch.rows and not batch.epoch]
        if workers > 1 and len(rows) == 2 * workers:
            first, second = set(rows[:workers]), set(rows[workers:])
            if len(first) == len(second) == 1 and len({*rows[0], *rows[-1]}) > len(rows[0]) and first != second:
                found[rank.rank] = batches[1][0], workers
    if not found:
        return []
    step, workers = min(found.values())
    finding = Finding(
        code="workers_repeat",
        message=f"from step {step}, the {workers} loader workers of {wording.ranks(found)} each give the same batches",
        ranks=list(found),
        step=step,
        hint="Every worker iterates over the whole IterableDataset. Split it with torch.utils.data.get_worker_info().",
    )
    return [finding]


def _repeats_on_purpose(job: Job, runs: Runs, ranks: Sequence[RankEvidence]) -> bool:
    """Whether a custom sampler repeats indices by design, as one for repeated augmentation does.

    It does if the ranks together read an index no more often than one process does. For example, a sampler that gives
    one process each index 3 times may also give it to 3 different ranks. It also does if they read just what
    one process reads, repeats included, as with a sampler that shuffles within a moving window.
    """
    epochs = [_first_epoch(rank) for rank in ranks]
    if not all(batches and batches[0].custom_sampler for batches in epochs):
        return False
    shares = [_indices(batches) for batches in epochs]
    together = _usual_count([index for share in shares for index in share])
    if alone := _indices_of_one_process(job, runs):
        return 1 < together <= _usual_count(alone) or _read_as_one_process(job, runs, epochs, alone)
    # One process does not use this sampler, so the pattern must tell. Such a sampler deals a list like
    # [5, 5, 5, 2, 2, 2] out to the ranks in turn, and interleaving their shares restores those runs.
    dealt = [index for indices in zip(*shares, strict=False) for index in indices]
    side_by_side = Counter(len(list(copies)) for _, copies in groupby(dealt)).most_common(1)
    return bool(side_by_side) and side_by_side[0][0] == together > 1 and len(set(map(tuple, shares))) > 1


def _read_as_one_process(job: Job, runs: Runs, epochs: Sequence[Sequence[Batch]], alone: list[int]) -> bool:
    """Whether the ranks' batches, taken side by side, hold the indices of one process in its order."""
    turns = [sorted(_indices(batches)) for batches in zip(*epochs, strict=False)]
    ends = list(accumulate(map(len, turns)))

    def agrees(indices: list[int]) -> bool:
        reached = (pair for pair in zip(turns, ends, strict=True) if pair[1] <= len(indices))
        return all(turn == sorted(indices[end - len(turn) : end]) for turn, end in reached)

    if len(alone) < ends[-1] and agrees(alone):  # one process has a rank's batch size, and so needs more steps
        longer = replace(job, workload=replace(job.workload, steps=job.workload.steps * len(epochs)))
        alone = _indices_of_one_process(longer, runs)
    # A stream that the harness ends early may give one process only a rank's share.
    return len(alone) >= ends[-1] // len(epochs) and agrees(alone)


def one_process(job: Job, runs: Runs) -> RunSpec:
    program = training_program(job, runs.job_env, world_size=1).with_instruments(RecordSamples())
    return RunSpec(name="one process", world_size=1, program=program, counts_for_liveness=False)


def _indices_of_one_process(job: Job, runs: Runs) -> list[int]:
    """Returns the indices that one process reads, or nothing if it does not use a custom sampler too."""
    run = explain(runs, one_process(job, runs))
    batches = _first_epoch(run.ranks[0]) if run and run.complete else []
    return _indices(batches) if batches and batches[0].custom_sampler else []


def _first_epoch(rank: RankEvidence) -> list[Batch]:
    return [batch for step in rank.steps for batch in step[Samples].batches if not (batch.dataset or batch.epoch)]


def _indices(batches: Sequence[Batch]) -> list[int]:
    return [index for batch in batches for index in batch.indices or ()]


def _usual_count(indices: Sequence[int]) -> int:
    """Returns how often a typical index occurs. The mode is used, since the run may end amid an index's repeats."""
    counts = Counter(Counter(indices).values()).most_common(1)
    return counts[0][0] if counts else 0


def _hold_same_data(job: Job, runs: Runs, pair: Sequence[RankEvidence]) -> bool | None:
    """Whether an index means the same sample on both ranks, or None if that cannot be told.

    An extra run has both load a few indices with the same random state, which makes most augmentation equal. They hold
    the same data if the samples are then equal, or if one part, such as the label, is equal and the datasets'
    fingerprints are too. They do not if the datasets differ in size or contents, or if the samples load repeatably and
    are neither equal nor close.
    """
    firsts = [next(batch for step in rank.steps for batch in step[Samples].batches) for rank in pair]
    if (size := firsts[0].size) != firsts[1].size:
        return False
    spread = (number * 7919 * (size // _PROBED + 1) % size for number in range(_PROBED)) if size else ()
    probe = ProbeDataset(size=size, indices=sorted({*spread}) or list(firsts[0].indices or ())[:_PROBED])
    program = training_program(job, runs.job_env, steps=1).with_instruments(probe)
    run = runs.get(RunSpec(name="dataset", world_size=job.world_size, program=program, counts_for_liveness=False))
    probed = [run.ranks[rank.rank] for rank in pair]
    if not all(rank.has(ProbedDataset) and rank[ProbedDataset].samples for rank in probed):
        return None
    one, other = (rank[ProbedDataset] for rank in probed)
    # For each part of a sample, such as its label: whether it follows the index alike on both.
    ours, theirs = (list(zip(*(sample.digests for sample in side.samples), strict=False)) for side in (one, other))
    alike = [part == other_part and len(set(part)) > 1 for part, other_part in zip(ours, theirs, strict=False)]
    if ours == theirs and any(alike):
        return True
    if None not in (one.contents, other.contents) and one.contents != other.contents:
        return False
    if any(alike) and firsts[0].fingerprint is not None and firsts[0].fingerprint == firsts[1].fingerprint:
        return True
    is_repeatable = all(sample.repeats for sample in (*one.samples, *other.samples))
    return False if ours and is_repeatable and not any(alike) and not _are_near(one.samples, other.samples) else None


def _are_near(ours: Sequence[ProbedSample], theirs: Sequence[ProbedSample]) -> bool:
    """Whether each sample lies nearest to the other rank's of the same index, as under noise of a rank's own."""

    def distance(one: ProbedSample, other: ProbedSample) -> float:
        return math.dist(one.values, other.values) if len(one.values) == len(other.values) else math.inf

    nearest = [min(theirs, key=lambda other: distance(own, other)) for own in ours]
    return sum(found is same_index for found, same_index in zip(nearest, theirs, strict=True)) > max(
        2, 0.75 * len(ours)
    )
