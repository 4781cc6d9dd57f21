"""One more run, with short datasets, for scripts whose first epoch outlasts the steps. Most checks judge it too."""

import math
from dataclasses import dataclass, replace
from itertools import zip_longest

from harness import wording
from harness.evidence.run import Run
from harness.evidence.spec import RunSpec
from harness.instruments.counters import LoopFiles, RecordCounters
from harness.instruments.gradients import Gradients
from harness.instruments.phases import Phases
from harness.instruments.short_datasets import ShortenDatasets
from harness.judging.base import Runs
from harness.judging.blame import blame
from harness.judging.extra_runs import explain
from harness.judging.ranks import data_ranks
from harness.judging.training import training_program
from harness.judging.variants import Variant
from harness.scenario.checklist import ALWAYS
from harness.scenario.job import Job

_STEPS_IN_EPOCH = 3
_FEWEST_SAMPLES = 12  # so that two shuffled epochs cannot agree by chance
_STEPS_IF_UNEVEN = 500  # to reach the script's end, where ranks with uneven epochs hang
_STRETCHES = (8, 64, 512)  # by which the epochs are lengthened after a crash
_MOST_STEPS = 1000  # of a run with longer epochs


@dataclass(frozen=True)
class ShortRun:
    plan: Variant
    run: Run
    may_be_harmless: bool = False  # it crashed, and no run could show whether the script's own epochs do


def choose(job: Job, runs: Runs) -> ShortRun | None:
    """The short run that the checks judge. None if none is needed, or the script cannot run on a short dataset.

    Shortening can itself break a correct script: `if step % 100 == 0: loss = ...` has not run when a 3-step epoch
    ends and prints that loss, and a warm-up that is a share of all steps may vanish. So after a crash or a NaN, the
    epochs are lengthened until the trouble goes away, until they are the script's own, or until they take too long.
    """
    main = runs.get(runs.main)
    if not (first := plan(job, main)):
        return None
    found = ShortRun(first, first.get(job, runs))
    if found.run.complete and has_nan(found.run) and not has_nan(main):
        longer = plan(job, main, _STRETCHES[0])
        found = ShortRun(longer, longer.get(job, runs)) if longer else found
    if not _may_follow_from_shortening(found.run):
        return found
    crashed = found
    for stretch in _STRETCHES:
        longer = plan(job, main, stretch, epochs=max(2, _reached(found.run, "epochs")))
        if longer is None or longer.steps > _MOST_STEPS:
            break
        found = ShortRun(longer, longer.get(job, runs))
        if not (longer.shortening and _may_follow_from_shortening(found.run)):
            is_cut_short = found.run.complete and is_stopped(found.run) and found.run.most_steps < longer.steps
            return replace(crashed, may_be_harmless=True) if is_cut_short else found
        if stretch > job.world_size > 1 and _only_the_ranks_crash(job, runs, crashed, found.run):
            return crashed
    if not _reached(found.run, "epoch_ends") and found.run.most_steps < main.most_steps:
        return None  # the main run got past that point, so the shortening is the cause
    return None if _reads_endless_stream(found) else replace(found, may_be_harmless=True)


def plan(job: Job, main: Run, stretch: int = 1, epochs: int = 2) -> Variant | None:
    """Returns the plan for a run with short datasets, or None if the main run has shown all that such a run would.

    One is needed if the script was stopped before its second epoch, or if the ranks' loaders differ in length. An epoch
    is cut to 3 steps, or to 12 samples if that is more, times `stretch`. If stretched epochs come to half of the
    script's own, the plan uses the script's own.
    """
    is_wanted = job.is_script and not job.faults and getattr(job.checks[ALWAYS], "short_epochs", True)
    has_phases = all(rank.steps and rank.has(Phases) for rank in main.ranks)
    if not (is_wanted and is_stopped(main) and main.complete and has_phases):
        return None
    seen = [rank[Phases] for rank in main.ranks]
    loaders = [phases.training for phases in seen if phases.training]
    lengths = [loader.length for loader in loaders if loader.length]
    is_uneven = len(set(lengths)) > 1
    if not loaders or (all(phases.epochs > 1 for phases in seen if phases.training) and not is_uneven):
        return None
    batches_in_step = max(phases.batches for phases in seen) / len(main.ranks[0].steps)
    optimizers = main.optimizers
    accumulated = max(1, max(step.backward_passes for step in main.ranks[0].steps[-optimizers:]))
    accumulated = accumulated if batches_in_step > 0.75 * accumulated else max(1, round(batches_in_step))
    global_batch = (loaders[0].batch_size or 1) * accumulated * len(data_ranks(main))
    steps = stretch * max(_STEPS_IN_EPOCH, math.ceil(_FEWEST_SAMPLES / global_batch))
    least = _STEPS_IF_UNEVEN if is_uneven else 0
    if stretch > 1 and lengths and (whole := math.ceil(max(lengths) / accumulated)) <= 2 * steps:
        steps = max(least, (epochs * (whole + 1) + 1) * optimizers)
        return Variant("whole epochs", "in a run of whole epochs, ", steps, recorders=counter_recorders(main))
    shortening = ShortenDatasets(
        amounts={},
        training_size=min((loader.size for loader in loaders if loader.size and not loader.is_stream), default=None),
        global_batch=global_batch,
        steps=steps,
        stretch=stretch,
        world_size=job.world_size,
        loader_lengths=lengths,
    )
    # The ranks' parts of one dataset lose the same amount, so that their difference stays.
    for built in zip_longest(*(phases.built for phases in seen)):
        if sizes := [loader.size for loader in built if loader and loader.size]:
            amount = shortening.amount(min(sizes), next(loader.batch_size for loader in built if loader))
            shortening.amounts = dict.fromkeys(sizes, amount) | shortening.amounts
    # A dataset that was split by rank beforehand loses less of its epoch for each sample.
    is_split = bool(lengths and loaders[0].size and lengths[0] * (loaders[0].batch_size or 1) > 0.75 * loaders[0].size)
    in_epoch = (steps + 1) * optimizers * (len(data_ranks(main)) if is_split else 1)
    name = "short epochs" if stretch == 1 else f"epochs of {steps} steps"
    steps = max(least, epochs * in_epoch + optimizers)
    return Variant(name, "with shortened datasets, ", steps, shortening, recorders=counter_recorders(main))


def counter_recorders(main: Run) -> tuple[RecordCounters, ...]:
    """Returns the recorder of the counters in the training loop that the main run has found, if it looked for one."""
    files = {path for rank in main.ranks if rank.has(LoopFiles) for path in rank[LoopFiles].paths}
    return (RecordCounters(files=sorted(files)),) if files else ()


def reached(run: Run) -> str:
    """'2 epoch ends, 2 evaluations and no save'."""
    counts = {"epoch end": "epoch_ends", "evaluation": "evaluations", "save": "saves"}
    most = {noun: _reached(run, field) for noun, field in counts.items()}
    return wording.listing(wording.count(number, noun) if number else f"no {noun}" for noun, number in most.items())


def _may_follow_from_shortening(run: Run) -> bool:
    """Whether the shortening itself may have broken this run.

    It may cause an exception, a timeout while waiting for a file, or a rank without any batch. It cannot make
    collectives mismatch. Nor can it cause a name that does not exist, when the script meets that after an epoch's end.
    """
    if run.complete:
        return not all(rank.steps for rank in run.ranks)
    is_crash = blame(run)[0].code in ("rank_raised", "rank_exited", "rank_killed", "timeout")
    is_certain = any(rank.ended and rank.ended.is_unavoidable for rank in run.ranks)
    return is_crash and not (is_certain and _reached(run, "epoch_ends"))


def _reads_endless_stream(short: ShortRun) -> bool:
    """Whether the script takes a stream to be endless, and so has no epochs.

    It does if `next(batches)` raises StopIteration just where the harness ends a loader that has no length. If that
    happens any earlier, the stream has really run out.
    """
    if not (shortening := short.plan.shortening) or shortening.loader_lengths:
        return False
    crashes = [(rank.ended, len(rank.steps)) for rank in short.run.ranks if rank.ended and rank.ended.is_failure]
    return bool(crashes) and all(ended.lacks_item and steps >= shortening.steps for ended, steps in crashes)


def _only_the_ranks_crash(job: Job, runs: Runs, short: ShortRun, longer: Run) -> bool:
    """Whether a crash comes from running on several ranks, and not from the shortening.

    It does if one process gets through the short epochs, while the ranks crash at the same line in those and in longer
    ones. An example is a variable that only rank 0 sets, and that all ranks read at the end of an epoch.
    """
    if short.run.complete or longer.complete or not _reached(short.run, "epoch_ends"):
        return False
    if may_be_killed_by_luck(short.plan, short.run):
        return False
    shortened = short.plan.runs(job, runs)
    program = training_program(shortened.job, runs.job_env, world_size=1, steps=short.plan.steps * job.world_size)
    alone = explain(shortened, RunSpec(name="one process", world_size=1, program=program))
    gets_through = alone is not None and alone.complete and _reached(alone, "epochs") > 1
    return gets_through and blame(longer)[0].location == blame(short.run)[0].location


def may_be_killed_by_luck(plan: Variant, crashed: Run) -> bool:
    """Whether a signal killed a rank after the harness had ended its stream early.

    The stream's threads may then still be reading, as from a mapped file that the script rewrites for the next epoch.
    Which process that kills is luck, so it says nothing if one process gets through.
    """
    return bool(plan.shortening and not plan.shortening.loader_lengths) and blame(crashed)[0].code == "rank_killed"


def _reached(run: Run, field: str) -> int:
    return max((int(getattr(rank[Phases], field)) for rank in run.ranks if rank.has(Phases)), default=0)


def is_stopped(run: Run) -> bool:
    return any(rank.ended and rank.ended.how == "stopped" for rank in run.ranks)


def has_nan(run: Run) -> bool:
    steps = (step for rank in run.ranks for step in rank.steps)
    return any(step[Gradients].nonfinite or not math.isfinite(step.loss or 0) for step in steps)
