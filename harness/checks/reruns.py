"""Compares two runs that should be the same, rank by rank and bit for bit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from harness.evidence.run import Run
from harness.evidence.training import Step


@dataclass
class Parting:
    """Where two runs first differ."""

    step: int  # of the first run; 0 for the initial weights
    ranks: list[int]
    tensors: list[str]  # none if one run ended there


def first_parting(first: Run, second: Run, offset: int = 0, to_the_end: bool = True) -> Parting | None:
    """`second` starts after `offset` steps of `first`. With `to_the_end`, both must also end together."""
    found: dict[int, Parting] = {}
    for one, other in zip(first.ranks, second.ranks, strict=True):
        if parting := _parting(one.steps[offset:], other.steps, offset, to_the_end):
            found.setdefault(parting.step, parting).ranks.append(one.rank)
    return found[min(found)] if found else None


def differing(one: Mapping[str, int], other: Mapping[str, int]) -> list[str]:
    return [] if one == other else [name for name in {**one, **other} if one.get(name) != other.get(name)]


def same_samples(one: Step, other: Step) -> bool:
    return one.rows == other.rows and [batch.rows for batch in one.batches] == [batch.rows for batch in other.batches]


def _parting(ones: Sequence[Step], others: Sequence[Step], offset: int, to_the_end: bool) -> Parting | None:
    if not offset and ones and others and (names := differing(ones[0].initial, others[0].initial)):
        return Parting(0, [], names)
    for one, other in zip(ones, others, strict=False):
        names = differing(one.weights, other.weights) or differing(one.buffers, other.buffers)
        if offset:  # a resumed run may not have met all the tensors yet
            names = [name for name in names if name in other.weights or name in other.buffers]
        if names:
            return Parting(one.number, [], names)
    if to_the_end and len(ones) != len(others):
        return Parting(offset + min(len(ones), len(others)) + 1, [], [])
    return None
