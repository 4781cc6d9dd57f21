"""Why the ranks report another number than one process, as far as the evidence shows it."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from harness import wording
from harness.checks.evaluation.copies import Copies
from harness.checks.evaluation.numbers import Number, Place, numbers_of
from harness.evidence.instruments import EvaluationVariant
from harness.evidence.phases import Evaluated

_OF_ONE_RANK = re.compile(r"rank|gpu|proc|worker|device|node", re.IGNORECASE)
_REDUCE = "Sum the totals and the counts over all ranks with all_reduce, and divide once."


@dataclass(frozen=True)
class Cause:
    code: str
    severity: Literal["error", "warning"]
    hint: str


@dataclass(frozen=True)
class Mismatch:
    place: Place
    ranks: list[Evaluated]  # rank 0's first
    alone: Evaluated
    tolerance: float

    @property
    def reported(self) -> Number:
        return numbers_of(self.ranks[0])[self.place]

    @property
    def expected(self) -> Number:
        return numbers_of(self.alone)[self.place]

    def is_given_by(self, other: Evaluated | None) -> bool:
        number = numbers_of(other).get(self.place)
        return number is not None and self.reported.equals(number, self.tolerance)

    def says_it_is_local(self) -> bool:
        """Each rank prints its own under its own name."""
        others = [numbers_of(one).get(self.place) for one in self.ranks[1:]]
        differs = any(other and other.text != self.reported.text for other in others)
        return "local" in self.reported.line.lower() or (differs and bool(_OF_ONE_RANK.search(self.reported.line)))


def find_cause(copies: Copies, mismatch: Mismatch, of_all: list[list[Evaluated]]) -> Cause | None:
    """None if one process cannot be shown to have had the ranks' samples. `of_all` has every evaluation's ranks."""
    ranks, alone, world_size = mismatch.ranks, mismatch.alone, copies.job.world_size
    as_ranks = as_first = None
    if _batches([ranks]):
        variants = (EvaluationVariant(batches=_batches(chosen)) for chosen in (of_all, [own[:1] for own in of_all]))
        as_ranks, as_first = (
            found.get(alone.key) for found in copies.run("evaluation of the ranks' batches", *variants)
        )
        as_ranks = as_ranks if as_ranks and _rows([as_ranks]) == _rows(ranks) else None
    is_whole = all(one.is_whole for own in (*ranks, alone) for one in own.passes)
    has_same_rows = bool(_rows(ranks)) and _rows(ranks).keys() == _rows([alone]).keys()
    if not (has_same_rows or (as_ranks and is_whole and _indices(ranks).keys() <= _indices([alone]).keys())):
        return None
    count = _indices if _indices([alone]) else _rows
    shares, whole = [count([own]).total() for own in ranks], count([alone]).total()
    seen = f"The ranks evaluated {wording.listing(shares)} of {wording.count(whole, 'sample')}"
    if sum(shares) < 0.75 * whole:
        return Cause("samples_left_out", "error", f"{seen}.\nEvaluate on every rank, or give one rank the whole set.")
    is_reduced = mismatch.reported.collectives or any(one.collectives for one in ranks[0].passes)
    if is_reduced and mismatch.is_given_by(as_ranks):
        return _of_batches(seen, shares, whole)
    references = [mismatch.expected, *filter(None, [numbers_of(as_ranks).get(mismatch.place)])]
    for factor, what in ((world_size, "times"), (1 / world_size, "times smaller than")):
        if is_reduced and any(mismatch.reported.equals(one, mismatch.tolerance, factor) for one in references):
            hint = f"That is {world_size} {what} the right number, so a total and its count cover different ranks."
            return Cause("wrong_denominator", "error", f"{hint}\n{_REDUCE}")
    if shares[0] < whole and (not is_reduced or mismatch.is_given_by(as_first)):
        how = "and this is the number for rank 0's alone" if is_reduced else "and no collective followed"
        return Cause("never_reduced", "error", f"{seen}, {how}.\n{_REDUCE}")
    if len({own.buffers for own in ranks}) > 1:
        return None  # each rank normalises with statistics of its own
    has_one_batch = all(one.forwards == 1 for own in (*ranks, alone) for one in own.passes)
    if not as_ranks and sum(shares) > whole:
        return _of_batches(seen, shares, whole)
    if not (as_ranks or has_one_batch) or (any(one.collectives for one in ranks[0].passes) and len(set(shares)) == 1):
        return None  # the batches may explain it, or a loss that spans ranks
    ratio = mismatch.reported.value / mismatch.expected.value if mismatch.expected.value else math.inf
    if not 0.8 < ratio < 1.25 and sum(shares) > whole:
        return Cause(
            "wrong_denominator", "error", f"{seen}, and the result is off by a factor of {ratio:.3g}.\n{_REDUCE}"
        )
    hint = f"{seen}. A mean of the ranks' own results is not the result of the whole, unless all weigh the same."
    return Cause("uneven_means", "error", f"{hint}\n{_REDUCE}")


def _of_batches(seen: str, shares: list[int], whole: int) -> Cause:
    """One process gets the ranks' number too, if it is given their batches."""
    if (extra := sum(shares) - whole) > 0:
        hint = (
            f"{seen}, so {extra:,} counted again. A DistributedSampler pads the set to divide it evenly.\n"
            "Give each rank range(rank, len(dataset), world_size), or drop the repeats after gathering."
        )
        return Cause("counts_padding", "warning", hint)
    if extra:
        return Cause("samples_dropped", "warning", f"{seen}.\nDo not use drop_last in an evaluation.")
    hint = f"{seen}, and the number is a mean of batches that do not weigh the same.\n{_REDUCE}"
    return Cause("uneven_means", "error", hint) if len(set(shares)) > 1 else Cause("mean_of_batches", "warning", hint)


def _rows(evaluations: list[Evaluated]) -> Counter[int]:
    return Counter(row for own in evaluations for one in own.passes for row in one.rows)


def _indices(evaluations: list[Evaluated]) -> Counter[tuple[str | None, int]]:
    passes = (one for own in evaluations for one in own.passes)
    return Counter((one.loader, index) for one in passes for batch in one.batches for index in batch)


def _batches(of_all: list[list[Evaluated]]) -> dict[str, list[list[int]]]:
    found: dict[str, list[list[int]]] = {}
    for one in (one for ranks in of_all for own in ranks for one in own.passes if one.loader and one.batches):
        found.setdefault(one.loader or "", []).extend(one.batches)
    return found
