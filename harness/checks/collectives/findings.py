"""Turns the ranks' reports of bad cases into findings: one for each function and op."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from harness import wording
from harness.checks.collectives.cases import Case
from harness.evidence.run import Run
from harness.results.verdict import Finding

_CODES = {"wrong": "wrong_value", "refused": "refused", "early": "barrier_left_early"}


@dataclass(frozen=True)
class Report:
    """What one rank said of one case."""

    rank: int
    case: Case
    seen: dict[str, Any]


def reports(run: Run, cases: Sequence[Case]) -> list[Report]:
    """In the order in which the cases ran."""
    found = [
        Report(rank.rank, cases[seen["case"]], seen)
        for rank in run.ranks
        for seen in rank.observations
        if seen["kind"] in _CODES
    ]
    return sorted(found, key=lambda report: (report.seen["case"], report.rank))


def findings(faults: Sequence[Report], cases: Sequence[Case], backend: str, world_size: int) -> list[Finding]:
    alike: dict[tuple[str, str, bool], list[Report]] = defaultdict(list)
    for report in faults:
        alike[report.seen["kind"], report.case.title, report.case.strided].append(report)
    return [_finding(group, cases, backend, world_size) for group in alike.values()]


def _finding(group: Sequence[Report], cases: Sequence[Case], backend: str, world_size: int) -> Finding:
    first, seen = group[0], group[0].seen
    ranks = sorted({report.rank for report in group})
    if seen["kind"] == "refused":
        what = f"{backend} should support this, but rank {first.rank} got {seen['error'].strip().splitlines()[0]}"
    elif seen["kind"] == "early":
        what = f"rank {first.rank} left when only {seen['actual']} of {seen['expected']} ranks had arrived"
    else:
        sender = "" if seen["sender"] is None else f" (from rank {seen['sender']})"
        what = (
            f"rank {first.rank} has {seen['actual']} at index {seen['index']}{sender}, expected {seen['expected']}; "
            f"wrong in {seen['count']:,} of {wording.count(seen['elements'], 'element')}"
        )
    if len(ranks) > 1:
        what += f"; it fails on {'every rank' if len(ranks) == world_size else wording.ranks(ranks)}"
    return Finding(
        code=_CODES[seen["kind"]],
        message=f"{first.case}: {what}",
        rank=ranks[0] if len(ranks) == 1 else None,
        ranks=ranks,
        tensor=None if first.case.call == "barrier" else f"{first.case.dtype}[{seen.get('elements', first.case.size)}]",
        expected=seen.get("expected"),
        actual=seen.get("actual"),
        hint=_hint(first.case, {report.case for report in group}, cases, backend),
    )


def _hint(first: Case, bad: set[Case], cases: Sequence[Case], backend: str) -> str:
    """What the failing cases have in common, which is where to look."""
    if first.strided:
        return f"{backend} takes this tensor for a contiguous one, with no error. Call .contiguous() on what you pass."
    if first.op == "premul_sum":
        return "FSDP2 reaches PREMUL_SUM through a custom gradient divide factor. Reduce in float32, or scale by hand."
    tried = {case for case in cases if case.title == first.title and not case.strided and (case.size or case in bad)}
    if first.call == "barrier":
        return "Code that counts on a barrier, such as reading a file that another rank wrote, is not safe here."
    if bad == tried:
        return f"Every case of {first.title} fails."
    traits = []
    dtypes = sorted({case.dtype for case in bad})
    bad_sizes = {case.size for case in bad}
    if any(case.dtype not in dtypes and case.size in bad_sizes for case in tried):
        traits.append(f"in {wording.listing(dtypes)}")
    sizes = sorted({case.size for case in bad if case.dtype == first.dtype})
    good_sizes = {case.size for case in tried if case.dtype == first.dtype} - set(sizes)
    if good_sizes and max(good_sizes) < sizes[0]:
        traits.append(f"from {sizes[0]:,} elements up ({max(good_sizes):,} is right)")
    elif good_sizes:
        traits.append(f"at {wording.listing((f'{size:,}' for size in sizes), 6)} elements")
    if all(case.asynchronous for case in bad):
        traits = ["when async"]
    elif all(case.groups != "world" for case in bad):
        traits = ["in subgroups"]
    only = f", only {' and '.join(traits)}" if traits else ""
    return f"{first.title} fails in {len(bad)} of {len(tried)} cases{only}."
