"""One more run, in which the script does within a few steps what it does every N steps, and then comes to its end."""

import math
from dataclasses import dataclass, replace

from harness import wording
from harness.errors import Unverified
from harness.evidence.run import Run
from harness.evidence.spec import RunSpec
from harness.instruments.counters import Counters, SkipAhead, Skipped
from harness.judging import intervals, short_run
from harness.judging.base import Runs
from harness.judging.blame import blame
from harness.judging.extra_runs import explain, unanswered
from harness.judging.intervals import Timetable, Trend
from harness.judging.training import training_program
from harness.judging.variants import Variant
from harness.scenario.job import Job

NAME = "whole run"
_COUNTERS = "counters"
_STEPS_TO_COUNT = 6
_UPDATES_TO_END = 16  # that the last turn of a loop may take
_MOST_REAL_STEPS = 1000  # that are run to see whether a crash also happens without skipping ahead
_PREFIX = "skipping ahead to the script's intervals and its end, "


@dataclass(frozen=True)
class WholeRun:
    timetable: Timetable
    plan: Variant
    endless: Variant  # the same without the ending
    run: Run | None  # None if it could not start
    may_be_harmless: bool = False  # it crashed, and no run could show whether the script does so in its own time
    not_reached: str = ""  # why

    @property
    def is_judged(self) -> bool:
        return self.run is not None and not self.may_be_harmless


def choose(job: Job, runs: Runs) -> WholeRun | None:
    """Returns the run that the checks judge, or None if the script has nothing further to reach.

    Skipping ahead can itself break a correct script, as when it reads the loss of 100 steps ago. So a crash counts only
    if one process gets through the same run, or if the script also crashes when it takes the real steps.
    """
    counted = counted_run(job, runs)
    if counted is None or not (found := _planned(job, runs, *counted)):
        return None
    try:
        run = found.plan.get(job, runs)
    except Unverified as error:
        return replace(found, not_reached=error.message)
    if not all(rank.steps for rank in run.ranks):
        if job.allow_write or job.allow_host:
            return replace(found, not_reached="the script does not start without allow_write and allow_host")
        return replace(found, run=run, may_be_harmless=True)
    found = replace(found, run=run)
    if not _may_follow_from_skipping(run) or _only_the_ranks_crash(job, runs, found.plan, run):
        return found
    return _in_real_steps(job, runs, found, run) or replace(found, may_be_harmless=True)


def counted_run(job: Job, runs: Runs) -> tuple[Variant, Run] | None:
    """Returns the run that shows the script's counters. That is the one with short epochs, where there is one."""
    main = runs.get(runs.main)
    if not is_wanted(main):
        return None
    if short := short_run.choose(job, runs):
        return (short.plan, short.run) if short.run.complete and not short.may_be_harmless else None
    plan = counting(main)
    run = explain(runs, plan.runs(job, runs).main)
    return (plan, run) if run and run.complete else None


def require_counted(job: Job, runs: Runs) -> None:
    """Raises Unverified if the run that was to show the counters failed, unless it may only lack its allowances."""
    failed = (run for run in runs.so_far if run.spec.name == _COUNTERS and not run.complete)
    if (run := next(failed, None)) and not (job.allow_write or job.allow_host):
        raise unanswered(run, "the script's intervals")


def is_wanted(main: Run) -> bool:
    return main.complete and short_run.is_stopped(main) and bool(short_run.counter_recorders(main))


def counting(main: Run) -> Variant:
    """Returns a run of the script as it is, which is just long enough to show its counters."""
    steps = max(
        _STEPS_TO_COUNT * main.optimizers, 0 if main.ranks[0].overview.loader_length is None else main.most_steps
    )
    recorders = short_run.counter_recorders(main)
    return Variant(_COUNTERS, "", steps, recorders=recorders, with_main_recorders=False, is_sealed=True)


def next_runs(job: Job, runs: Runs, counted: Variant, run: Run) -> list[RunSpec]:
    """Returns the run that `choose` will ask for, once this one has shown the counters."""
    found = _planned(job, runs, counted, run) if counted.recorders else None
    return [found.plan.runs(job, runs).main] if found else []


def _planned(job: Job, runs: Runs, counted: Variant, run: Run) -> WholeRun | None:
    main = runs.get(runs.main)
    table = intervals.timetable(run, has_real_epochs=counted.shortening is None, twice=job.thorough)
    if not table.pending or not all(rank.has(Counters) for rank in run.ranks):
        return None
    # The intervals fit into the first epoch, with two steps to spare for comparing a restart.
    needed = table.last_update + 2 if table.moments else 0
    base, last_update = counted, needed + 2
    if shortening := counted.shortening:
        stretch = shortening.stretch * max(1, math.ceil(needed / shortening.steps))
        base = short_run.plan(job, main, stretch) or counted
        last_update = max(needed, base.shortening.steps if base.shortening else 0) + 2
    files = short_run.counter_recorders(main)[0].files
    periodic = list(table.intervals(first_epoch_end=max(needed, 1)))
    ending = list(table.endings(max(needed, 2), last_update))
    steps = max(base.steps, (last_update + 1) * main.optimizers)
    steps += (last_update + _UPDATES_TO_END) * main.optimizers if ending else 0
    endless, whole = (
        Variant(name, _PREFIX, steps, base.shortening, (SkipAhead(files=files, pretences=pretences),), is_sealed=True)
        for name, pretences in (("intervals", periodic), (NAME, [*periodic, *ending]))
    )
    return WholeRun(table, whole, endless, None)


def _may_follow_from_skipping(run: Run) -> bool:
    """Skipping ahead cannot make collectives mismatch, since all ranks skip alike. Nor can it make an import fail."""
    if run.complete or any(rank.ended and rank.ended.is_unavoidable for rank in run.ranks):
        return False
    return blame(run)[0].code in ("rank_raised", "rank_exited", "rank_killed", "timeout")


def _only_the_ranks_crash(job: Job, runs: Runs, plan: Variant, crashed: Run) -> bool:
    if job.world_size == 1 or crashed.outcome != "crashed" or short_run.may_be_killed_by_luck(plan, crashed):
        return False
    varied = plan.runs(job, runs)
    program = training_program(varied.job, runs.job_env, world_size=1, steps=plan.steps * job.world_size)
    alone = explain(varied, RunSpec(name="one process", world_size=1, program=program))
    if alone is None or not alone.complete or short_run.is_stopped(alone):
        return False
    return _sites(alone) >= _sites(crashed)


def _in_real_steps(job: Job, runs: Runs, found: WholeRun, crashed: Run) -> WholeRun | None:
    """Returns a run without skipping that goes past the real step of the crash, if that is affordable."""
    main = runs.get(runs.main)
    update = min(len(rank.steps) for rank in crashed.ranks) // main.optimizers
    real = found.timetable.moments.get(update)
    if real is None and update > found.timetable.last_update and found.plan.shortening is None:
        real = max(intervals.ends(found.timetable.trends), default=None)
    if real is None or (steps := (real + 2) * main.optimizers) > _MOST_REAL_STEPS + 2:
        return None
    plan = Variant("real steps", f"in a run of {steps:,} steps, ", steps, is_sealed=True)
    why = f"skipping ahead broke the script, so it took its first {steps:,} steps instead"
    return replace(found, plan=plan, endless=plan, run=plan.get(job, runs), not_reached=why)


def coverage(whole: WholeRun) -> list[str]:
    """Returns sentences on what the run reached, and on what the script has that it did not."""
    told = _sites(whole.run) if whole.run else set()
    periodic = [one for one in whole.timetable.pending if not one.is_ending]
    periodic.sort(key=lambda one: (one.counts_epochs, one.due()))
    reached = dict.fromkeys(_described(one) for one in periodic if one.counter.site in told)
    missed = dict.fromkeys(_described(one) for one in periodic if _described(one) not in reached)
    has_ended = whole.run is not None and whole.run.complete and not short_run.is_stopped(whole.run)
    (reached if has_ended else missed)["the script's own end"] = None
    too_long = (rank[Skipped].too_long_at for rank in (whole.run.ranks if whole.run else ()) if rank.has(Skipped))
    why = next((f"the work at {where} takes too long" for where in too_long if where), whole.not_reached)
    sentences = []
    if reached and whole.run:
        counts = short_run.reached(whole.run)
        sentences.append(f"Skipping ahead, the ranks reached {wording.listing(reached, 8)}. That run had {counts}.")
    if missed:
        sentences.append(f"They did not reach {wording.listing(missed, 8)}{f', because {why}' if why else ''}.")
    return sentences


def _described(trend: Trend) -> str:
    location = trend.location.rpartition("-packages/")[2]
    if trend.counts_epochs:
        return f"every {trend.counter.bound:,.0f} epochs ({location})"
    steps = trend.counter.bound / trend.rate if trend.is_division else trend.due()[0]
    return f"every {steps:,.0f} steps ({location})"


def _sites(run: Run) -> set[str]:
    return {site for rank in run.ranks if rank.has(Skipped) for site in rank[Skipped].sites}
