"""`compute`: every device computes the known answer, as fast as its peers."""

from typing import Annotated, Any, Literal

from pydantic import ByteSize, Field

from harness import wording
from harness.checks.base import Definition, Judgement, Runs, failed, passed, probe, require_complete, unverified
from harness.checks.collectives.fields import Name, Some
from harness.checks.compute import speed, values
from harness.checks.timing import figure
from harness.evidence.run import Run
from harness.evidence.spec import RunSpec, Setting
from harness.scenario.job import Job
from harness.scenario.options import Options, TimeSpan

_OperationName = Literal["matmul", "linear", "conv2d", "attention", "sum", "amax", "transpose"]
_DtypeName = Literal["float32", "float64", "float16", "bfloat16"]
_SIZES = {"cpu": 192, "cuda": 4096}
_SLOW_RATIOS = {"cpu": 3.0, "cuda": 1.3}  # a core may be a small one, or share its units with another
_SAMPLES = 15


class ComputeOptions(Options):
    operations: Some[Name[_OperationName]] = Field(
        ["matmul", "linear", "conv2d", "attention", "sum", "amax", "transpose"], description="What each device runs."
    )
    dtypes: Some[Name[_DtypeName]] = Field(["float32", "float64", "float16", "bfloat16"], description="Of each.")
    size: int | None = Field(None, ge=16, le=16384, description="The matrices' side (4096 on a GPU, 192 on the CPU).")
    memory: Annotated[ByteSize, Field(gt=0)] | None = Field(
        None, description="How much each rank fills with patterns (most of a GPU's free memory; 16MiB on the CPU)."
    )
    seconds: TimeSpan | None = Field(None, description="Keep each device busy with checked products for this long.")
    slow_ratio: float | None = Field(
        None, gt=1, description="A slow device takes this many times as long as its peers (1.3 on GPUs, 3 on CPUs)."
    )


def spec(job: Job, options: ComputeOptions, setting: Setting) -> RunSpec:
    return probe(job, "compute", "harness.rank.probes.compute:probe", _asked(options, setting))


def _asked(options: ComputeOptions, setting: Setting) -> dict[str, Any]:
    return {
        "cases": [[operation, dtype] for operation in options.operations for dtype in options.dtypes],
        "size": options.size or _SIZES[setting.device],
        "memory": options.memory and int(options.memory),
        "samples": _SAMPLES,
        "seconds": options.seconds or 0,
    }


def judge(job: Job, options: ComputeOptions, runs: Runs) -> Judgement:
    asked, run = _asked(options, runs.setting), runs.get(spec(job, options, runs.setting))
    timings = speed.timings(run)
    rates = {rank: 2 * asked["size"] ** 3 / timing.median for rank, timing in timings.items()}
    details: dict[str, Any] = {
        "metrics": {"slowest_flops_per_sec": min(rates.values())} if rates else {},
        "rank_metrics": {rank: {"device/flops_per_sec": rate} for rank, rate in rates.items()},
    }
    findings, remark = values.findings(run), ""
    if not findings:
        require_complete(run)
        if missing := [rank.rank for rank in run.ranks if rank.rank not in timings]:
            return unverified("missing_cases", f"{wording.ranks(missing)} did not report every case")
        if idle := [rank.rank for rank in run.ranks if not values.reports(rank, "digest")]:
            message = f"the device of {wording.ranks(idle)} supports none of these operations"
            return unverified("no_cases", message, "Name other `operations` or `dtypes`.")
        findings, remark = speed.examine(
            job, runs, timings, asked, options.slow_ratio or _SLOW_RATIOS[runs.setting.device]
        )
    if findings:
        suspects = {rank for finding in findings for rank in finding.ranks or ()}
        return failed(findings, cleared_ranks=frozenset(timings.keys() - suspects), **details)
    slowest = f"the slowest reaches {figure(min(rates.values()) / 1e9)} GFLOP/s"
    return passed("; ".join(filter(None, [*_coverage(run), slowest, remark])), **details)


def _coverage(run: Run) -> list[str]:
    cases = min(len(values.reports(rank, "digest")) for rank in run.ranks)
    size = min(report["bytes"] for rank in run.ranks for report in values.reports(rank, "memory"))
    lacking = {
        f"{one['operation']} in {one['dtype']}" for rank in run.ranks for one in values.reports(rank, "unsupported")
    }
    return [
        f"{wording.count(len(run.ranks), 'rank')} computed {wording.count(cases, 'case')} exactly, "
        f"and kept the patterns in {wording.size(size)} each",
        f"not supported: {wording.listing(sorted(lacking))}" * bool(lacking),
    ]


CHECK = Definition("compute", ComputeOptions, judge)
