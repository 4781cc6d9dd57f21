"""`liveness`: every rank started, made progress and ended. It looks back on the runs of the other checks."""

import re

from pydantic import Field

from harness import wording
from harness.checks import short_run
from harness.checks.base import Definition, Judgement, Runs, failed, passed, skipped, try_run
from harness.checks.liveness.blame import doing, explain, failure, has_failed
from harness.checks.ranks import group_ranks_by
from harness.checks.training import MAIN
from harness.errors import Unverified
from harness.evidence.instruments import RecordCollectives, Recorder, RecordForReplay, RecordPhases
from harness.evidence.phases import Phases
from harness.evidence.run import Run
from harness.evidence.spec import JobEnv, Training
from harness.evidence.training import Gradients, Layout, Weights
from harness.results.verdict import Finding
from harness.scenario.job import Job
from harness.scenario.options import Options

# No length of a dataset explains these.
_ERRORS_AT_ANY_LENGTH = re.compile(r"ImportError|ModuleNotFoundError|AttributeError: '(?!NoneType)")


class LivenessOptions(Options):
    short_epochs: bool = Field(True, description="Run once more with short datasets if no epoch ended in the steps.")


def recorders(job: Job, options: LivenessOptions, job_env: JobEnv) -> list[Recorder]:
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
    stopped = [len(rank.steps) for run in counted for rank in run.ranks if rank.ended and rank.ended.how == "stopped"]
    ranks = wording.count(job.world_size, "rank")
    headline, more = f"{ranks} ran to the end", [f"No rank crashed or hung in {wording.count(len(counted), 'run')}."]
    if stopped and job.is_script:
        headline = f"{ranks} ran until the harness stopped them at step {max(stopped)}"
        headline = headline if job.world_size > 1 else f"1 rank ran until the harness stopped it at step {max(stopped)}"
        more.append(f"What the script does after step {max(stopped)} was not checked. Raise --steps to see more.")
    if job.is_script and (main := next((run for run in counted if run.spec.name == MAIN), None)):
        short = short_run.short_run(job, runs)
        if short is None:
            more.append(f"The ranks reached {short_run.reached(main)}.")
        elif short.complete:
            more.append(f"In an extra run with shortened datasets, the ranks reached {short_run.reached(short)}.")
        elif _short_run_shows_fault(job, runs, short):
            return _broken(runs, short)
        else:
            more.append(_short_run_crash(short))
    _require_no_failure_in_parallel(runs)
    return passed(headline, *more, metrics={"runs": len(counted)}, findings=_dead_threads(counted))


def _broken(runs: Runs, run: Run) -> Judgement:
    first, *others = explain(run)
    return failed([_with_shapes(runs, run, first), *others])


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
                "rank_waits", message, "If it is meant to wait until the others finish, raise --steps so that they do."
            )


def _require_no_failure_in_parallel(runs: Runs) -> None:
    for run in runs.so_far:
        if run.failure_in_parallel:
            raise Unverified(
                "failed_in_parallel",
                f"a run failed beside other runs of the script, but not alone: {run.failure_in_parallel}",
                "Either the script fails at random, or it needs a fixed port or file to itself. "
                "To run one at a time, set HARNESS_PARALLEL_RUNS=1.",
                retry=("--set", "env.HARNESS_PARALLEL_RUNS=1"),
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


def _short_run_shows_fault(job: Job, runs: Runs, run: Run) -> bool:
    """Whether the run with short datasets failed for a reason other than the shortening."""
    code = explain(run)[0].code
    if code not in ("rank_raised", "rank_exited", "rank_killed"):
        return True
    if not any(rank.has(Phases) and rank[Phases].epoch_ends for rank in run.ranks):
        return False
    if any(rank.ended and _ERRORS_AT_ANY_LENGTH.match(rank.ended.message) for rank in run.ranks):
        return True
    # If one process gets through, and the ranks fail alike with epochs that have more steps than it had, they differ.
    main = runs.get(runs.main)
    short, longer = short_run.plan(job, main), short_run.plan(job, main, stretch=job.world_size + 1)
    if not (short and longer and job.world_size > 1):
        return False
    alone = try_run(runs, short.spec(job, runs, "short epochs in one process", world_size=1))
    if not (alone and alone.complete and alone.ranks[0][Phases].epochs > 1):
        return False
    again = try_run(runs, longer.spec(job, runs, "longer epochs"))
    return again is not None and not again.complete and explain(again)[0].location == explain(run)[0].location


def _short_run_crash(run: Run) -> str:
    rank = next((rank for rank in run.ranks if has_failed(rank)), run.ranks[0])
    first_line = failure(rank)[1].partition("\n")[0]
    return f"An extra run with shortened datasets failed, which the shortening may have caused: a rank {first_line}"


def _with_shapes(runs: Runs, run: Run, finding: Finding) -> Finding:
    """A rank that the backend aborts cannot tell, so the run is repeated with each call reported beforehand."""
    program = run.spec.program
    if finding.code not in ("collective_mismatch", "deadlock") or not isinstance(program, Training):
        return finding
    if run.outcome == "deadlocked" or not finding.location:
        return finding
    kept = {name: one for name, one in program.instruments.items() if not isinstance(one, RecordForReplay)}
    program = program.model_copy(update={"instruments": kept}).with_instruments(RecordCollectives())
    spec = run.spec.model_copy(update={"name": "collectives", "program": program, "counts_for_liveness": False})
    if (again := try_run(runs, spec)) is None:
        return finding
    there = [[call for call in rank.collective_calls if call.location == finding.location] for rank in again.ranks]
    for calls in zip(*there, strict=False):
        groups = group_ranks_by(enumerate(call.tensors for call in calls))
        if len(groups) > 1 and len({call.name for call in calls}) == 1:
            passed = [f"{wording.ranks(group)} passed {calls[group[0]].tensors}" for group in groups[:3]]
            hint = (
                f"The tensors differ: {wording.listing(passed)}.\n"
                "Pad them to one shape and cast them to one dtype first, or use all_gather_object."
            )
            return finding.model_copy(update={"hint": hint})
    return finding


CHECK = Definition("liveness", LivenessOptions, judge, recorders, claim="every rank starts, makes progress and ends")
