"""`liveness`: every rank started, made progress and ended. It looks back on the runs of the other checks."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass

from pydantic import Field

from harness import wording
from harness.checks.liveness.records import CollectiveCall, RecordCollectives
from harness.errors import Unverified
from harness.evidence.instruments import Recorder
from harness.evidence.run import Run
from harness.evidence.spec import JobEnv, RunSpec, Training
from harness.instruments.counters import RecordLoopFiles
from harness.instruments.gradients import Gradients
from harness.instruments.layout import Layout
from harness.instruments.phases import Phases, RecordPhases
from harness.instruments.weights import Weights
from harness.judging import short_run, thorough, whole_run
from harness.judging.base import Definition, Judgement, Judging, Runs, failed, passed, skipped, unverified
from harness.judging.blame import blame, doing, failure
from harness.judging.extra_runs import explain, unanswered
from harness.judging.ranks import group_ranks_by
from harness.judging.training import MAIN, training_program
from harness.results.verdict import Finding
from harness.scenario.job import Job
from harness.scenario.options import Options


class LivenessOptions(Options):
    short_epochs: bool = Field(True, description="Run once more with short datasets if no epoch ended in the steps.")
    whole_run: bool = Field(True, description="Run once more, skipping ahead to the script's intervals and its end.")


def recorders(job: Job, options: LivenessOptions, job_env: JobEnv) -> list[Recorder]:
    if not job.is_script:
        return []
    return [RecordPhases(), RecordLoopFiles()] if options.whole_run and not job.faults else [RecordPhases()]


def next_runs(job: Job, options: LivenessOptions, runs: Runs) -> Iterator[RunSpec]:
    main = runs.get(runs.main)
    if plan := short_run.plan(job, main):
        yield plan.runs(job, runs).main
    elif whole_run.is_wanted(main):
        yield whole_run.counting(main).runs(job, runs).main


def judge(job: Job, options: LivenessOptions, runs: Runs) -> Judging:
    if job.step_faults or len(job.checks) == 1:
        runs.get(runs.main)
    # A lost node is reported from any run of all the ranks, even an extra run that does not count otherwise.
    counted = [
        run
        for run in runs.so_far
        if run.spec.counts_for_liveness or (run.lost_nodes and len(run.ranks) == job.world_size)
    ]
    for run in counted:
        if not run.complete and not run.inability:
            yield _with_failure_alone(job, runs, run, _broken(runs, runs.get(run.spec)))
    if not counted:
        return skipped("no_runs", "no check started a rank")
    for run in (run for run in counted if run.complete or run.inability):
        runs.get(run.spec)  # raises if it could not start
        if finding := _no_training(run):
            yield failed([finding])
        _require_all_trained(run)
    of_stopped = (rank.steps for run in counted for rank in run.ranks if rank.ended and rank.ended.how == "stopped")
    stopped = max(map(len, of_stopped), default=None)
    ranks = wording.count(job.world_size, "rank")
    headline = f"{ranks} ran to the end"
    if stopped is not None and job.is_script:
        headline = f"{ranks} ran until the harness stopped {'them' if job.world_size > 1 else 'it'} at step {stopped}"
    coverage = _Coverage(headline, [f"No rank crashed or hung in {wording.count(len(counted), 'run')}."], counted)
    if job.is_script and (main := next((run for run in counted if run.spec.name == MAIN), None)):
        for later_runs in (_short_epochs(job, runs, main, coverage), _whole_run(job, runs, stopped, coverage)):
            if undecided := (yield from later_runs):
                return undecided
        yield from _thorough_trials(job, runs, coverage)
    _require_no_failure_in_parallel(runs)
    return passed(
        coverage.headline,
        *coverage.sentences,
        metrics={"runs": len(coverage.runs)},
        findings=_dead_threads(coverage.runs),
    )


@dataclass
class _Coverage:
    """What a pass will say was reached, and in which runs."""

    headline: str
    sentences: list[str]
    runs: list[Run]


# It yields failures, and returns a judgement if a crash leaves the check undecided.
_LaterRun = Generator[Judgement, None, Judgement | None]


def _short_epochs(job: Job, runs: Runs, main: Run, coverage: _Coverage) -> _LaterRun:
    if not (short := short_run.choose(job, runs)):
        coverage.sentences.append(f"The ranks reached {short_run.reached(main)}.")
        if short_run.plan(job, main):
            coverage.sentences.append(
                "The script does not run on a short dataset, so the end of an epoch was not checked."
            )
    elif short.may_be_harmless:
        return _crash_of_unknown_cause(main, short)
    elif short.run.complete:
        coverage.sentences.append(
            wording.sentence(f"{short.plan.prefix}the ranks reached {short_run.reached(short.run)}")
        )
        coverage.runs.append(short.run)
    else:
        yield _broken(runs, short.run, short.plan.prefix)
    return None


def _whole_run(job: Job, runs: Runs, stopped_at: int | None, coverage: _Coverage) -> _LaterRun:
    if not (whole := whole_run.choose(job, runs)):
        short = short_run.choose(job, runs)
        if stopped_at is not None and not (short and not short_run.is_stopped(short.run)):
            whole_run.require_counted(job, runs)
            unseen = f"What the script does after step {stopped_at} was not checked. Raise --steps to see more."
            coverage.sentences.append(unseen)
        return None
    if whole.run and whole.may_be_harmless:
        if whole.run.complete:
            raise unanswered(whole.run, "what the script does at its intervals")
        return _crash_after_skipping(whole.run, whole.plan.prefix)
    if whole.run and not whole.run.complete:
        yield _broken(runs, whole.run, whole.plan.prefix)
    elif whole.run and not short_run.is_stopped(whole.run):
        coverage.headline = f"{wording.count(job.world_size, 'rank')} skipped ahead, and reached the script's end"
    coverage.runs += filter(None, [whole.run])
    coverage.sentences += whole_run.coverage(whole)
    return None


def _thorough_trials(job: Job, runs: Runs, coverage: _Coverage) -> Iterator[Judgement]:
    for trial in thorough.trials(job, runs):
        if isinstance(trial, str):
            coverage.sentences.append(trial)
        elif (run := trial.get(job, runs)).complete:
            coverage.sentences.append(wording.sentence(f"{trial.prefix}no rank crashed or hung"))
        else:
            yield _broken(runs, run, trial.prefix)


def _broken(runs: Runs, run: Run, prefix: str = "") -> Judgement:
    findings = blame(run, name_the_run=not prefix)
    first, *others = (finding.model_copy(update={"message": prefix + finding.message}) for finding in findings)
    return failed([_with_shapes(runs, run, first), *others])


def _with_failure_alone(job: Job, runs: Runs, run: Run, judgement: Judgement) -> Judgement:
    """If the script raises at the same line in one process, before any step, the finding begins with that."""
    first, *others = judgement.findings
    has_started = run.spec.spawning is not None or any(rank.steps for rank in run.ranks)
    if has_started or not (job.is_script and job.world_size > 1 and first.code in ("rank_raised", "rank_exited")):
        return judgement
    program = training_program(job, runs.job_env, world_size=1, steps=1)
    alone = explain(
        runs, RunSpec(name="start of one process", world_size=1, program=program, counts_for_liveness=False)
    )
    if (
        not (alone and (ended := alone.ranks[0].ended) and ended.is_failure)
        or failure(alone.ranks[0])[1] not in first.message
    ):
        return judgement
    message = f"the script does not start, even as one process: it {failure(alone.ranks[0])[1]}"
    hint = (
        first.hint
        or "This is no fault of distribution. Give it the arguments, packages and data that it needs to start."
    )
    return failed([first.model_copy(update={"message": message, "hint": hint}), *others])


def _require_all_trained(run: Run) -> None:
    """Raises Unverified if a rank was still waiting, with under half of the others' steps, when the run was stopped.

    Had the others gone on past the step limit, it might have been released later, or never.
    """
    most = run.most_steps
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
    """Returns a finding if no step had a nonzero gradient.

    If there were no gradients at all, the weights must also be unchanged, since some optimizers need no gradients.
    """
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


def _crash_of_unknown_cause(main: Run, short: short_run.ShortRun) -> Judgement:
    crash = None if short.run.complete else blame(short.run, name_the_run=False)[0]
    message = short.plan.prefix + (crash.message if crash else "a rank took no optimizer step")
    hint = (
        "The script's own epochs are too long to tell whether only the shortening causes that.\n"
        "If you know that it does, add --set checks.liveness.short_epochs=false."
    )
    if (loader := main.ranks[0][Phases].training) and loader.length:
        hint += f" To find out, add --steps {loader.length + 1}."
    judgement = unverified("short_epochs_failed", message, hint)
    if crash:
        judgement.findings = [crash.model_copy(update={"code": judgement.reason, "message": message, "hint": hint})]
    return judgement


def _crash_after_skipping(run: Run, prefix: str) -> Judgement:
    crash = blame(run, name_the_run=False)[0]
    hint = (
        "The script's real steps are too many to tell whether only skipping ahead causes that.\n"
        "If you know that it does, add --set checks.liveness.whole_run=false. To find out, give the script shorter "
        "intervals and fewer steps."
    )
    judgement = unverified("whole_run_failed", prefix + crash.message, hint)
    judgement.findings = [
        crash.model_copy(update={"code": judgement.reason, "message": judgement.message, "hint": hint})
    ]
    return judgement


def _with_shapes(runs: Runs, run: Run, finding: Finding) -> Finding:
    """Returns the finding for mismatched collectives, with the ranks' differing tensors as its hint if they are found.

    A rank that the backend aborts cannot say what it passed, so the run is repeated with each call reported beforehand.
    """
    program = run.spec.program
    if finding.code not in ("collective_mismatch", "deadlock") or not isinstance(program, Training):
        return finding
    if run.outcome == "deadlocked" or not finding.location:
        return finding
    program = program.without_recordings().with_instruments(RecordCollectives())
    spec = run.spec.model_copy(update={"name": "collectives", "program": program, "counts_for_liveness": False})
    if (again := explain(runs, spec)) is None:
        return finding
    there = [[call for call in rank.all(CollectiveCall) if call.location == finding.location] for rank in again.ranks]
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


CHECK = Definition(
    "liveness",
    LivenessOptions,
    judge,
    recorders,
    claim="every rank starts, makes progress and ends",
    position=10,
    next_runs=next_runs,
    is_slow=True,
    about_several_ranks=("node_lost",),
)
