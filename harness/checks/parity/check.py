"""`parity`: N ranks compute what one process computes on the same global batch.

The ranks run as written, and record. Copies of the script then replay one rank each, and their gradients are averaged.
Where that settles nothing, as for a loss that spans ranks, one process trains on the ranks' joined batches.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from pydantic import ByteSize, Field

from harness import wording
from harness.checks.parity import causes, findings, limits, trial
from harness.checks.parity.conclusion import Conclusion, conclude
from harness.checks.parity.records import RecordMicroBatches
from harness.errors import Unverified
from harness.evidence.instruments import Recorder
from harness.evidence.spec import JobEnv, RunSpec
from harness.instruments.layout import Layout
from harness.instruments.replay import RecordForReplay, Replayed
from harness.instruments.samples import Samples
from harness.instruments.switches import ShareTargets
from harness.instruments.weights import Weights
from harness.judging import known_answers, replay
from harness.judging.base import Definition, Judgement, Judging, Runs, failed, passed, skipped, unverified_from
from harness.judging.extra_runs import explain
from harness.judging.known_answers import ComputeOptions
from harness.judging.ranks import group_ranks_by, minority, stages_of, tensors_of, undeclared_model_parallelism
from harness.judging.split import Split, find_split
from harness.judging.training import ONE_PROCESS_HINT, get_training_run, require_training, training_program
from harness.results.verdict import ChartSpec, Finding
from harness.scenario.job import Job
from harness.scenario.options import Options

_OF_A_FAILED_RUN = ("anchored_run_failed", "extra_run_failed", "no_reference", "no_scratch_space")
_MOST_BYTES_IN_FULL = 512 << 20


class ParityOptions(Options):
    max_scratch: ByteSize | None = Field(
        None, gt=0, description="The most that a recording may take on a node, as in 20GiB (half of the free space)."
    )


def recorders(job: Job, options: ParityOptions, job_env: JobEnv) -> Iterator[Recorder]:
    if job.world_size > 1:
        yield from (*trial.RECORDERS, RecordMicroBatches())
        # Recording would disturb the timing of a GPU's steps, and the memory that `compare` measures.
        if job_env.device == "cpu" and "compare" not in job.checks:
            # Two numbers add up alike in either order, so the copies of two ranks usually get the ranks' very bits.
            checksums_above = _MOST_BYTES_IN_FULL if job.is_script and job.world_size == 2 else None
            yield RecordForReplay(
                folder=replay.SHARED_FOLDER, max_bytes=options.max_scratch, checksums_above=checksums_above
            )


def next_runs(job: Job, options: ParityOptions, runs: Runs) -> Iterator[RunSpec]:
    if job.world_size == 1 or not job.is_script or runs.job_env.device == "cuda":
        return
    spec = replay.recording_spec(job, runs, recorders=trial.RECORDERS, max_bytes=options.max_scratch)
    if spec != runs.main:
        yield spec
    elif (recording := trial.record(job, runs, options.max_scratch)).steps and not recording.has_stages:
        yield recording.replay_spec("copies", how=trial.on_copies(recording))


def judge(job: Job, options: ParityOptions, runs: Runs) -> Judging:
    """Yields each failure that the comparison finds, and returns its last judgement.

    A comparison ends at its first failure. If the user accepts that failure, the comparison is made again with its code
    ignored, so that the accepted failure cannot hide a later one.
    """
    reported: tuple[tuple[str, str], ...] = ()
    while (judgement := _compare(replace(job, accept=reported), options, runs)).status == "fail":
        yield judgement
        reported = (*reported, ("parity", judgement.findings[0].code))
    return judgement


def _compare(job: Job, options: ParityOptions, runs: Runs) -> Judgement:
    try:
        return _compare_recording(job, options, runs)
    except trial.NeedsAllTensors:
        return _compare_recording(job, options, runs)


def _compare_recording(job: Job, options: ParityOptions, runs: Runs) -> Judgement:
    if job.world_size == 1:
        return skipped("one_rank", "a single rank needs no comparison with one process")
    main = get_training_run(runs, runs.main)
    require_training(main)
    if any(info.opaque for info in tensors_of(main.ranks[0]).values()):
        message = "the parameters are sharded in a way that does not say which part a rank holds"
        raise Unverified(
            "unknown_sharding", message, "Remove the check `parity`, or add --accept parity:unknown_sharding."
        )
    if main.ranks[0][Layout].averaged_after is not None and not main.ranks[0][Layout].ddp:
        message = (
            "the ranks train apart and average their weights now and then, which one process is not meant to match"
        )
        raise Unverified("local_sgd", message, "Leave `parity` out, or add --accept parity:local_sgd.")
    if (split := find_split(job, runs, main)).parts:
        return _verdict(_of_parts(job, runs, split, options))
    same_samples = len({tuple(rank.steps[0][Samples].rows) for rank in main.ranks[:2]}) == 1
    if same_samples and not split and (model_parallel := undeclared_model_parallelism(job, main)):
        raise model_parallel
    if (finding := findings.of_micro_batches(main)) and ("parity", finding.code) not in job.accept:
        return failed([finding])
    recording = trial.record(job, runs, options.max_scratch)
    if not job.is_script:  # it draws no noise, and one process's own batches test its sampler too
        found = conclude(trial.replay_joined(recording, options.max_scratch, feed=False))
        found.failure = found.failure and _with_wrong_device(job, runs, found.failure)
        return _verdict(found)
    if recording.has_stages:
        return _verdict(_of_pipeline(recording, options))
    copies = _on_copies(recording, options)
    if not _needs_joined(copies):
        return _verdict(copies)
    try:
        joined = conclude(trial.replay_joined(recording, options.max_scratch, feed=copies.trial.repeats == 1))
    except Unverified as error:
        joined = Conclusion(copies.trial, [], copies.base, unverified=error)
    may_take_targets, found = _may_take_targets(copies), _choose_conclusion(copies, joined)
    if found.unverified and may_take_targets:
        with_targets = _on_copies(trial.record(job, runs, options.max_scratch, ShareTargets()), options)
        found = found if with_targets.unverified else with_targets
    if (outcome := found.failure or found.unverified) and (sentence := _differing_operator(copies)):
        outcome.hint = "\n".join(filter(None, [outcome.hint, sentence]))
    return _verdict(found)


def _may_take_targets(copies: Conclusion) -> bool:
    """Whether the copies failed for lack of targets that each rank makes by itself, as in a rollout.

    Giving a copy its rank's targets hides how they were made. So it is not done where a loader supplies the data, nor
    where the ranks communicate outside the backward pass and the update, as they do to whiten advantages together.
    """
    ranks = copies.trial.ranks.ranks
    return (
        bool(copies.unverified and copies.unverified.reason == "not_reproduced")
        and not any(step[Samples].batches for rank in ranks for step in rank.steps)
        and not any(rank[Layout].collectives_in_forward or rank[Layout].communicates_between_steps for rank in ranks)
    )


def _of_parts(job: Job, runs: Runs, split: Split, options: ParityOptions) -> Conclusion:
    """Returns the comparison of a model that is split by hand with one process that is given its parts, joined.

    The parts are first put end to end. If the loss then differs, fused layers are tried with each matrix split by
    itself.
    """
    if not split.is_confirmed:
        message = "the ranks hold parts of one model, and the script does not train as one process"
        raise Unverified("no_reference", message, ONE_PROCESS_HINT)
    recording = trial.record(job, runs, options.max_scratch, split=split)
    first = conclude(trial.replay_joined(recording, options.max_scratch, feed=True))
    for counts in ((2, 3), (3,), (2,)) if first.unverified and first.unverified.reason == "other_loss" else ():
        if fused := {name: count for name, count in split.fused.items() if count in counts}:
            found = conclude(trial.replay_joined(recording, options.max_scratch, feed=True, fused=fused))
            if not (found.unverified and found.unverified.reason == "other_loss"):
                return found
    return first


def _of_pipeline(recording: trial.Recording, options: ParityOptions) -> Conclusion:
    """Returns the comparison of a pipeline with one process that holds the whole model.

    Copies are no use here: run with a world size of 1, the script builds all stages and not just one.
    """
    holders = Counter(
        name for stage in {stages_of(r): r for r in recording.run.ranks}.values() for name in tensors_of(stage)
    )
    if shared := [name for name, count in holders.items() if count > 1]:
        message = f"several stages of the pipeline have a parameter named {shared[0]}"
        hint = "Keep the whole model's parameter names in each stage, for example by deleting the other layers."
        raise Unverified("other_tensors", message, hint)
    joined = conclude(trial.replay_joined(recording, options.max_scratch, feed=True))
    if _averages_sums(joined, joined.trial) and joined.may_sum:
        joined.failure, joined.unverified = None, _summed_loss(None)
    return joined


def _averages_sums(joined: Conclusion, of: trial.Trial) -> bool:
    """Whether the ranks' gradient is 1/N of the joined batch's, in a script that fixes the per-rank batch.

    That is what DDP gives for a loss with reduction="sum": each of 4 ranks sums over its own samples, and their average
    is 1/4 of the sum over all samples. Without a fixed global batch, that scale may be the author's choice.
    """
    return bool(joined.mismatch and causes.is_scaled_by(joined.mismatch, 1 / of.shares) and not of.fixes_global_batch)


def _on_copies(recording: trial.Recording, options: ParityOptions) -> Conclusion:
    """Returns the comparison with copies, repeated in full precision if autocast's rounding may explain its error."""
    copies = conclude(trial.replay_on_copies(recording), rounds_alike=bool(recording.autocast))
    # A copy computes with its rank's shapes, so autocast rounds alike in both.
    # But where its loss is scaled otherwise, 16-bit rounding differs, and is as large as a real fault.
    first = next((step for step in copies.steps if step.mismatches), None)
    is_noisy = copies.unverified is not None and copies.unverified.reason == "too_noisy"
    if recording.autocast and (is_noisy or (first and first.error < 10 * limits.BY_DTYPE[recording.autocast])):
        again = trial.in_full_precision(recording, options.max_scratch)
        return conclude(trial.replay_on_copies(again))
    return copies


def _needs_joined(copies: Conclusion) -> bool:
    """Whether the comparison with copies leaves a question that one process on the joined batch can answer.

    - The copies were not comparable, as when the loss gathers other ranks' samples. Some reasons, such as other
      parameter names, would stop the joined comparison too, and so do not count.
    - The copies failed, but the ranks may be right: their gradient is exactly N times the copies', as it should be for
      a summed loss, or the harness itself reweighted the copies' loss terms.
    - The copies matched, but they would share the ranks' mistake. For example, a contrastive loss over a rank's own
      batch matches its copy, and still differs from the loss over the global batch.
    """
    if copies.unverified:
        return copies.unverified.reason not in (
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


def _choose_conclusion(copies: Conclusion, joined: Conclusion) -> Conclusion:
    """Returns the conclusion that decides the check, out of the two comparisons. It may amend that conclusion.

    A script is right if its ranks match either reference, so one match is normally enough to pass. A comparison can
    fail the ranks only if it was comparable, which means that its process did the same work as they did.

    - The joined batch matches: the ranks pass. For example, no copy can reproduce a loss that gathers other ranks'
      features, but one process on the joined batch can.
    - Only the copies match: a failure on the joined batch counts, unless the form of the loss explains it. A loss that
      pools a rank's own samples gets a warning instead, and so does a sum that the ranks average. One step that
      matches on the joined batch is enough to show that a sum is scaled rightly.
    - The copies fail: that failure counts, unless the joined batch matches in that step and fails in a later one, or
      the ranks may be right to sum their gradients and the joined batch could not show it.
    - The copies were not comparable: the joined batch decides. If it was not comparable either, the check is
      unverified, and gives both reasons.
    """
    # In 16 bits, the joined batch rounds so differently that a match there says nothing against the copies' finding.
    if joined.matches and not (copies.mismatch and copies.mismatch.error <= joined.base.value):
        return copies if copies.matches else joined
    shares, is_global = copies.trial.shares, copies.trial.fixes_global_batch
    averages_sums = _averages_sums(joined, copies.trial)
    if copies.matches:
        pools = copies.pools_samples or joined.mixes_samples
        if joined.mismatch and pools and not (joined.mismatch.scale or copies.other_targets):
            copies.warnings.append(findings.of_own_batch(joined.mismatch))
        elif joined.failure and not (averages_sums and copies.may_sum):
            return joined
        elif joined.mismatch and averages_sums:
            copies.warnings.append(findings.of_averaged_sums(joined.mismatch, shares))
        elif joined.unverified and copies.may_sum and is_global and not (copies.hides_counts or joined.has_match):
            copies.unverified = _summed_loss(joined.unverified)
        elif joined.unverified and joined.unverified.reason in _OF_A_FAILED_RUN:
            copies.unverified = joined.unverified
        return copies
    if copies.failure:
        matched = [step.number for step in joined.steps if not step.mismatches]
        if (
            joined.failure
            and copies.failure.step in matched
            and (joined.failure.step or 0) > (copies.failure.step or 0)
        ):
            return joined
        if joined.unverified and copies.mismatch and causes.is_scaled_by(copies.mismatch, shares) and copies.may_sum:
            copies.failure, copies.unverified = None, _summed_loss(joined.unverified)
        return copies
    if joined.mismatch and (joined.pools_samples or joined.mixes_samples) and not copies.trial.reference.complete:
        return copies  # only a complete run of the copies could show that pooling a rank's own batch is meant
    if averages_sums and joined.may_sum:
        joined.failure, joined.unverified = None, _summed_loss(None)
    elif joined.unverified and copies.unverified and copies.unverified.reason != joined.unverified.reason:
        first, second = copies.unverified, joined.unverified
        message = f"{first.message}; and when the ranks' batches are joined into one, {second.message}"
        hint = "\n".join(filter(None, [first.hint, second.hint]))
        reason = second.reason if first.reason == "not_reproduced" else first.reason
        copies.unverified = Unverified(reason, message, hint, first.retry or second.retry)
        return copies
    return joined


def _summed_loss(of_joined: Unverified | None) -> Unverified:
    joined = f"; when the ranks' batches are joined into one, {of_joined.message}" if of_joined else ""
    return Unverified(
        "summed_loss",
        f"the loss may be a sum over samples, so it is unclear whether the ranks should sum or average it{joined}",
        "Take the mean over the batch, or divide by the length of the batch itself.",
    )


def _verdict(found: Conclusion) -> Judgement:
    if found.failure:
        return failed([found.failure, *found.warnings], **found.details)
    if found.unverified:
        return unverified_from(found.unverified, **found.details)
    return passed(*found.coverage(), findings=found.warnings, **found.details)


def _differing_operator(copies: Conclusion) -> str | None:
    """Returns a sentence that names the first operator at which a copy's forward pass differs from its rank's.

    Both runs are repeated up to the first step that a copy could not reproduce, with their operators traced.
    """
    steps = (step for step in copies.steps if step.not_comparable and step.not_comparable.reason == "not_reproduced")
    if (number := next((step.number for step in steps if step.mismatches), None)) is None:
        return None
    found = copies.trial.recording.differing_operator(number, lambda again: trial.replay_on_copies(again).reference)
    return f"Between rank {found[0]} and its replay in one process, {found[1]}." if found else None


def _with_wrong_device(job: Job, runs: Runs, finding: Finding) -> Finding:
    """Returns the finding, with the ranks added whose device computes wrong values, if any can be identified.

    A built-in workload is known to be right, so its failure points to the backend or the hardware.
    """
    if job.step_faults:
        return finding
    ranks, evidence = _by_known_answers(job, runs)
    if not ranks:
        ranks, evidence = _by_training_alone(job, runs)
    if not ranks:
        return finding
    compute = "computes" if len(ranks) == 1 else "compute"
    return finding.model_copy(
        update={
            "message": f"{finding.message}; {wording.ranks(ranks)} {compute} wrong values",
            "rank": ranks[0] if len(ranks) == 1 else None,
            "ranks": ranks,
            "hint": evidence,
        }
    )


def _by_known_answers(job: Job, runs: Runs) -> tuple[list[int], str]:
    """Returns the ranks that get the known answers of the check `compute` wrong, and the evidence as a hint."""
    options = ComputeOptions.model_validate(job.checks.get("compute", {}))
    run = explain(runs, known_answers.spec(job, options, runs.job_env))
    named = [one for one in (known_answers.wrong_results(run) if run else ()) if one.rank is not None]
    if not named:
        return [], ""
    return sorted(one.rank or 0 for one in named), f"In the check `compute`, {named[0].message}.\n{named[0].hint}"


def _by_training_alone(job: Job, runs: Runs) -> tuple[list[int], str]:
    """Returns the ranks whose weights differ from the majority's when each trains alone, and the evidence as a hint.

    This finds a fault that only the workload's own kernels meet. Every rank trains on the same samples, so devices of
    one model must agree bit for bit: if ranks 0, 1 and 3 agree and rank 2 does not, rank 2 is named. A majority takes
    three ranks, and on GPUs it takes deterministic kernels.
    """
    if job.world_size < 3 or (runs.job_env.device == "cuda" and job.determinism.mode != "strict"):
        return [], ""
    program = training_program(job, runs.job_env, world_size=1)
    spec = RunSpec(
        name="each rank alone", world_size=job.world_size, program=program, counts_for_liveness=False, copies=True
    )
    run = explain(runs, spec)
    by_model = defaultdict(list)
    for rank in run.ranks if run and run.complete else ():
        weights = repr([step[Weights].parameters for step in rank.steps])
        by_model[rank.environment["device_name"], rank.environment["threads"]].append((rank.rank, weights))
    odd = sorted(rank for votes in by_model.values() for rank in minority(group_ranks_by(votes)))
    return odd, "Each rank also trained alone on the same samples, and all the other ranks agreed bit for bit."


CHECK = Definition(
    "parity",
    ParityOptions,
    judge,
    recorders,
    claim="the ranks compute what one process computes",
    position=80,
    next_runs=next_runs,
    default_for=("script", "built_in"),
    also_judges=("short epochs", "whole run"),
    repeats_runs=True,
    chart=ChartSpec(
        kind="limit",
        title="Gradient error against one process",
        unit="relative error",
        labels={"error": "error", "limit": "limit"},
    ),
)
