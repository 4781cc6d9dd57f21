"""`links`: every pair of ranks exchanges right data, as fast as pairs of its kind."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic import ByteSize, Field

from harness import wording
from harness.checks.base import (
    Definition,
    Judgement,
    Runs,
    concluded,
    failed,
    probe,
    require_complete,
    skipped,
    unverified,
)
from harness.checks.links import blame
from harness.checks.links.speed import RULES, Direction, confirmed, directions, pairs_to_confirm, suspects
from harness.checks.timing import duration, figure
from harness.evidence import pairs
from harness.evidence.run import Run
from harness.scenario.job import Job
from harness.scenario.options import Options

_PROBE = "harness.rank.probes.links:probe"
_SIZES = {"gloo": 2 << 20, "nccl": 256 << 20}
_AT_FIRST, _TO_CONFIRM = {"pings": 6, "transfers": 2}, {"pings": 15, "transfers": 7}


class LinksOptions(Options):
    size: ByteSize | None = Field(
        None, ge=1024, le=2**34, description="Of the messages that measure bandwidth (256MiB on NCCL, 2MiB on gloo)."
    )
    slow_ratio: float | None = Field(
        None, gt=1, description="A slow link takes this many times as long as its kind (1.5 on NCCL, 3 on gloo)."
    )
    min_gb_per_sec: float | None = Field(None, gt=0, description="A floor for every link, in each direction.")


def judge(job: Job, options: LinksOptions, runs: Runs) -> Judgement:
    if job.world_size == 1:
        return skipped("one_rank", "one rank has no link")
    backend = runs.setting.backend
    size = int(options.size or _SIZES[backend]) // 8 * 8
    asked = {"bytes": size, "nodes": job.nodes}
    run = runs.get(probe(job, "links", _PROBE, asked | _AT_FIRST, any_algorithm=True))
    if wrong := blame.wrong_values(run):
        return failed(wrong, **_details(directions(run, size), []))
    require_complete(run)
    planned, measured = sum(map(len, pairs.rounds(job.world_size, job.nodes))), directions(run, size)
    if len(measured) != 2 * planned or sum(len(rank.observations) for rank in run.ranks) != 4 * planned:
        return unverified("missing_cases", f"the ranks did not report all {wording.count(planned, 'link')}")

    rule = replace(RULES[backend], ratio=options.slow_ratio or RULES[backend].ratio, floor=options.min_gb_per_sec or 0)
    slow, remark = [], ""
    if doubted := suspects(measured, rule):
        chosen = {"pairs": pairs_to_confirm(measured, doubted)}
        again = runs.get(probe(job, "links again", _PROBE, asked | _TO_CONFIRM | chosen, any_algorithm=True))
        if wrong := blame.wrong_values(again):
            return failed(wrong, **_details(measured, []))
        require_complete(again)
        slow = confirmed(doubted, remeasured := directions(again, size), rule)
        measured = list({(one.sender, one.receiver): one for one in (*measured, *remeasured)}.values())
        remark = f"; {wording.count(len(doubted), 'link')} seemed slow, which measuring again did not confirm" * (
            not slow
        )
    message = _coverage(run, measured, planned) + remark
    return concluded(blame.slow_parts(run, measured, slow), message, **_details(measured, [one.pair for one in slow]))


def _coverage(run: Run, measured: Sequence[Direction], links: int) -> str:
    ranks = len(run.ranks)
    of_all = f" of {ranks * (ranks - 1) // 2:,}" * (ranks > pairs.MOST_RANKS_FOR_ALL_PAIRS)
    parts = [f"{links:,}{of_all} link{'s' * (links > 1)} carried right values"]
    for kind in dict.fromkeys(one.kind for one in measured):
        own = [one for one in measured if one.kind == kind]
        rate, latency = statistics.median(one.rate for one in own), statistics.median(one.latency.best for one in own)
        parts.append(
            f"{figure(rate)} GB/s and {duration(latency)} {kind}" + ", with no other to compare" * (len(own) == 2)
        )
    return "; ".join(parts)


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


CHECK = Definition("links", LinksOptions, judge)
