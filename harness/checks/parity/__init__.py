"""`parity`: N ranks compute what one process computes on the same global batch.

The ranks run as written, and record. Copies of the script then replay one rank each, and their gradients are averaged.
Where that settles nothing, as for a loss that spans ranks, one process trains on the ranks' joined batches.
"""

from collections import Counter
from collections.abc import Iterator

from pydantic import ByteSize, Field

from harness.checks.base import Definition, Judgement, Runs, failed, passed, skipped, undecided
from harness.checks.parity import causes, findings, limits, trial
from harness.checks.parity.conclusion import Conclusion, conclude
from harness.checks.parity.devices import with_wrong_device
from harness.checks.parity.operators import differing_operator
from harness.checks.training import observe, require_training, stages_of, tensors_of, undeclared_model_parallelism
from harness.errors import Unverified
from harness.evidence.instruments import Recorder, RecordForReplay, RecordMicroBatches
from harness.evidence.replay import Replayed
from harness.evidence.spec import Setting
from harness.evidence.training import Samples
from harness.scenario.job import Job
from harness.scenario.options import Options


class ParityOptions(Options):
    max_scratch: ByteSize | None = Field(
        None, gt=0, description="The most that a recording may take on a node, as in 20GiB (half of the free space)."
    )


def recorders(job: Job, options: ParityOptions, setting: Setting) -> Iterator[Recorder]:
    if job.world_size > 1:
        yield from (*trial.RECORDERS, RecordMicroBatches())
        # Recording would disturb the timing of a GPU's steps, and the memory that `compare` measures.
        if setting.device == "cpu" and "compare" not in job.checks:
            yield RecordForReplay(folder=trial.SHARED_FOLDER, max_bytes=options.max_scratch)


def judge(job: Job, options: ParityOptions, runs: Runs) -> Judgement:
    if job.world_size == 1:
        return skipped("one_rank", "one rank is its own reference")
    main = observe(runs, runs.main)
    require_training(main)
    if any(info.opaque for info in tensors_of(main.ranks[0]).values()):
        message = "the parameters are sharded in a way that does not say which part a rank holds"
        raise Unverified("unknown_sharding", message, "Leave parity out, or accept this reason.")
    same_samples = len({tuple(rank.steps[0][Samples].rows) for rank in main.ranks[:2]}) == 1
    if same_samples and (doubt := undeclared_model_parallelism(job, main)):
        raise doubt
    if finding := findings.of_micro_batches(main):
        return failed([finding])
    recording = trial.record(job, runs, options.max_scratch)
    if not job.is_script:  # it draws no noise, and one process's own batches test its sampler too
        found = conclude(trial.replay_joined(recording, options.max_scratch, feed=False))
        found.failure = found.failure and with_wrong_device(job, runs, found.failure)
        return _verdict(found)
    if recording.has_stages:
        return _verdict(_of_pipeline(recording, options))
    copies = _on_copies(recording, options)
    if not _needs_joined(copies):
        return _verdict(copies)
    try:
        joined = conclude(trial.replay_joined(recording, options.max_scratch, feed=copies.trial.repeats == 1))
    except Unverified as obstacle:
        joined = Conclusion(copies.trial, [], copies.base, obstacle=obstacle)
    found = _weigh_up(copies, joined)
    if (outcome := found.failure or found.obstacle) and (sentence := differing_operator(copies, options.max_scratch)):
        outcome.hint = "\n".join(filter(None, [outcome.hint, sentence]))
    return _verdict(found)


def _of_pipeline(recording: trial.Recording, options: ParityOptions) -> Conclusion:
    """No copy of the script can be one stage, so one process holds the whole model."""
    holders = Counter(
        name for stage in {stages_of(r): r for r in recording.run.ranks}.values() for name in tensors_of(stage)
    )
    if shared := [name for name, count in holders.items() if count > 1]:
        message = f"several stages of the pipeline have a parameter named {shared[0]}"
        hint = "Cut the stages out of the whole model so that they keep its names, as deleting its other layers does."
        raise Unverified("other_tensors", message, hint)
    joined = conclude(trial.replay_joined(recording, options.max_scratch, feed=True))
    if _averages_sums(joined, joined.trial) and joined.may_sum:
        joined.failure, joined.obstacle = None, _summed_loss(None)
    return joined


def _averages_sums(joined: Conclusion, of: trial.Trial) -> bool:
    """With a fixed per-rank batch, averaging the ranks' sums is a choice of scale."""
    return bool(joined.mismatch and causes.is_scaled_by(joined.mismatch, 1 / of.shares) and not of.fixes_global_batch)


def _on_copies(recording: trial.Recording, options: ParityOptions) -> Conclusion:
    copies = conclude(trial.replay_on_copies(recording), rounds_alike=bool(recording.autocast))
    # A copy computes with its rank's shapes, so autocast rounds alike in both.
    # But where its loss is scaled otherwise, 16-bit rounding differs, and is as large as a real fault.
    first = next((step for step in copies.steps if step.mismatches), None)
    is_noisy = copies.obstacle is not None and copies.obstacle.reason == "too_noisy"
    if recording.autocast and (is_noisy or (first and first.error < 10 * limits.BY_DTYPE[recording.autocast])):
        again = trial.in_full_precision(recording, options.max_scratch)
        return conclude(trial.replay_on_copies(again))
    return copies


def _needs_joined(copies: Conclusion) -> bool:
    if copies.obstacle:
        return copies.obstacle.reason not in (
            "other_tensors",
            "reference_not_finite",
            "several_evaluations",
            "too_noisy",
        )
    if copies.failure:
        step = copies.mismatch
        return step is not None and (causes.is_scaled_by(step, copies.trial.shares) or causes.is_reweighted(step))
    was_fed = any(reference[Replayed].was_fed for reference in copies.steps[0].references)
    can_join = copies.trial.repeats == 1 and (was_fed or copies.trial.fixes_global_batch)
    return can_join and (copies.may_sum or copies.pools_samples or copies.hides_counts or copies.other_targets)


def _weigh_up(copies: Conclusion, joined: Conclusion) -> Conclusion:
    """Either may pass the ranks, and only one that was comparable may fail them."""
    if joined.matches:
        return copies if copies.matches else joined
    shares, is_global = copies.trial.shares, copies.trial.fixes_global_batch
    averages_sums = _averages_sums(joined, copies.trial)
    if copies.matches:
        if joined.mismatch and copies.pools_samples and not (joined.mismatch.scale or copies.other_targets):
            copies.warnings.append(findings.of_own_batch(joined.mismatch))
        elif joined.failure and not (averages_sums and copies.may_sum):
            return joined
        elif joined.obstacle and copies.may_sum and is_global and not copies.hides_counts:
            copies.obstacle = _summed_loss(joined.obstacle)
        return copies
    if copies.failure:
        matched = [step.number for step in joined.steps if not step.mismatches]
        if (
            joined.failure
            and copies.failure.step in matched
            and (joined.failure.step or 0) > (copies.failure.step or 0)
        ):
            return joined
        if joined.obstacle and copies.mismatch and causes.is_scaled_by(copies.mismatch, shares) and copies.may_sum:
            copies.failure, copies.obstacle = None, _summed_loss(joined.obstacle)
        return copies
    if averages_sums and joined.may_sum:
        joined.failure, joined.obstacle = None, _summed_loss(None)
    elif joined.obstacle and copies.obstacle and copies.obstacle.reason != joined.obstacle.reason:
        first, second = copies.obstacle, joined.obstacle
        message = f"{first.message}; and on the ranks' joined batch, {second.message}"
        hint = "\n".join(filter(None, [first.hint, second.hint]))
        reason = second.reason if first.reason == "not_reproduced" else first.reason
        copies.obstacle = Unverified(reason, message, hint, first.retry or second.retry)
        return copies
    return joined


def _summed_loss(obstacle: Unverified | None) -> Unverified:
    joined = f"; on the ranks' joined batch, {obstacle.message}" if obstacle else ""
    return Unverified(
        "summed_loss",
        f"the loss may be a sum over samples, so whether the ranks should sum or average it is unknown{joined}",
        "Take the mean over the batch, or divide by the length of the batch itself.",
    )


def _verdict(found: Conclusion) -> Judgement:
    if found.failure:
        return failed([found.failure, *found.warnings], **found.details)
    if found.obstacle:
        return undecided(found.obstacle, **found.details)
    unseen = "; the counts inside its loss could not be seen" * (found.hides_counts and not found.trial.is_joined)
    return passed(found.coverage() + unseen, findings=found.warnings, **found.details)


CHECK = Definition("parity", ParityOptions, judge, recorders)
