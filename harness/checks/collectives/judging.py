"""Has the ranks run a plan of cases, and judges what they report."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from harness import wording
from harness.checks.base import Judgement, Runs, failed, passed, probe, require_complete, unverified
from harness.checks.collectives.cases import Case, is_supported, may_be_refused, probe_options
from harness.checks.collectives.findings import Report, findings, reports
from harness.evidence.run import RankEvidence, Run
from harness.scenario.job import Job


def judge_plan(name: str, job: Job, plan: Sequence[Case], runs: Runs) -> Judgement:
    backend, device = runs.setting.backend, runs.setting.device
    cases = [case for case in plan if is_supported(case, backend, device)]
    unsupported = [case for case in plan if not is_supported(case, backend, device)]
    if not _proves_something(cases):
        return _no_cases(backend, unsupported)

    run = runs.get(
        probe(
            job, name, "harness.rank.probes.collectives:probe", probe_options(cases, job.world_size), any_algorithm=True
        )
    )
    return judge_values(run, cases, backend, unsupported)


def judge_values(run: Run, cases: Sequence[Case], backend: str, unsupported: Sequence[Case] = ()) -> Judgement:
    world_size = len(run.ranks)
    faults, declined = _sort_out(run, cases, backend)
    unsupported = [*unsupported, *declined]
    series = {"unsupported": _combinations(unsupported)} if unsupported else {}
    finished = {rank.rank for rank in run.ranks if _cases_done(rank) == len(cases)}
    if faults:
        return failed(
            findings(faults, cases, backend, world_size),
            metrics={"cases": len(cases), "failed_cases": len({report.case for report in faults})},
            series=series,
            cleared_ranks=frozenset(finished - {report.rank for report in faults}),
        )
    require_complete(run)
    if missing := set(range(world_size)) - finished:
        return unverified("missing_cases", f"{wording.ranks(missing)} did not report all {len(cases):,} cases")
    cases = [case for case in cases if case not in declined]
    if not _proves_something(cases):
        return _no_cases(backend, unsupported)
    return passed(
        _coverage(cases, series.get("unsupported", []), backend, world_size),
        metrics={"cases": len(cases), "failed_cases": 0},
        series=series,
    )


def _sort_out(run: Run, cases: Sequence[Case], backend: str) -> tuple[list[Report], list[Case]]:
    """The faults, and the cases that the backend had the right to refuse."""
    versions = {rank.rank: seen["version"] for rank in run.ranks for seen in rank.observations if "version" in seen}
    faults = []
    declined: dict[Case, None] = {}
    for report in reports(run, cases):
        if report.seen["kind"] == "refused" and may_be_refused(report.case, backend, versions[report.rank]):
            declined[report.case] = None
        else:
            faults.append(report)
    return faults, list(declined)


def _cases_done(rank: RankEvidence) -> int:
    return max((seen["cases"] for seen in rank.observations if seen["kind"] == "progress"), default=0)


def _proves_something(cases: Iterable[Case]) -> bool:
    return any(case.size or case.call == "barrier" for case in cases)


def _no_cases(backend: str, unsupported: Sequence[Case]) -> Judgement:
    lacking = f": {backend} does not support {wording.listing(_combinations(unsupported))}" if unsupported else ""
    return unverified(
        "no_cases",
        f"these options leave no value to check{lacking}",
        "Name other `ops`, `dtypes` or `sizes`, or leave them out. send_recv needs 2 ranks.",
    )


def _combinations(cases: Iterable[Case]) -> list[str]:
    """'all_reduce avg (int32, int64)'."""
    dtypes: dict[str, dict[str, None]] = defaultdict(dict)
    for case in cases:
        dtypes[case.title]["not contiguous" if case.strided else case.dtype] = None
    return [f"{title} ({', '.join(names)})" for title, names in dtypes.items()]


def _coverage(cases: Sequence[Case], unsupported: Sequence[str], backend: str, world_size: int) -> str:
    def named(noun: str, names: Iterable[str | None]) -> str:
        distinct = [name for name in dict.fromkeys(names) if name]
        return wording.listing(distinct) if len(distinct) <= 2 else wording.count(len(distinct), noun)

    valued = [case for case in cases if case.call != "barrier"]
    largest = max((case.buffer_bytes(world_size) for case in valued), default=0)
    parts = [
        named("collective", (case.call for case in cases)),
        named("op", (case.op for case in cases)),
        named("dtype", (case.dtype for case in valued)),
        f"up to {wording.size(largest)}" if valued else "",
    ]
    message = f"{wording.count(len(cases), 'case')} right on {wording.count(world_size, 'rank')}: "
    message += ", ".join(filter(None, parts))
    if len(unsupported) > 2:
        return f"{message}; what {backend} does not support is listed in the series `unsupported`"
    return f"{message}; {backend} does not support {wording.listing(unsupported)}" if unsupported else message
