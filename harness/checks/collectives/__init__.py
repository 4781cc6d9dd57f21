"""`collectives`: every collective gives each rank the values that arithmetic gives."""

from typing import Literal

from pydantic import Field

from harness.checks.base import Definition, Judgement, Runs
from harness.checks.collectives.fields import CALLS, DTYPES, OPS, CallName, DtypeName, Name, OpName, Size, Some
from harness.checks.collectives.judging import judge_plan
from harness.checks.collectives.plan import Planner
from harness.scenario.job import Job
from harness.scenario.options import OneOrMany, Options


class CollectivesOptions(Options):
    calls: Some[Name[Literal[CallName, "barrier"]]] = Field([*CALLS, "barrier"], description="The collectives to call.")
    ops: Some[Name[OpName]] = Field(list(OPS), description="The ops of all_reduce, reduce and reduce_scatter.")
    dtypes: Some[Name[DtypeName]] = Field(
        list(DTYPES), description="The first that an op supports also goes through every size."
    )
    sizes: Some[Size] | None = Field(
        None, description="Elements a rank, or a whole buffer's size such as 4MiB. Default: a sweep for the backend."
    )
    exhaustive: bool = Field(False, description="Take every dtype and op through every size, root and subgroup.")
    traps: OneOrMany[Name[Literal["non_contiguous", "premul_sum"]]] = Field(
        [], description="Also try calls that are known to give wrong values with no error."
    )


def judge(job: Job, options: CollectivesOptions, runs: Runs) -> Judgement:
    planner = Planner(
        runs.setting.backend, job.world_size, options.ops, options.dtypes, options.sizes, options.exhaustive
    )
    return judge_plan("collectives", job, planner.cases(options.calls, options.traps), runs)


CHECK = Definition("collectives", CollectivesOptions, judge)
