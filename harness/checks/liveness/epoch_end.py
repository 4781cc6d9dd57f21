"""Judges the run with short datasets. A crash that only the shortening may have caused is no fault."""

import re

from harness.checks import short_run
from harness.checks.base import Runs
from harness.checks.liveness import whereabouts
from harness.checks.liveness.blame import explain
from harness.evidence.phases import Phases
from harness.evidence.run import Run
from harness.scenario.job import Job

# No length of a dataset explains these.
_SLIP = re.compile(r"ImportError|ModuleNotFoundError|AttributeError: '(?!NoneType)")


def is_at_fault(job: Job, runs: Runs, run: Run) -> bool:
    """Of a run that broke off."""
    code = explain(run)[0].code
    if code not in ("rank_raised", "rank_exited", "rank_killed"):
        return True
    if not any(rank.has(Phases) and rank[Phases].epoch_ends for rank in run.ranks):
        return False
    if any(rank.ended and _SLIP.match(rank.ended.message) for rank in run.ranks):
        return True
    # If one process gets through, and the ranks fail alike with epochs that have more steps than it had, they differ.
    main = runs.get(runs.main)
    short, longer = short_run.plan(job, main), short_run.plan(job, main, stretch=job.world_size + 1)
    if not (short and longer and job.world_size > 1):
        return False
    alone = short_run.try_run(runs, short.spec(job, runs, "short epochs in one process", world_size=1))
    if not (alone and alone.complete and alone.ranks[0][Phases].epochs > 1):
        return False
    again = short_run.try_run(runs, longer.spec(job, runs, "longer epochs"))
    return again is not None and not again.complete and explain(again)[0].location == explain(run)[0].location


def unseen(run: Run) -> str:
    rank = next((rank for rank in run.ranks if whereabouts.has_failed(rank)), run.ranks[0])
    first_line = whereabouts.failure(rank)[1].partition("\n")[0]
    return f"with shortened datasets it {first_line}, which the shortening may have caused"
