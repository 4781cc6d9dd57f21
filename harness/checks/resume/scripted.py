"""The form of `resume` in which the scenario tells the script where to stop, and the restart must match bit for bit."""

from collections.abc import Sequence
from dataclasses import replace

from harness import wording
from harness.checks.resume.losses import LOSSES, lost_state, lost_untrained_model
from harness.checks.resume.options import ResumeOptions, with_save_step
from harness.checks.resume.records import KeepBucketOrder, RecordState, State
from harness.errors import Unverified
from harness.evidence.run import Run
from harness.evidence.spec import RunSpec
from harness.instruments.generators import RecordGenerators
from harness.instruments.layout import Layout
from harness.instruments.samples import RecordSamples
from harness.judging.base import Judgement, Judging, Runs, failed, passed, require_complete, unverified
from harness.judging.reruns import Divergence, first_divergence
from harness.judging.short_run import is_stopped
from harness.judging.training import get_training_run, require_training, training_program
from harness.results.verdict import Finding
from harness.scenario.job import Job, Script

_OPTIMIZERS = 4  # a script's own step may hold several optimizers' steps


def judge(job: Job, options: ResumeOptions, runs: Runs) -> Judging:
    script = job.workload
    assert isinstance(script, Script)
    keep_buckets = [KeepBucketOrder()] if job.world_size > 2 else []
    instruments = [RecordState(), RecordGenerators(), RecordSamples(), *keep_buckets]

    def spec(name: str, told: int, limit: int, more: Sequence[str] = ()) -> RunSpec:
        """The script is told to reach `told` steps, and is stopped after `limit`."""
        args = (*script.args, *with_save_step([*options.args, *more], script.steps))
        view = None if name == "straight" else "resume"
        program = training_program(job, runs.job_env, replace(script, args=args, steps=told), steps=limit, view=view)
        return RunSpec(name=name, world_size=job.world_size, program=program.with_instruments(*instruments))

    half_way, never = script.steps // 2, _OPTIMIZERS * script.steps + 1
    if options.saves_on_the_way():
        require_training(straight := get_training_run(runs, spec("straight", script.steps, script.steps)))
        require_training(half := get_training_run(runs, spec("first half", script.steps, half_way + 1)))
        cut, total = half_way, len(straight.ranks[0].steps)
        limit = total - cut
    else:
        straight = _ended_by_itself(get_training_run(runs, spec("straight", script.steps, never)), script.steps)
        half = _ended_by_itself(get_training_run(runs, spec("first half", half_way, never)), half_way)
        cut, total, limit = len(half.ranks[0].steps), len(straight.ranks[0].steps), never
    if cut >= total:
        raise _does_not_stop(half_way)
    if divergence := first_divergence(straight, half, to_the_end=False):
        return _halves_differ(straight, half, divergence)
    resumed = runs.get(spec("resumed", script.steps, limit, options.resume_args))
    if divergence := first_divergence(straight, resumed, cut, to_the_end=resumed.complete):
        for finding in (findings := _findings(straight, resumed, cut, divergence)):
            yield failed([finding])
        return failed(findings)
    require_complete(resumed)
    if lost_model := lost_untrained_model(straight, resumed, cut):
        return failed([lost_model])
    kept_buckets = job.world_size > 2 and bool(straight.ranks[0][Layout].ddp)
    return passed(
        f"a restart after step {cut} matched an uninterrupted run",
        f"The two runs were compared bit for bit up to step {total}.",
        "The harness kept DistributedDataParallel from reordering its buckets, because a restart resets their order, "
        "and that changes the rounding."
        if kept_buckets
        else "",
        metrics={"steps": total, "stopped_after": cut},
    )


def _ended_by_itself(run: Run, steps: int) -> Run:
    require_training(run)
    if is_stopped(run):
        raise _does_not_stop(steps)
    return run


def _does_not_stop(steps: int) -> Unverified:
    hint = "In `args`, pass {steps} to the script's argument for the total number of optimizer steps."
    return Unverified("does_not_stop", f"the script did not stop when it was told to take {steps} steps", hint)


def _halves_differ(straight: Run, half: Run, divergence: Divergence) -> Judgement:
    message = f"the run that stops half way already differs from the uninterrupted one at step {divergence.step}"
    pairs = zip(straight.ranks[0].steps[: divergence.step], half.ranks[0].steps, strict=False)
    if any(one.learning_rates != other.learning_rates for one, other in pairs):
        hint = (
            "Its learning rate depends on {steps}. Pass {steps} to an argument that only stops the run, or let the "
            "script save at {save_step}."
        )
        return unverified("schedule_follows_steps", message, hint)
    return unverified("not_repeatable", message, "Make `repeatable` pass first.")


def _findings(straight: Run, resumed: Run, cut: int, divergence: Divergence) -> list[Finding]:
    """Returns a finding for each kind of state that the restart lost. They share a message, which names them all.

    Each step up to the divergence is compared with the same step of the uninterrupted run. For example, equal weights
    but another digest of Adam's moments mean that the optimizer's state was lost. Lost weights or a lost loss scale
    make the rest differ too, and so are reported alone.
    """
    lost: dict[str, list[int]] = {kind: [] for kind in LOSSES}
    for one, other in zip(straight.ranks, resumed.ranks, strict=True):
        pairs = zip(one.steps[cut : divergence.step], other.steps, strict=False)
        kinds_here = {kind for before, after in pairs for kind in lost_state(before, after)}
        for kind in kinds_here:
            lost[kind].append(one.rank)
    # A scale that overflows again skips steps, and so shifts all the rest.
    root = next(([kind] for kind in ("weights", "grad_scaler") if lost[kind]), None)
    kinds = root or [kind for kind, ranks in lost.items() if ranks] or ["other_state"]
    ranks = lost[kinds[0]] or divergence.ranks
    where = f" on {wording.ranks(ranks)}" if len(ranks) < len(straight.ranks) else ""
    message = (
        f"restarting after step {cut} lost {wording.listing(LOSSES[kind][0] for kind in kinds)}{where}; "
        f"the run differs from step {divergence.step}, in {wording.listing(divergence.tensors)}"
    )
    hint, tensors = "\n".join(LOSSES[kind][1] for kind in kinds), divergence.tensors
    if lost_weights := _lost_weights(straight, resumed, cut, ranks[0]):
        tensors = lost_weights
        message = f"restarting after step {cut} lost the weights of {wording.listing(tensors)}{where}"
        if (owner := _owner_of(straight, resumed, cut, ranks[0], tensors)) is not None:
            message += f", and loaded rank {owner}'s in their place"
            hint = "These differ by rank, so each rank must save and load its own."
    if not divergence.tensors:
        taken, due = len(resumed.ranks[ranks[0]].steps), len(straight.ranks[ranks[0]].steps) - cut
        kinds, hint = ["step_count"], "Does the checkpoint hold the number of steps that were completed?"
        message = f"restarted after step {cut}, the script took {wording.count(taken, 'step')} where {due} remained"
    finding = Finding(
        code=kinds[0],
        message=message,
        rank=ranks[0] if len(ranks) == 1 else None,
        ranks=ranks,
        step=divergence.step,
        tensor=next(iter(tensors), None),
        hint=hint,
    )
    return [finding.model_copy(update={"code": kind}) for kind in kinds]


def _lost_weights(straight: Run, resumed: Run, cut: int, rank: int) -> list[str]:
    """Returns the weights that differ right after the restart. Those that differ later are only a consequence."""
    if not resumed.ranks[rank].steps or len(straight.ranks[rank].steps) <= cut:
        return []
    saved, loaded = straight.ranks[rank].steps[cut][State].weights, resumed.ranks[rank].steps[0][State].weights
    return [name for name, digest in loaded.items() if saved.get(name, digest) != digest]


def _owner_of(straight: Run, resumed: Run, cut: int, rank: int, names: list[str]) -> int | None:
    """Returns the rank whose saved values of these weights this rank loaded, if there is one."""
    loaded = resumed.ranks[rank].steps[0][State].weights
    saved = {other.rank: other.steps[cut][State].weights for other in straight.ranks if len(other.steps) > cut}
    return next((other for other, held in saved.items() if all(held.get(n) == loaded[n] for n in names)), None)
