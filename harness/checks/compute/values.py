"""Finds the ranks whose results are not the known answer, their own of a moment ago, or that of like devices."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from harness import wording
from harness.checks.training import group_ranks_by, minority
from harness.evidence.run import RankEvidence, Run
from harness.results.verdict import Finding

Report = dict[str, Any]

_MOST_FINDINGS = 16
_DEVICE_HINT = "Take that device out of service, and look for its errors in `dmesg`, or for a GPU in `nvidia-smi -q`."
_ALL_HINT = "A fault that every device shares lies in the software: torch's build, its libraries or the driver."
_KINDS = {"wrong": ("wrong_result", "the answer is"), "unstable": ("unstable_result", "a moment before it was")}


def reports(rank: RankEvidence, kind: str) -> list[Report]:
    return [report for report in rank.observations if report["kind"] == kind]


def findings(run: Run) -> list[Finding]:
    """One for each rank at fault. A known answer is better evidence than a vote."""
    own = [finding for rank in run.ranks if (finding := _against_itself(rank))]
    if len(own) == len(run.ranks) > 1:
        message = f"{own[0].message}; every other rank computes wrongly too"
        everyone = {"rank": None, "ranks": [rank.rank for rank in run.ranks], "message": message, "hint": _ALL_HINT}
        return [own[0].model_copy(update=everyone)]
    named = {finding.rank for finding in own}
    for finding in (*_outvoted(run), *_refused(run)):
        if not named & set(finding.ranks or ()):
            own.append(finding)
            named.update(finding.ranks or ())
    if len(own) > _MOST_FINDINGS:
        rest = sorted(rank for finding in own[_MOST_FINDINGS:] for rank in finding.ranks or ())
        message = f"{wording.ranks(rest)} also failed to compute rightly"
        own[_MOST_FINDINGS:] = [Finding(code=own[_MOST_FINDINGS].code, message=message, ranks=rest)]
    return own


def _against_itself(rank: RankEvidence) -> Finding | None:
    if not (bad := [*reports(rank, "wrong"), *reports(rank, "unstable")]):
        return None
    code, against = _KINDS[bad[0]["kind"]]
    others = [name for name in dict.fromkeys(report["operation"] for report in bad) if name != bad[0]["operation"]]
    also = f"; it fails in {wording.listing(others)} too" * bool(others)
    return _finding(code, f"rank {rank.rank} {_difference(bad[0], against)}{also}", [rank.rank], bad[0])


def _outvoted(run: Run) -> Iterator[Finding]:
    votes = defaultdict(list)
    for voter in run.ranks:
        for report in reports(voter, "digest"):
            votes[report["operation"], report["dtype"], report["model"]].append((voter.rank, report["digest"]))
    for (operation, dtype, _), cast in votes.items():
        if len(groups := group_ranks_by(cast)) == 1:
            continue
        odd = minority(groups)
        for rank in odd or groups[1][:1]:
            case = {"operation": operation, "dtype": dtype}
            report = next((one for one in reports(run.ranks[rank], "differs") if case.items() <= one.items()), case)
            against = f"{len(groups[0])} like devices get" if odd else f"rank {groups[0][0]} gets"
            message = f"rank {rank} {_difference(report, against)}"
            if odd:
                yield _finding("outvoted", message, [rank], report)
            else:
                tied = _finding("devices_disagree", message, sorted(rank for rank, _ in cast), report)
                yield tied.model_copy(
                    update={"hint": "Which is wrong cannot be told. Run a third like device with them."}
                )


def _refused(run: Run) -> Iterator[Finding]:
    def case(report: Report) -> tuple[object, ...]:
        return report["operation"], report["dtype"], report["model"]

    supported = {case(report) for rank in run.ranks for report in reports(rank, "digest")}
    for rank in run.ranks:
        for report in reports(rank, "unsupported"):
            if case(report) in supported:
                what = f"{report['operation']} in {report['dtype']}"
                message = f"rank {rank.rank} refuses {what}, which like devices run: {report['error']}"
                yield _finding("refused", message, [rank.rank], report)


def _difference(report: Report, against: str) -> str:
    case = f"{report['operation']} in {report['dtype']}"
    if "index" not in report:
        return f"gets another result from {case} than {against}"
    return (
        f"gets {report['actual']} from {case} at index {report['index']}, where {against} {report['expected']} "
        f"({report['count']:,} of {wording.count(report['elements'], 'element')})"
    )


def _finding(code: str, message: str, ranks: list[int], report: Report) -> Finding:
    return Finding(
        code=code,
        message=message,
        rank=ranks[0] if len(ranks) == 1 else None,
        ranks=ranks,
        tensor=f"{report['operation']} {report['dtype']}{report.get('index', '')}",
        expected=report.get("expected"),
        actual=report.get("actual"),
        hint=_DEVICE_HINT,
    )
