"""Finds the links that are slower than their kind.

A busy machine makes some messages slow, and a slow link all of them. So a suspect is measured again with the network
to itself, and its best time must still be far above the usual time of links that were fast.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from harness.evidence.pairs import Pair
from harness.evidence.run import Run

WITHIN, BETWEEN = "within a node", "between nodes"
_LATENCY_RATIO = 3.0  # one more switch on the way may double it
_MOST_CONFIRMED, _REFERENCES = 64, 3


class Seconds(NamedTuple):
    best: float
    median: float


@dataclass(frozen=True)
class Direction:
    sender: int
    receiver: int
    kind: str
    size: int
    latency: Seconds
    transfer: Seconds

    @property
    def pair(self) -> Pair:
        return min(self.sender, self.receiver), max(self.sender, self.receiver)

    @property
    def rate(self) -> float:
        """In GB/s."""
        return self.size / self.transfer.best / 1e9


@dataclass(frozen=True)
class Rule:
    """A slow link takes `ratio` times as long as its kind, and more than the margins longer."""

    ratio: float
    latency_margin: float
    transfer_margin: float
    most_by_topology: float  # the ratio that sound links within one node can have
    floor: float = 0


# gloo's threads wait for a core, for a few milliseconds at a time. NVLink is up to 30 times as fast as PCIe.
RULES = {"gloo": Rule(3.0, 2e-3, 6e-3, 1), "nccl": Rule(1.5, 1e-4, 0, 40)}


@dataclass(frozen=True)
class Slow:
    """A link's worse direction, and the usual times of its kind."""

    direction: Direction
    latency: float
    transfer: float
    rule: Rule

    @property
    def pair(self) -> Pair:
        return self.direction.pair

    @property
    def excess(self) -> float:
        """Above 1 if it is slower than its kind."""
        return max(self._latency_excess, self._transfer_excess)

    @property
    def is_in_latency(self) -> bool:
        return self._latency_excess > self._transfer_excess

    @property
    def _latency_excess(self) -> float:
        limit = max(self.latency * max(self.rule.ratio, _LATENCY_RATIO), self.latency + self.rule.latency_margin)
        return self.direction.latency.best / limit

    @property
    def _transfer_excess(self) -> float:
        limit = max(self.transfer * self.rule.ratio, self.transfer + self.rule.transfer_margin)
        return self.direction.transfer.best / limit

    @property
    def breaks_rule(self) -> bool:
        return self.excess > 1 or self.direction.rate < self.rule.floor


def directions(run: Run, size: int) -> list[Direction]:
    return [
        Direction(
            rank.rank,
            seen["peer"],
            WITHIN if rank.node == run.ranks[seen["peer"]].node else BETWEEN,
            size,
            Seconds(*seen["latency"]),
            Seconds(*seen["transfer"]),
        )
        for rank in run.ranks
        for seen in rank.observations
        if seen["kind"] == "timed"
    ]


def suspects(measured: Sequence[Direction], rule: Rule) -> list[Slow]:
    """The worst first. The lower quartile is the measure, since one slow rank of three spoils most links."""
    found = []
    for kind in (WITHIN, BETWEEN):
        if own := [one for one in measured if one.kind == kind]:
            latency = sorted(one.latency.best for one in own)[len(own) // 4]
            transfer = sorted(one.transfer.best for one in own)[len(own) // 4]
            if len(own) == 2:  # one link, which only the floor can judge
                latency = transfer = math.inf
            found += [Slow(one, latency, transfer, rule) for one in own]
    return _worse_directions(found)


def pairs_to_confirm(measured: Sequence[Direction], doubted: Sequence[Slow]) -> list[Pair]:
    """The worst suspects, between fast links of their kinds."""
    doubted_pairs, references = {one.pair for one in doubted}, []
    for kind in dict.fromkeys(one.direction.kind for one in doubted):
        fast = dict.fromkeys(one.pair for one in measured if one.kind == kind and one.pair not in doubted_pairs)
        references += list(fast)[:_REFERENCES]
    return [*references[::2], *(one.pair for one in doubted[:_MOST_CONFIRMED]), *references[1::2]]


def confirmed(doubted: Sequence[Slow], again: Sequence[Direction], rule: Rule) -> list[Slow]:
    """Suspects beyond those that were measured again count if all of those do."""
    doubted_pairs, found = {one.pair for one in doubted}, []
    for kind in (WITHIN, BETWEEN):
        own = [one for one in again if one.kind == kind]
        # Where every link of a kind is a suspect, the faster directions are all there is to compare with.
        fast = [one for one in own if one.pair not in doubted_pairs]
        if fast := fast or sorted(own, key=lambda one: one.transfer.median)[: max(1, len(own) // 4)]:
            latency = statistics.median(one.latency.median for one in fast)
            transfer = statistics.median(one.transfer.median for one in fast)
            found += [Slow(one, latency, transfer, rule) for one in own if one.pair in doubted_pairs]
    slow = _worse_directions(found)
    return slow + list(doubted[_MOST_CONFIRMED:]) if len(slow) == _MOST_CONFIRMED else slow


def _worse_directions(candidates: Sequence[Slow]) -> list[Slow]:
    worst: dict[Pair, Slow] = {}
    for one in sorted(candidates, key=lambda one: -one.excess):
        if one.breaks_rule:
            worst.setdefault(one.pair, one)
    return list(worst.values())
