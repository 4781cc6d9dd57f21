"""`links`: every pair of ranks exchanges right data, as fast as pairs of its kind.

A busy machine makes some messages slow, and a slow link all of them. So a suspect is measured again with the network
to itself, and its best time must still be far above the usual time of links that were fast.
"""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pydantic import ByteSize, Field

from harness import wording
from harness.checks.links import pairs
from harness.checks.links.pairs import Pair
from harness.checks.links.transport import require_known_transport, sockets_beside_rdma
from harness.evidence.run import Run
from harness.judging.base import (
    READ_LOGS,
    Definition,
    Judging,
    Runs,
    concluded,
    failed,
    probe_spec,
    require_complete,
    skipped,
    unverified,
)
from harness.judging.timing import duration, figure
from harness.results.verdict import ChartSpec, Finding
from harness.scenario.job import Job
from harness.scenario.options import Options

_PROBE = "harness.checks.links.probe:probe"
_SIZES = {"gloo": 2 << 20, "nccl": 256 << 20}
_AT_FIRST, _TO_CONFIRM = {"pings": 6, "transfers": 2}, {"pings": 15, "transfers": 7}
WITHIN, BETWEEN = "within a node", "between nodes"
_LATENCY_RATIO = 3.0  # one more switch on the way may double it
_MOST_CONFIRMED, _REFERENCES = 64, 3
_MOST_FINDINGS = 16
_HINTS = {
    WITHIN: "Between GPUs, look at NVLink and PCIe, with `nvidia-smi nvlink --status` and `nvidia-smi topo -m`.",
    BETWEEN: "Look at the network cards, cables and switch ports on the way, with `ibstat` or `ethtool`.",
}


class LinksOptions(Options):
    size: ByteSize | None = Field(
        None,
        ge=1024,
        le=2**34,
        description="The size of the messages that measure bandwidth (256MiB on NCCL, 2MiB on gloo).",
    )
    slow_ratio: float | None = Field(
        None, gt=1, description="A slow link takes this many times as long as similar links (NCCL: 1.5, gloo: 3)."
    )
    min_gb_per_sec: float | None = Field(None, gt=0, description="The minimum for every link, in each direction.")


class MessageTime(NamedTuple):
    best: float
    median: float


@dataclass(frozen=True)
class Direction:
    sender: int
    receiver: int
    kind: str
    size: int
    latency: MessageTime
    transfer: MessageTime

    @property
    def pair(self) -> Pair:
        return min(self.sender, self.receiver), max(self.sender, self.receiver)

    @property
    def rate(self) -> float:
        """In GB/s."""
        return self.size / self.transfer.best / 1e9


@dataclass(frozen=True)
class SlowLinkRule:
    """A slow link takes `ratio` times as long as its kind, and more than the margins longer."""

    ratio: float
    latency_margin: float
    transfer_margin: float
    most_by_topology: float  # the ratio that sound links within one node can have
    floor: float = 0


# gloo's threads wait for a core, for a few milliseconds at a time. NVLink is up to 30 times as fast as PCIe.
_RULES = {"gloo": SlowLinkRule(3.0, 2e-3, 6e-3, 1), "nccl": SlowLinkRule(1.5, 1e-4, 0, 40)}


@dataclass(frozen=True)
class SlowLink:
    """A link's worse direction, and the usual times of its kind."""

    direction: Direction
    latency: float
    transfer: float
    rule: SlowLinkRule

    @property
    def pair(self) -> Pair:
        return self.direction.pair

    @property
    def excess(self) -> float:
        """The measured time divided by its limit, in latency or transfer, whichever is worse. Above 1, it is slow."""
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


def judge(job: Job, options: LinksOptions, runs: Runs) -> Judging:
    if job.world_size == 1:
        return skipped("one_rank", "a single rank has no link to another rank")
    backend = runs.job_env.backend
    size = int(options.size or _SIZES[backend]) // 8 * 8
    asked = {"bytes": size, "nodes": job.nodes}
    run = runs.get(probe_spec(job, "links", _PROBE, asked | _AT_FIRST, any_algorithm=True))
    if wrong := _wrong_values(run):
        yield failed(wrong, **_details(_directions(run, size), []))
    require_complete(run)
    planned, measured = sum(map(len, pairs.rounds(job.world_size, job.nodes))), _directions(run, size)
    if len(measured) != 2 * planned or sum(len(rank.observations) for rank in run.ranks) != 4 * planned:
        return unverified("missing_cases", f"the ranks did not report all {wording.count(planned, 'link')}", READ_LOGS)

    rule = replace(
        _RULES[backend], ratio=options.slow_ratio or _RULES[backend].ratio, floor=options.min_gb_per_sec or 0
    )
    slow, remark = [], ""
    if suspects := _suspects(measured, rule):
        chosen = {"pairs": _pairs_to_confirm(measured, suspects)}
        again = runs.get(probe_spec(job, "links again", _PROBE, asked | _TO_CONFIRM | chosen, any_algorithm=True))
        if wrong := _wrong_values(again):
            yield failed(wrong, **_details(measured, []))
        require_complete(again)
        slow = _confirmed(suspects, remeasured := _directions(again, size), rule)
        measured = list({(one.sender, one.receiver): one for one in (*measured, *remeasured)}.values())
        if not slow:
            remark = (
                f"At first {wording.count(len(suspects), 'link')} seemed slow, but a second run did not confirm it."
            )
    details = _details(measured, [one.pair for one in slow])
    findings = [*sockets_beside_rdma(job, runs, run), *_slow_parts(run, measured, slow)]
    if not any(finding.severity == "error" for finding in findings):
        require_known_transport(runs, run)
    return concluded(findings, *_coverage(run, measured, planned), remark, **details)


def _coverage(run: Run, measured: Sequence[Direction], links: int) -> list[str]:
    ranks = len(run.ranks)
    lines = [f"{wording.count(links, 'link')} carried the right values"]
    if ranks > pairs.MOST_RANKS_FOR_ALL_PAIRS:
        lines.append(f"They are a sample of the {ranks * (ranks - 1) // 2:,} pairs of ranks.")
    for kind in dict.fromkeys(one.kind for one in measured):
        own = [one for one in measured if one.kind == kind]
        rate, latency = statistics.median(one.rate for one in own), statistics.median(one.latency.best for one in own)
        which = "only" if len(own) == 2 else "median"
        lines.append(f"The {which} link {kind} carries {figure(rate)} GB/s, with a latency of {duration(latency)}.")
        if len(own) == 2:
            lines.append("There is no other link to compare its speed with.")
    return lines


def _details(measured: Sequence[Direction], slow: Sequence[pairs.Pair]) -> dict[str, Any]:
    """Each rank's verdict has what it sent."""
    series: dict[int, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    slow_pairs = set(slow)
    for one in sorted(measured, key=lambda one: one.receiver):
        point = {"peer": one.receiver, "gb_per_sec": one.rate, "latency_seconds": one.latency.best}
        for name, value in (point | {"slow": one.pair in slow_pairs}).items():
            series[one.sender][name].append(value)
    if not measured:
        return {}
    metrics = {
        "links": len({one.pair for one in measured}),
        "median_gb_per_sec": statistics.median(one.rate for one in measured),
        "slowest_gb_per_sec": min(one.rate for one in measured),
        "slowest_latency_seconds": max(one.latency.best for one in measured),
    }
    return {"metrics": metrics, "rank_series": {rank: dict(own) for rank, own in series.items()}}


def _directions(run: Run, size: int) -> list[Direction]:
    return [
        Direction(
            rank.rank,
            seen["peer"],
            WITHIN if rank.node == run.ranks[seen["peer"]].node else BETWEEN,
            size,
            MessageTime(*seen["latency"]),
            MessageTime(*seen["transfer"]),
        )
        for rank in run.ranks
        for seen in rank.observations
        if seen["kind"] == "timed"
    ]


def _suspects(measured: Sequence[Direction], rule: SlowLinkRule) -> list[SlowLink]:
    """Returns the links that are slow for their kind or below the floor, the worst first.

    The usual time of a kind is its lower quartile and not its median, since one slow rank of three slows two of the
    three links.
    """
    found = []
    for kind in (WITHIN, BETWEEN):
        if own := [one for one in measured if one.kind == kind]:
            latency = sorted(one.latency.best for one in own)[len(own) // 4]
            transfer = sorted(one.transfer.best for one in own)[len(own) // 4]
            if len(own) == 2:  # one link, which only the floor can judge
                latency = transfer = math.inf
            found += [SlowLink(one, latency, transfer, rule) for one in own]
    return _worse_directions(found)


def _pairs_to_confirm(measured: Sequence[Direction], suspects: Sequence[SlowLink]) -> list[Pair]:
    """Returns the pairs to measure again: the worst suspects, with fast links before and after them as references."""
    suspect_pairs, references = {one.pair for one in suspects}, []
    for kind in dict.fromkeys(one.direction.kind for one in suspects):
        fast = dict.fromkeys(one.pair for one in measured if one.kind == kind and one.pair not in suspect_pairs)
        references += list(fast)[:_REFERENCES]
    return [*references[::2], *(one.pair for one in suspects[:_MOST_CONFIRMED]), *references[1::2]]


def _confirmed(suspects: Sequence[SlowLink], again: Sequence[Direction], rule: SlowLinkRule) -> list[SlowLink]:
    """Returns the suspects whose best time in the second run is still slow against the fast links' median time.

    Only the worst 64 are measured again. If all of those are confirmed, the remaining suspects count too.
    """
    suspect_pairs, found = {one.pair for one in suspects}, []
    for kind in (WITHIN, BETWEEN):
        own = [one for one in again if one.kind == kind]
        # Where every link of a kind is a suspect, the faster directions are all there is to compare with.
        fast = [one for one in own if one.pair not in suspect_pairs]
        if fast := fast or sorted(own, key=lambda one: one.transfer.median)[: max(1, len(own) // 4)]:
            latency = statistics.median(one.latency.median for one in fast)
            transfer = statistics.median(one.transfer.median for one in fast)
            found += [SlowLink(one, latency, transfer, rule) for one in own if one.pair in suspect_pairs]
    slow = _worse_directions(found)
    return slow + list(suspects[_MOST_CONFIRMED:]) if len(slow) == _MOST_CONFIRMED else slow


def _worse_directions(candidates: Sequence[SlowLink]) -> list[SlowLink]:
    worst: dict[Pair, SlowLink] = {}
    for one in sorted(candidates, key=lambda one: -one.excess):
        if one.breaks_rule:
            worst.setdefault(one.pair, one)
    return list(worst.values())


def _wrong_values(run: Run) -> list[Finding]:
    bad = [
        (seen["peer"], rank.rank, seen["difference"])
        for rank in run.ranks
        for seen in rank.observations
        if seen.get("difference")
    ]
    links = {frozenset(ends[:2]) for ends in bad}
    common = frozenset.intersection(*links) if len(links) > 1 else frozenset()
    findings = [
        Finding(
            code="wrong_value",
            message=(
                f"rank {receiver} got {seen['actual']} from rank {sender} at index {seen['index'][0]}, where "
                f"{seen['expected']} was sent ({seen['count']:,} of {wording.count(seen['elements'], 'element')})"
            ),
            ranks=sorted([sender, receiver]),
            expected=seen["expected"],
            actual=seen["actual"],
            hint=_HINTS[WITHIN if run.ranks[sender].node == run.ranks[receiver].node else BETWEEN],
        )
        for sender, receiver, seen in bad[:_MOST_FINDINGS]
    ]
    for rank in common:
        findings[0].message += f"; all {len(links)} links with wrong values lead to rank {rank}"
        findings[0].rank = rank
    return findings


def _slow_parts(run: Run, measured: Sequence[Direction], slow: Sequence[SlowLink]) -> list[Finding]:
    findings: list[Finding] = []
    for kind in (BETWEEN, WITHIN):
        links, blamed = {one.pair for one in measured if one.kind == kind}, {finding.rank for finding in findings}
        own = [one for one in slow if one.direction.kind == kind and one.excess > 1 and blamed.isdisjoint(one.pair)]
        findings += _slow_parts_of_kind(run, links, own)
    if below := [one for one in slow if one.direction.rate < one.rule.floor]:
        worst = min(below, key=lambda one: one.direction.rate)
        stay = "stays" if len(below) == 1 else "stay"
        message = (
            f"{len(below):,} of {wording.count(len(measured) // 2, 'link')} {stay} below the"
            f" required {worst.rule.floor:g} GB/s; the slowest, between {wording.ranks(worst.pair)}, carries"
            f" {figure(worst.direction.rate)} GB/s"
        )
        findings.append(_finding("below_floor", message, worst, list(worst.pair)))
    if len(findings) > _MOST_FINDINGS:
        findings[_MOST_FINDINGS - 1].message += f"; {len(findings) - _MOST_FINDINGS:,} more are slow"
    return findings[:_MOST_FINDINGS]


def _slow_parts_of_kind(run: Run, links: set[Pair], slow: list[SlowLink]) -> Iterator[Finding]:
    """Yields findings that blame the largest part that explains the slow links: a node, a rank or a single link.

    A node or a rank is blamed if all its links are slow, and they are at least two. For example, slow links 0-2, 1-2
    and 2-3 among four ranks blame rank 2. If every rank of a node has equally many slower links, that is probably its
    topology, as with NVLink between pairs of GPUs, and gives only a warning.
    """
    if not slow:
        return
    kind, slow_links = slow[0].direction.kind, Counter(rank for one in slow for rank in one.pair)
    is_symmetric = len(set(slow_links.values())) == 1 and slow_links.keys() == {rank for pair in links for rank in pair}
    is_plausible = all(
        one.direction.transfer.best < one.rule.most_by_topology * one.transfer and not one.is_in_latency for one in slow
    )
    if kind == WITHIN and is_symmetric and is_plausible:
        message = (
            f"every rank has {wording.count(slow_links[slow[0].pair[0]], 'slower link')} {kind}: {_figures(slow[0])}"
        )
        hint = "That is usual where only some GPUs share an NVLink or a PCIe switch; `nvidia-smi topo -m` shows it."
        yield Finding(code="uneven_links", severity="warning", message=message, hint=hint)
        return
    nodes: dict[int, list[int]] = defaultdict(list)
    for rank in run.ranks:
        nodes[rank.node].append(rank.rank)
    parts = [ranks for ranks in nodes.values() if len(ranks) > 1] + [[rank] for rank, _ in slow_links.most_common()]
    links_of = Counter(rank for pair in links for rank in pair)
    for ranks in parts:
        own = [one for one in slow if not set(one.pair).isdisjoint(ranks)]
        if len(own) < 2 or any(slow_links[rank] < links_of[rank] for rank in ranks):
            continue
        slow = [one for one in slow if one not in own]
        who = f"rank {ranks[0]}" if len(ranks) == 1 else f"node {run.ranks[ranks[0]].node}"
        message = f"all {len(own):,} links of {who} {kind} are slow: {_figures(own[0])}"
        yield _finding("slow_rank" if len(ranks) == 1 else "slow_node", message, own[0], ranks)
    for one in slow:
        message = f"the link between {wording.ranks(one.pair)} is slow: {_figures(one)}"
        yield _finding("slow_link", message, one, list(one.pair))


def _figures(slow: SlowLink) -> str:
    own = slow.direction
    if slow.is_in_latency:
        measured, usual = f"a latency of {duration(own.latency.best)}", duration(slow.latency)
    else:
        measured, usual = f"{figure(own.rate)} GB/s", f"{figure(own.size / slow.transfer / 1e9)} GB/s"
    return f"{measured} from rank {own.sender} to rank {own.receiver}, against {usual} for others {own.kind}"


def _finding(code: str, message: str, slow: SlowLink, ranks: list[int]) -> Finding:
    own = slow.direction
    if code == "below_floor":
        expected, actual = slow.rule.floor, own.rate
    elif slow.is_in_latency:
        expected, actual = slow.latency, own.latency.best
    else:
        expected, actual = own.size / slow.transfer / 1e9, own.rate
    return Finding(
        code=code,
        message=message,
        rank=ranks[0] if len(ranks) == 1 else None,
        ranks=ranks,
        expected=expected,
        actual=actual,
        hint=_HINTS[slow.direction.kind],
    )


CHECK = Definition(
    "links",
    LinksOptions,
    judge,
    claim="every pair of ranks exchanges the right data, as fast as other pairs",
    position=200,
    judges_hardware=True,
    finds_faults=("slow_link",),
    about_several_ranks=("slow_link", "slow_node"),
    chart=ChartSpec(kind="pairs", title="Bandwidth of each link", unit="GB/s"),
)
