"""Whether ranks train on the same samples: by the steps' indices and contents, and else by their whole shares."""

from dataclasses import dataclass, field

from harness import wording
from harness.checks.base import Runs
from harness.checks.data.overlap import Overlap, by_contents, by_indices, by_labels, uses_indices
from harness.checks.data.probing import hold_same_data
from harness.checks.data.repeated import repeats_on_purpose
from harness.checks.data.shares import overlapping_shares, sketches_indices
from harness.errors import Unverified
from harness.evidence.run import RankEvidence
from harness.evidence.training import Samples
from harness.results.verdict import Finding
from harness.scenario.job import Job

_SETTLED_BY = "That is a fault if the dataset augments its samples, and none if it picks each rank's share itself."


@dataclass
class Sharing:
    findings: list[Finding] = field(default_factory=list)
    doubt: Unverified | None = None
    on_purpose: bool = False


def examine_sharing(job: Job, runs: Runs, ranks: list[RankEvidence], everyone: list[RankEvidence]) -> Sharing:
    """`ranks` has one rank for each share of the data."""
    has_indices = uses_indices(ranks)
    overlap = by_indices(ranks) if has_indices else None
    if overlap and repeats_on_purpose(job, runs, ranks):
        return Sharing(on_purpose=True)
    if not (overlap and overlap.certain):
        overlap = by_contents(ranks) or overlap
    if overlap and overlap.certain:
        return Sharing([_shared(overlap, everyone)])
    if not has_indices:
        if (overlap := by_labels(ranks)) is None:
            return Sharing()
        message = f"{wording.ranks(overlap.ranks)} get other inputs, but the same labels in the same order"
        return Sharing(doubt=Unverified("same_labels", message, f"{_SETTLED_BY}\nSplit the stream by rank."))
    of_shares = overlapping_shares(ranks)
    if of_shares and not sketches_indices(ranks[0]):
        return Sharing([_shared(overlap, everyone)] if overlap else of_shares)
    if not (suspected := [_shared(overlap, everyone)] if overlap else of_shares):
        return Sharing()
    involved = suspected[0].ranks or []
    if (same := hold_same_data(job, runs, [everyone[rank] for rank in involved[:2]])) is None:
        message = (
            f"{wording.ranks(involved)} read the same indices, and whether these are the same samples cannot be told"
        )
        return Sharing(doubt=Unverified("same_indices", message, f"{_SETTLED_BY}\nA DistributedSampler settles it."))
    return Sharing(suspected if same else [])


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
