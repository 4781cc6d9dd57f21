"""Repeated augmentation: a sampler that hands each index out several times, to different ranks."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby

from harness.checks.base import Runs
from harness.checks.training import training
from harness.errors import Unverified
from harness.evidence.instruments import RecordSamples
from harness.evidence.run import RankEvidence
from harness.evidence.spec import RunSpec
from harness.evidence.training import Batch, Samples
from harness.scenario.job import Job


def repeats_on_purpose(job: Job, runs: Runs, ranks: Sequence[RankEvidence]) -> bool:
    """Whether the ranks together read each index no more often than one process's sampler gives it out."""
    epochs = [_first_epoch(rank) for rank in ranks]
    if not all(batches and batches[0].custom_sampler for batches in epochs):
        return False
    shares = [_indices(batches) for batches in epochs]
    together = _usual_count([index for share in shares for index in share])
    if alone := _in_one_process(job, runs):
        return 1 < together <= _usual_count(alone)
    # Without one process to ask, the sampler's own pattern tells: it deals copies that lie side by side.
    dealt = [index for indices in zip(*shares, strict=False) for index in indices]
    side_by_side = Counter(len(list(copies)) for _, copies in groupby(dealt)).most_common(1)
    return bool(side_by_side) and side_by_side[0][0] == together > 1 and len(set(map(tuple, shares))) > 1


def _in_one_process(job: Job, runs: Runs) -> list[int]:
    """Its indices, if it keeps its sampler. Many scripts use such a sampler only with several ranks."""
    program = training(job, runs.setting, world_size=1).with_instruments(RecordSamples())
    with suppress(Unverified):
        run = runs.get(RunSpec(name="one process", world_size=1, program=program, counts_for_liveness=False))
        if (batches := _first_epoch(run.ranks[0])) and batches[0].custom_sampler:
            return _indices(batches)
    return []


def _first_epoch(rank: RankEvidence) -> list[Batch]:
    return [batch for step in rank.steps for batch in step[Samples].batches if not (batch.dataset or batch.epoch)]


def _indices(batches: Sequence[Batch]) -> list[int]:
    return [index for batch in batches for index in batch.indices or ()]


def _usual_count(indices: Sequence[int]) -> int:
    """How often most indices come up. Those at the end were cut short."""
    counts = Counter(Counter(indices).values()).most_common(1)
    return counts[0][0] if counts else 0
