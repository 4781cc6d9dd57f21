"""Tells a bad link from a bad rank or node, all of whose links are bad."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from harness import wording
from harness.checks.links.speed import BETWEEN, WITHIN, Direction, Slow
from harness.checks.timing import duration, figure
from harness.evidence.pairs import Pair
from harness.evidence.run import Run
from harness.results.verdict import Finding

_MOST_FINDINGS = 16
_HINTS = {
    WITHIN: "Between GPUs, look at NVLink and PCIe, with `nvidia-smi nvlink --status` and `nvidia-smi topo -m`.",
    BETWEEN: "Look at the network cards, cables and switch ports on the way, with `ibstat` or `ethtool`.",
}


def wrong_values(run: Run) -> list[Finding]:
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


def slow_parts(run: Run, measured: Sequence[Direction], slow: Sequence[Slow]) -> list[Finding]:
    findings: list[Finding] = []
    for kind in (BETWEEN, WITHIN):
        links, blamed = {one.pair for one in measured if one.kind == kind}, {finding.rank for finding in findings}
        own = [one for one in slow if one.direction.kind == kind and one.excess > 1 and blamed.isdisjoint(one.pair)]
        findings += _of_kind(run, links, own)
    if below := [one for one in slow if one.direction.rate < one.rule.floor]:
        worst = min(below, key=lambda one: one.direction.rate)
        message = (
            f"{len(below):,} of {wording.count(len(measured) // 2, 'link')} stay{'s' * (len(below) == 1)} below the"
            f" floor of {worst.rule.floor:g} GB/s; the slowest, between {wording.ranks(worst.pair)}, carries"
            f" {figure(worst.direction.rate)}"
        )
        findings.append(_finding("below_floor", message, worst, list(worst.pair)))
    if len(findings) > _MOST_FINDINGS:
        findings[_MOST_FINDINGS - 1].message += f"; {len(findings) - _MOST_FINDINGS:,} more are slow"
    return findings[:_MOST_FINDINGS]


def _of_kind(run: Run, links: set[Pair], slow: list[Slow]) -> Iterator[Finding]:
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


def _figures(slow: Slow) -> str:
    own = slow.direction
    if slow.is_in_latency:
        measured, usual = f"a latency of {duration(own.latency.best)}", duration(slow.latency)
    else:
        measured, usual = f"{figure(own.rate)} GB/s", f"{figure(own.size / slow.transfer / 1e9)} GB/s"
    return f"{measured} from rank {own.sender} to rank {own.receiver}, against {usual} for others {own.kind}"


def _finding(code: str, message: str, slow: Slow, ranks: list[int]) -> Finding:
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
