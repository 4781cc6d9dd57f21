"""`liveness`: every rank started, made progress and ended. It looks back on the runs of the other checks."""

from pydantic import Field

from harness import wording
from harness.checks import short_run
from harness.checks.base import Definition, Judgement, Runs, failed, passed, skipped
from harness.checks.liveness import epoch_end
from harness.checks.liveness.blame import explain
from harness.checks.liveness.shapes import with_shapes
from harness.checks.liveness.whereabouts import doing
from harness.checks.training import MAIN
from harness.errors import Unverified
from harness.evidence.instruments import Recorder, RecordPhases
from harness.evidence.run import Run
from harness.evidence.spec import Setting
from harness.evidence.training import Gradients, Layout, Weights
from harness.results.verdict import Finding
from harness.scenario.job import Job
from harness.scenario.options import Options


class LivenessOptions(Options):
    short_epochs: bool = Field(True, description="Run once more with short datasets if no epoch ended in the steps.")


def recorders(job: Job, options: LivenessOptions, setting: Setting) -> list[Recorder]:
    return [RecordPhases()] * job.is_script


def judge(job: Job, options: LivenessOptions, runs: Runs) -> Judgement:
    if job.step_faults or len(job.checks) == 1:
        runs.get(runs.main)
    # A lost node is news in any run of all the ranks, even one that a check made for its own ends.
    counted = [
        run
        for run in runs.so_far
        if run.spec.counts_for_liveness or (run.lost_nodes and len(run.ranks) == job.world_size)
    ]
    if broken := [run for run in counted if not run.complete and not run.obstacle]:
        return _broken(runs, runs.get(broken[0].spec))
    if not counted:
        return skipped("no_runs", "no check started a rank")
    for run in counted:
        runs.get(run.spec)  # raises if it could not start
        if finding := _no_training(run):
            return failed([finding])
        _require_all_trained(run)
    parked = [len(rank.steps) for run in counted for rank in run.ranks if rank.ended and rank.ended.how == "parked"]
    parts = [f"{wording.count(job.world_size, 'rank')} ran to the end in {wording.count(len(counted), 'run')}"]
    if job.is_script and (main := next((run for run in counted if run.spec.name == MAIN), None)):
        short = short_run.short_run(job, runs)
        if short is None:
            parts.append(f"they reached {short_run.reached(main)}")
        elif short.complete:
            parts.append(f"with shortened datasets they reached {short_run.reached(short)}")
        elif epoch_end.is_at_fault(job, runs, short):
            return _broken(runs, short)
        else:
            parts.append(epoch_end.unseen(short))
    if parked and job.is_script:
        parts.append(f"what follows step {max(parked)} went unseen")
    return passed("; ".join(parts), metrics={"runs": len(counted)}, findings=_dead_threads(counted))


def _broken(runs: Runs, run: Run) -> Judgement:
    first, *others = explain(run)
    return failed([with_shapes(runs, run, first), *others])


def _require_all_trained(run: Run) -> None:
    """A rank that waits for those at the step limit might have been released later, or never."""
    most = max(len(rank.steps) for rank in run.ranks)
    for rank in run.ranks:
        if not rank.gone and 2 * len(rank.steps) < most - 2 and not (rank.steps and rank[Layout].ddp_join):
            message = (
                f"after {wording.count(len(rank.steps), 'step')}, {doing([rank])}, and waited there while others took"
                f" {most}"
            )
            raise Unverified(
                "rank_waits", message, "If it waits for the end of their training, raise --steps to reach that."
            )


def _dead_threads(runs: list[Run]) -> list[Finding]:
    for rank in (rank for run in runs for rank in run.ranks):
        for died in rank.dead_threads:
            finding = Finding(
                code="thread_raised",
                severity="warning",
                message=f"a thread of rank {rank.rank} died, and training went on: {died.message}",
                rank=rank.rank,
                location=died.position.location,
                stack=died.position.stack,
                hint="Whatever that thread was to do, such as logging or saving, is no longer done.",
            )
            return [finding]
    return []


def _no_training(run: Run) -> Finding | None:
    """An optimizer that needs no gradients still moves the weights."""
    steps = [step for rank in run.ranks for step in rank.steps]
    norms = [norm for step in steps for norm in step[Gradients].norms.values()]
    if not steps or any(norms):
        return None
    taken = wording.count(max(step.number for step in steps), "step")
    if norms:
        message = f"every gradient was zero in each of {taken}, so the model learns nothing"
        hint = (
            "The loss does not depend on the weights, as with a softmax over one class, or zero_grad follows backward."
        )
    elif all(rank.steps[0][Weights].initial == rank.steps[-1][Weights].parameters for rank in run.ranks if rank.steps):
        message = f"the optimizer had no gradient in any of {taken}, so the model learns nothing"
        hint = (
            "Give the optimizer the parameters of the model that runs, and call zero_grad before backward, not"
            " after it."
        )
    else:
        return None
    return Finding(code="zero_gradients", message=message, ranks=[rank.rank for rank in run.ranks], step=1, hint=hint)


CHECK = Definition("liveness", LivenessOptions, judge, recorders)
