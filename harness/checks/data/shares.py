"""Repeats that the steps did not show: between the shares of a whole epoch, and between a rank's loader workers."""

from collections import defaultdict
from collections.abc import Sequence

from harness import wording
from harness.evidence.run import RankEvidence
from harness.evidence.training import EpochShare, Samples
from harness.results.verdict import Finding

_FEWEST_REPEATS = 10  # besides a sampler's padding
_SMALLEST_SHARE = 0.1  # of repeats; shuffling by rank gives a quarter or more


def share_sketch(rank: RankEvidence) -> list[int]:
    """Of the first dataset that it trained on. Empty if its share could not be told."""
    first = next((batch for step in rank.steps for batch in step[Samples].batches), None)
    return rank[EpochShare].sketches.get(EpochShare.key(first.fingerprint, first.size), []) if first else []


def sketches_indices(rank: RankEvidence) -> bool:
    sketches = rank[EpochShare]
    return any(sketches.sketches[key] is share_sketch(rank) for key in sketches.of_indices)


def overlapping_shares(ranks: Sequence[RankEvidence]) -> list[Finding]:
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
        "Each goes through the whole dataset. Give the DataLoader a DistributedSampler."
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
    """Workers take turns, so those that all read the whole stream give each batch several times in a row."""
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
        hint="An IterableDataset runs whole in every worker. Split it by torch.utils.data.get_worker_info().",
    )
    return [finding]
