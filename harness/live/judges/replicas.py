"""Finds replicas that drift apart, from the checksums that each rank takes of a rotating part of its weights."""

from collections.abc import Iterator

from harness import wording
from harness.judging.base import Judgement, passed, skipped, unverified
from harness.judging.ranks import group_ranks_by, minority
from harness.live.judges import Judge
from harness.live.protocol import Checksums, Report
from harness.live.ranks import Rank, Ranks
from harness.results.verdict import Finding

_MOST_OPEN_STEPS = 256
_LEAST_TO_LEARN = 4  # comparisons; at first, shards may be equal because they start as zeros or ones


class Replicas(Judge):
    """Under DDP, the ranks of its process group must agree from the start.

    Without DDP, nothing says which ranks hold replicas. Those that agree until all weights have been read once are
    taken to, and must go on agreeing. For example, under HSDP ranks 0 and 8 are found to be a pair, and under FSDP no
    two ranks are.
    """

    check = "replicas"

    def __init__(self, ranks: Ranks) -> None:
        super().__init__(ranks)
        self._open: dict[int, dict[int, Checksums]] = {}  # by step and rank
        self._groups: list[list[int]] | None = None  # without DDP: the ranks that have always agreed
        self._seen = self._compared = self._rotation = self._uncompared = 0
        self._agreed_at: dict[tuple[str, ...], int] = {}  # the last step at which each part did
        self._with_replica: set[int] = set()
        self._has_differed = False

    def note(self, rank: Rank, report: Report) -> None:
        for fields in report.checksums:
            self._open.setdefault(fields["step"], {})[rank.number] = Checksums(**fields)

    def judge(self, now: float, is_over: bool) -> Iterator[Finding]:
        training = sum(rank.steps > 0 and not rank.is_unseen for rank in self.ranks.values())
        for step in sorted(self._open):
            if len(self._open[step]) >= max(training, 2) or is_over or len(self._open) > _MOST_OPEN_STEPS:
                records = self._open.pop(step)
                # Two NaNs need not have the same bits, and `finite` tells of them.
                has_nan = any(one.not_finite and one.not_finite.step <= step for one in self.ranks.values())
                self._uncompared += has_nan and any(
                    one.not_finite and one.not_finite.weight for one in self.ranks.values()
                )
                if not (self._has_differed or has_nan):
                    yield from self._compare(step, records)

    def _compare(self, step: int, records: dict[int, Checksums]) -> Iterator[Finding]:
        first = next(iter(records.values()))
        is_whole = len(records) == self.ranks.world_size  # it is not before the other nodes have called
        if not (is_whole or first.ddp_group):
            return
        self._seen, self._rotation = self._seen + 1, first.rotation
        is_learning = first.ddp_group is None and self._seen <= max(first.rotation + 2, _LEAST_TO_LEARN)
        if first.ddp_group:
            groups = group_ranks_by((rank, record.ddp_group or rank) for rank, record in sorted(records.items()))
        else:
            groups = self._groups = [sorted(records)] if self._groups is None else self._groups
        agreeing, was_compared, was_left = [], False, False
        for group in ([rank for rank in group if rank in records and records[rank].sums] for group in groups):
            sides = group_ranks_by((rank, (*records[rank].names, *records[rank].sums)) for rank in group)
            agreeing += [side for side in sides if len(side) > 1]
            if len(group) < 2 or is_learning:
                continue
            if len({(records[rank].collectives, *records[rank].names) for rank in group}) > 1:
                was_left = True  # as under DDP's join(), where a step of one number is not the same moment
            elif len(sides) > 1:
                self._has_differed = True
                yield self._finding(step, sides, records)
                return
            else:
                was_compared = is_whole
                self._with_replica.update(group)
        if is_learning:
            self._groups = agreeing
        self._compared += was_compared
        self._uncompared += was_left
        if was_compared and not was_left and first.rotation <= _MOST_OPEN_STEPS:
            self._agreed_at[(str(step // 10 % first.rotation), *first.names)] = step

    def _finding(self, step: int, sides: list[list[int]], records: dict[int, Checksums]) -> Finding:
        odd = minority(sides)
        usual, other = records[sides[0][0]], records[sides[1][0]]
        names = [name for name, one, two in zip(usual.names, usual.sums, other.sums, strict=True) if one != two]
        who = f"the weights of {wording.ranks(odd)} differ from the others'"
        if not odd:
            who = f"the weights of {wording.ranks(rank for side in sides for rank in side)} differ"
        agreed = self._agreed_at.get((str(step // 10 % usual.rotation), *usual.names))
        return Finding(
            code="replicas_differ",
            message=f"{who} after step {step}, in {wording.listing(dict.fromkeys(names))}"
            + (f"; they were equal after step {agreed}" if agreed else ""),
            rank=odd[0] if len(odd) == 1 else None,
            ranks=odd or sorted(rank for side in sides for rank in side),
            step=step,
            tensor=names[0],
            hint="Look for code that changes a weight on one rank, or a gradient that is not reduced. "
            "If there is none, test that rank's hardware.",
        )

    def conclude(self) -> Judgement:
        if self.ranks.world_size == 1:
            return skipped("one_rank", "a single rank has no replica")
        if self._groups == []:
            message = "no two ranks held the same weights"
            return unverified("not_watched", message, "That is as it should be if the model is sharded, as by FSDP.")
        if self._compared < max(self._rotation, 1) or self._uncompared:
            why = "they held NaN, or the ranks' steps did not line up" if self._uncompared else "the job was too short"
            return unverified("not_watched", f"not all weights were compared, because {why}")
        if alone := self.ranks.keys() - self._with_replica:
            return unverified("not_watched", f"no other rank held the same weights as {wording.ranks(alone)}")
        sets = len(self._groups or ())
        return passed(
            f"the replicas agreed in {wording.count(self._compared, 'comparison')}",
            f"Each trained weight was compared once in {10 * self._rotation:,} steps.",
            f"The ranks formed {sets:,} sets with different weights, which were taken for shards." if sets > 1 else "",
            metrics={"comparisons": self._compared},
        )
