"""`resume`: a restart from the script's own checkpoint goes on as the run that saved it does."""

import shlex

from harness import torch_messages
from harness.checks.resume import scripted
from harness.checks.resume.comparison import Comparison
from harness.checks.resume.kills import restart_after_kills
from harness.checks.resume.options import ResumeOptions
from harness.checks.resume.other_world_size import restart_on_fewer_ranks
from harness.checks.resume.records import OtherLoaded, RecordSaves
from harness.checks.resume.restarts import (
    Restarter,
    Way,
    checkpoints_in,
    distinct_checkpoints,
    files_of,
    find_saves,
    loads_of,
)
from harness.evidence.run import Run
from harness.judging.base import (
    RUN_INCOMPLETE,
    Definition,
    Judgement,
    Judging,
    Runs,
    concluded,
    failed,
    nothing_to_judge,
    records,
    skipped,
    unverified,
)
from harness.judging.blame import blame
from harness.judging.extra_runs import unanswered
from harness.results.verdict import Finding
from harness.scenario.job import Job

_SAY_HOW = "Say how it resumes, as in --resume-args='--resume {checkpoint}'."


def judge(job: Job, options: ResumeOptions, runs: Runs) -> Judging:
    if not runs.shares_files:
        message = "the nodes share no scratch space, so one could not read another's checkpoint"
        return nothing_to_judge(job, "no_shared_files", message, "Run this check with the local launcher.")
    if options.tells_where_to_stop(job):
        return (yield from scripted.judge(job, options, runs))
    if job.faults:
        return skipped("no_save", "a job with injected faults is not restarted")
    if not runs.get(runs.main).complete:
        return nothing_to_judge(job, "run_incomplete", RUN_INCOMPLETE)
    if not (restarter := find_saves(job, runs)):
        return _no_save(options)
    went_on = restarter.train("until a save", restarter.saves[0])
    if not went_on.complete:
        raise unanswered(went_on, "how training goes on after a save")
    if not checkpoints_in(files_of(went_on)):
        return _no_save(options)
    found = _restart(restarter, went_on, options)
    if isinstance(found, Judgement):
        return found
    findings, remarks = found.findings(), []
    lost_some = bool(findings)
    for trial in (restart_after_kills, restart_on_fewer_ranks) if job.thorough else ():
        if any(finding.severity == "error" for finding in findings):
            yield concluded(findings, "")
        for outcome in trial(restarter, found):
            findings += [outcome] if isinstance(outcome, Finding) else []
            remarks += [outcome] if isinstance(outcome, str) else []
    cut = found.save.step
    headline = f"a restart after step {cut} brought back {'what was saved' if lost_some else 'the whole state'}"
    how = f"with {shlex.join(found.way.option.words)}" if found.way.option.words else "by itself"
    identical = "Its next step was the same, bit for bit." if found.is_identical() else ""
    return concluded(
        findings, headline, f"The script resumed {how}.", identical, *remarks, metrics={"stopped_after": cut}
    )


def _no_save(options: ResumeOptions) -> Judgement:
    message = "the script saved no checkpoint that training went on from"
    if options.resume_args:
        return unverified("no_save", message, "Give the script the arguments that make it save while it trains.")
    return skipped("no_save", message)


def _restart(restarter: Restarter, went_on: Run, options: ResumeOptions) -> Comparison | Judgement:
    """Tries each way to restart the script, and believes the first in which it reads its checkpoint and trains."""
    broken: list[tuple[Way, Run]] = []
    earlier: list[OtherLoaded] = []
    crashes: list[str] = []  # before any checkpoint was read
    for way in restarter.ways(went_on, options.resume_args):
        restarted = restarter.restart(went_on, way)
        if loads_of(restarted) and restarted.complete and all(rank.steps for rank in restarted.ranks):
            comparison = Comparison(went_on, restarted, way, is_repeatable=restarter.runs.job_env.device == "cpu")
            if comparison.is_possible:
                return comparison
        if loads_of(restarted) or way.is_users:
            broken.append((way, restarted))
        elif way.option.words and way.option.is_explicit and not restarted.complete:
            cause = blame(restarted, name_the_run=False)[0].message
            crashes.append(f"Restarted with {shlex.join(way.option.words)}, it failed: {cause}")
        earlier += restarted.ranks[0].all(OtherLoaded)
    if earlier and not any(loads_of(restarted) for _, restarted in broken):
        message = (
            f"restarted, the script read your own {earlier[0].path} in place of the checkpoint that it had just saved"
        )
        return unverified("not_resumed", message, "Give it an output folder that holds no checkpoint yet.")
    if not broken:
        message = "the script saves, but the harness found no way to make it resume"
        return skipped("no_way_to_resume", "\n".join([message, *crashes[:1], _SAY_HOW]))
    way, restarted = next((one for one in broken if loads_of(one[1])), broken[0])
    how = f"with {shlex.join(way.option.words)}" if way.option.words else "in the same folder"
    crash = None if restarted.complete else blame(restarted, name_the_run=False)[0]
    # The script may have been given the wrong file, unless it chose one from a folder, or has crashed on each of them.
    crashed = (run for other, run in broken if other.option == way.option and not run.complete)
    tried = {loaded.path for run in crashed for loaded in loads_of(run)}
    saved = distinct_checkpoints(files_of(went_on), restarter.saves[0])
    was_given_file = way.option.takes_path and restarter.path(went_on, way) in saved
    is_right_file = not was_given_file or len(saved) == 1 or tried >= set(saved)
    if crash and loads_of(restarted) and way.option.is_explicit and is_right_file:
        cause, hint = crash.message, crash.hint or "Make the loading match the saving."
        if torch_messages.WEIGHTS_ONLY in cause:
            cause = f"torch.load at {crash.location} refuses an object in it"
            hint = (
                "Since torch 2.6 it loads only tensors and plain values. For your own files, pass weights_only=False."
            )
        message = f"restarted {how}, the script fails on its own checkpoint: {cause}"
        return failed([crash.model_copy(update={"code": "restart_failed", "message": message, "hint": hint})])
    what = (
        f"failed: {crash.message}"
        if crash
        else "took no step"
        if loads_of(restarted)
        else "did not read its checkpoint"
    )
    if not way.option.is_explicit:
        return skipped("no_way_to_resume", f"the script has no option to resume; {how}, it {what}\n{_SAY_HOW}")
    return unverified("not_resumed", f"restarted {how}, the script {what}", _SAY_HOW)


CHECK = Definition(
    "resume",
    ResumeOptions,
    judge,
    records(RecordSaves()),
    claim="a restart brings back what the script saved",
    position=150,
    is_slow=True,
    default_for=("script",),
)
