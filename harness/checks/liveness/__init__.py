"""`liveness`: every rank started, made progress and ended. It looks back on the runs of the other checks."""

from harness import wording
from harness.checks.base import Definition, Judgement, Runs, failed, passed, skipped
from harness.checks.liveness.blame import explain
from harness.checks.training import main_spec
from harness.scenario.job import Job
from harness.scenario.options import Options


class LivenessOptions(Options):
    pass


def judge(job: Job, options: LivenessOptions, runs: Runs) -> Judgement:
    if job.faults or len(job.checks) == 1:
        runs.get(main_spec(job, runs.setting))
    # A lost node is news in any run of all the ranks, even one that a check made for its own ends.
    vital = [run for run in runs.so_far if run.spec.vital or (run.lost_nodes and len(run.ranks) == job.world_size)]
    if broken := [run for run in vital if not run.complete and not run.obstacle]:
        runs.get(broken[0].spec)
        return failed(explain(broken[0]))
    if not vital:
        return skipped("no_runs", "no check started a rank")
    for run in vital:
        runs.get(run.spec)  # raises if it could not start
    parked = [len(rank.steps) for run in vital for rank in run.ranks if rank.ended and rank.ended.how == "parked"]
    unseen = f"; what follows step {max(parked)} went unseen" if parked and job.is_script else ""
    ranks = wording.count(job.world_size, "rank")
    return passed(f"{ranks} ran to the end in {wording.count(len(vital), 'run')}{unseen}", metrics={"runs": len(vital)})


CHECK = Definition("liveness", LivenessOptions, judge)
