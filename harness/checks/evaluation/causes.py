"""Why rank 0 reports another number than one process does."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from harness import wording
from harness.checks.evaluation.numbers import Mismatch, numbers_of, was_reduced
from harness.checks.evaluation.records import Evaluated
from harness.checks.evaluation.references import ReferenceRuns, batches_of, indices_of, rows_of

_ENOUGH = 0.75  # of the samples that one process evaluates
_REDUCE = "Sum the totals and the counts over all ranks with all_reduce, and divide once."


@dataclass(frozen=True)
class Cause:
    code: str
    severity: Literal["error", "warning"]
    hint: str


def is_right_for_ranks_stream(copies: ReferenceRuns, mismatch: Mismatch) -> bool:
    """Whether one process reports the number too, once it is given what the ranks took from their stream.

    The number may cover all the ranks' samples, or only rank 0's if those are about as many as one process takes.
    Given twice its own samples, a script that divides by a constant reports twice the mean. So the number may then be
    half of that one, and in either case must be of the size that one process reports for its own samples.
    """
    if not _read_other_parts(mismatch):
        return False
    as_ranks, as_first = copies.on_ranks_samples(mismatch)
    if _is_enough(mismatch.ranks[:1], mismatch) and mismatch.is_given_by(as_first):
        return True
    if (own_part := rows_of([mismatch.alone]).total() / rows_of(mismatch.ranks).total()) >= _ENOUGH:
        return mismatch.is_given_by(as_ranks)
    is_given = mismatch.is_given_by(as_ranks) or mismatch.is_given_by(as_ranks, own_part)
    return is_given and _nearest_factor(mismatch) == 1


def _read_other_parts(mismatch: Mismatch) -> bool:
    """Whether the ranks took samples from a stream that one process does not get to, and not too few in all."""
    has_others = bool(rows_of(mismatch.ranks).keys() - rows_of([mismatch.alone]).keys())
    return has_others and _is_enough(mismatch.ranks, mismatch) and not batches_of([mismatch.ranks])


def _is_enough(ranks: list[Evaluated], mismatch: Mismatch) -> bool:
    return rows_of(ranks).total() >= _ENOUGH * rows_of([mismatch.alone]).total()


def _nearest_factor(mismatch: Mismatch) -> float | None:
    """Returns 1, the world size or its inverse, whichever rank 0's number is about of that of one process.

    The two are of different samples. On 2 ranks, 4.1 against 4.3 gives 1, and 2.0 against 4.3 gives 0.5.
    """
    world_size, ratio = len(mismatch.ranks), _ratio(mismatch)
    return next((one for one in (1, world_size, 1 / world_size) if _ENOUGH < ratio / one < 1 / _ENOUGH), None)


def _ratio(mismatch: Mismatch) -> float:
    expected = numbers_of(mismatch.alone).get(mismatch.place)
    return mismatch.reported.value / expected.value if expected and expected.value else math.inf


def _cause_on_other_parts(copies: ReferenceRuns, mismatch: Mismatch) -> Cause | None:
    """Without a loader, one process may lack the ranks' labels, so its number then counts only if it fits exactly."""
    as_ranks, as_first = copies.on_ranks_samples(mismatch)
    is_reduced = was_reduced(mismatch.ranks[0], mismatch.reported)
    if not _is_enough(mismatch.ranks[:1], mismatch) and (not is_reduced or mismatch.is_given_by(as_first)):
        seen = f"The ranks split {wording.count(rows_of(mismatch.ranks).total(), 'sample')} among them"
        return _never_reduced(seen, is_reduced)
    if not (factor := _nearest_factor(mismatch)) or factor == 1:
        return None
    had_whole_batches = as_ranks is not None and all(one.loader for one in as_ranks.passes)
    if as_ranks and had_whole_batches and _nearest_factor(replace(mismatch, alone=as_ranks)) == factor:
        return _off_by(factor)
    return _off_by(factor) if any(mismatch.is_given_by(one, factor) for one in (as_ranks, as_first)) else None


def find_cause(copies: ReferenceRuns, mismatch: Mismatch, pairs: Sequence[Mismatch]) -> Cause | None:
    """Returns why rank 0's number differs, or None if one process cannot be shown to have done the same work.

    One process evaluates twice more, on all the ranks' batches and on rank 0's alone. The first of these rules that
    fits gives the cause:

    - The ranks together saw less than three quarters of the set: samples were left out.
    - The ranks' batches give their number: the batching explains it, as with a DistributedSampler's padding.
    - The number is off by the world size, and about so in all `pairs` of its place: a total and its count cover
      different ranks. One evaluation could be chance, as with a median accuracy of 25 against 50.
    - No collective ran, or rank 0's batches give the number: it was never reduced.
    - The ranks reduce after each batch, and their joined batches give the number: the batching explains it.
    - Otherwise it is usually a plain mean of the ranks' means, which cover different numbers of samples.
    """
    if _read_other_parts(mismatch):
        return _cause_on_other_parts(copies, mismatch)
    ranks, alone, world_size = mismatch.ranks, mismatch.alone, copies.job.world_size
    as_ranks, as_first = copies.on_ranks_samples(mismatch)
    is_whole = all(one.is_whole for own in (*ranks, alone) for one in own.passes)
    has_same_rows = bool(rows_of(ranks)) and rows_of(ranks).keys() == rows_of([alone]).keys()
    if not (has_same_rows or (as_ranks and is_whole and indices_of(ranks).keys() <= indices_of([alone]).keys())):
        return None
    count = indices_of if indices_of([alone]) else rows_of
    shares, whole = [count([own]).total() for own in ranks], count([alone]).total()
    seen = f"Together the ranks evaluated {wording.count(sum(shares), 'sample')} of a set of {whole:,}"
    if (distinct := len(count(ranks))) < _ENOUGH * len(count([alone])):
        repeats = f", and only {distinct:,} different ones" if distinct < sum(shares) else ""
        hint = f"{seen}{repeats}.\nEvaluate on every rank, or give one rank the whole set."
        return Cause("samples_left_out", "error", hint)
    is_reduced = was_reduced(ranks[0], mismatch.reported)
    if is_reduced and mismatch.is_given_by(as_ranks):
        return _of_batches(seen, shares, whole)
    same_number = [one for one in pairs if one.place == mismatch.place and (one.reported.value or one.expected.value)]
    for factor in (world_size, 1 / world_size):
        is_steady = all(_nearest_factor(one) == factor for one in same_number if one.alone.key != alone.key)
        if is_reduced and is_steady and any(mismatch.is_given_by(one, factor) for one in (alone, as_ranks)):
            return _off_by(factor)
    if shares[0] < whole and (not is_reduced or mismatch.is_given_by(as_first)):
        return _never_reduced(seen, is_reduced)
    if len({own.buffers for own in ranks}) > 1:
        return None  # each rank normalises with statistics of its own
    has_one_batch = all(one.forwards == 1 for own in (*ranks, alone) for one in own.passes)
    had_batches = bool(as_ranks and batches_of([ranks]))  # a stream's may lack what the script takes from elsewhere
    if not had_batches and sum(shares) > whole:
        return _of_batches(seen, shares, whole)
    may_span_ranks = any(one.collectives for one in ranks[0].passes) and len(set(shares)) == 1
    if had_batches and may_span_ranks and mismatch.is_given_by(copies.on_joined_batches(mismatch)):
        return _of_batches(seen, shares, whole)
    if not (had_batches or has_one_batch) or may_span_ranks:
        return None  # the batches may explain it, or a loss that spans ranks
    if not 0.8 < (ratio := _ratio(mismatch)) < 1.25 and sum(shares) > whole:
        return Cause(
            "wrong_denominator", "error", f"{seen}, and the result is off by a factor of {ratio:.3g}.\n{_REDUCE}"
        )
    hint = f"{seen}. The mean of the ranks' results is right only if each covers equally many samples."
    return Cause("uneven_means", "error", f"{hint}\n{_REDUCE}")


def _never_reduced(seen: str, is_reduced: bool) -> Cause:
    how = "the number covers only rank 0's" if is_reduced else "no collective combined their results"
    return Cause("never_reduced", "error", f"{seen}, but {how}.\n{_REDUCE}")


def _off_by(factor: float) -> Cause:
    how = f"multiplied by {factor}" if factor > 1 else f"divided by {round(1 / factor)}"
    hint = f"That is the right number {how}, so a total and its count cover different ranks."
    return Cause("wrong_denominator", "error", f"{hint}\n{_REDUCE}")


def _of_batches(seen: str, shares: list[int], whole: int) -> Cause:
    """Returns the cause of a mismatch that comes from how the ranks' samples are batched.

    On 4 ranks and a set of 10, a total of 12 samples means padding, and 8 means drop_last. With all 10, the number is a
    plain mean over batches of different sizes.
    """
    if (extra := sum(shares) - whole) > 0:
        hint = (
            f"{seen}, so the result includes {wording.count(extra, 'repeat')}. "
            "A DistributedSampler pads the set to divide it evenly.\n"
            "Give each rank range(rank, len(dataset), world_size), or drop the repeats after gathering."
        )
        return Cause("counts_padding", "warning", hint)
    if extra:
        return Cause("samples_dropped", "warning", f"{seen}.\nDo not use drop_last in an evaluation.")
    hint = f"{seen}, and the number is a plain mean over batches of different sizes.\n{_REDUCE}"
    return Cause("uneven_means", "error", hint) if len(set(shares)) > 1 else Cause("mean_of_batches", "warning", hint)
