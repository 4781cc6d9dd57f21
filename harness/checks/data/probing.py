"""Whether ranks that read the same indices get the same samples, where augmentation hides it."""

import math
from collections.abc import Sequence

from harness.checks.base import Runs
from harness.checks.training import training
from harness.evidence.instruments import ProbeDataset
from harness.evidence.run import RankEvidence
from harness.evidence.spec import RunSpec
from harness.evidence.training import ProbedDataset, ProbedSample, Samples
from harness.scenario.job import Job

_PROBED = 8


def hold_same_data(job: Job, runs: Runs, pair: Sequence[RankEvidence]) -> bool | None:
    """Both load a few indices with the same random state. None if even that does not tell."""
    firsts = [next(batch for step in rank.steps for batch in step[Samples].batches) for rank in pair]
    if (size := firsts[0].size) != firsts[1].size:
        return False
    spread = (number * 7919 * (size // _PROBED + 1) % size for number in range(_PROBED)) if size else ()
    probe = ProbeDataset(size=size, indices=sorted({*spread}) or list(firsts[0].indices or ())[:_PROBED])
    program = training(job, runs.setting, steps=1).with_instruments(probe)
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
