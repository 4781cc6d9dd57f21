"""The restarts after a kill during a save, which only `thorough` adds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from harness import wording
from harness.checks.resume.comparison import Comparison
from harness.checks.resume.records import CheckpointFiles, KillDuringSave, Killed, LastState, State
from harness.checks.resume.restarts import (
    Restarter,
    checkpoints_in,
    files_of,
    first_of_each_optimizer,
    loads_of,
    real_steps,
    saves_of,
)
from harness.errors import Unverified
from harness.evidence.run import RankEvidence, Run
from harness.evidence.training import Step
from harness.instruments.samples import Samples
from harness.judging.blame import blame
from harness.judging.extra_runs import unanswered
from harness.results.verdict import Finding

_MOST_KILLS = 12
_AVERAGE = "the averaged weights"


def restart_after_kills(restarter: Restarter, usual: Comparison) -> Iterator[Finding | str]:
    """Kills the first rank that writes, at each write of the script's second save and in the middle of each file."""
    if len(restarter.saves) < 2:
        yield "The script saved only once, so no save was killed."
        return
    if "weights" in usual.lost:
        yield "No save was killed, since even a whole checkpoint does not bring back the weights."
        return
    second = restarter.saves[1]
    whole = restarter.train("two saves", second)
    writes = (
        (rank.rank, [one for one in rank[CheckpointFiles].writes if one.step == second])
        for rank in whole.ranks
        if rank.has(CheckpointFiles)
    )
    rank, own = next(((rank, own) for rank, own in writes if own), (0, []))
    points = [(index, half) for index, one in enumerate(own) for half in (False, True) if one.fills_file or not half][
        1:
    ]
    if not points:
        yield "The harness saw no write to interrupt in the second save, so no save was killed."
        return
    points = points[:: len(points) // _MOST_KILLS + 1]
    for number, (index, in_middle) in enumerate(points, 1):
        kill = KillDuringSave(rank=rank, step=second, write=index, in_middle=in_middle)
        killed = restarter.train(f"kill {number}", second, kill)
        if not (files := killed.ranks[rank].all(Killed)):
            raise unanswered(killed, "what a kill during a save leaves")
        if problem := _after_kill(restarter, usual, whole, killed):
            yield Finding(
                code="torn_checkpoint",
                message=f"if rank {rank} is killed {'in the middle of' if in_middle else 'just before it changes'} "
                f"{files[0].path} in the save after step {second}, {problem}",
                rank=rank,
                step=second,
                location=next((one.location for one in saves_of(whole) if one.step == second), None),
                hint="Write to another name, os.replace it once it is whole, and only then remove the old one.",
            )
            return
    yield f"After {wording.count(len(points), 'kill')} during a save, the script came up from a whole checkpoint."


@dataclass
class _Held:
    """What a rank had at one moment, as digests or values."""

    weights: set[object]
    optimizers: set[object]
    others: dict[str, set[object]]  # by what a message calls them


def _after_kill(restarter: Restarter, usual: Comparison, whole: Run, killed: Run) -> str | None:
    """Returns what is wrong, unless all ranks came up with the state of one and the same save."""
    if not checkpoints_in(files_of(killed)):
        return "no checkpoint is left"
    restarted = restarter.restart(killed, usual.way)
    if not all(rank.steps for rank in restarted.ranks):
        why = "" if restarted.complete else f": {blame(restarted, name_the_run=False)[0].message}"
        return f"the restart fails{why}"
    if not loads_of(restarted):
        return "the restart reads no checkpoint, and trains from the start"
    saves = {restarter.saves[1], *(one.step for one in saves_of(killed))}
    possible = set(saves)
    for went_on, before, after in zip(whole.ranks, killed.ranks, restarted.ranks, strict=True):
        now = _held_before(real_steps(after))
        saved = {step: held for step in saves if (held := _held_after(step, before, went_on))}
        own = {step for step, held in saved.items() if now.weights <= held.weights}
        if not own and not (len(before.steps) > max(saves) or (before.has(LastState) and before[LastState].is_final)):
            raise Unverified(
                "unknown_state",
                f"after a kill during a save, rank {before.rank} comes up with weights that it had after no step",
                "The script may change them between its step and its save. Save right after the step.",
            )
        if not own:
            return "the restart comes up with weights from no checkpoint"
        if not (possible := possible & own):
            return "the ranks come up with the weights of different steps"
        wrong = [_not_from(step, now, saved, _held_before(before.steps), usual) for step in sorted(own)]
        if all(wrong):
            return f"the restart comes up with the weights of one step, but not with {wrong[0]} of that step"
    return None


def _not_from(step: int, now: _Held, saved: dict[int, _Held], initial: _Held, usual: Comparison) -> str | None:
    """Returns the state that does not go with the weights of this save.

    Many scripts restore only part of their state, or save it a step early. So other state than the optimizers' counts
    only if the usual restart brings it back exactly, and is wrong only if it has another save's value.
    """
    own = saved[step]
    if "optimizer_state" not in usual.lost and not now.optimizers <= own.optimizers:
        return "the optimizer's state"
    expected = _held_before(usual.went_on.ranks[0].steps[usual.save.step :]).others
    restored = _held_before(real_steps(usual.restarted.ranks[0])).others
    for what, values in now.others.items():
        of_others = set().union(*(held.others[what] for other, held in saved.items() if other != step))
        only_of_others = of_others - own.others[what] - own.weights - initial.others[what]
        if expected[what] <= restored[what] and values & only_of_others:
            return what
    return None


def _held_before(steps: Sequence[Step]) -> _Held:
    """A model's weights have names only from its optimizer's first step on, so each counts as it was first seen."""
    firsts = list(first_of_each_optimizer(steps).values())
    weights = {name: digest for step in reversed(firsts) for name, digest in step[State].weights.items()}
    others: dict[str, set[object]] = {
        _AVERAGE: set(firsts[0][State].untrained),
        "the schedule": {(firsts[0][State].scheduler_steps, *firsts[0].learning_rates)},
        "the position in the data": {tuple(firsts[0][Samples].rows)},
    }
    return _Held(set(weights.values()), {frozenset(step[State].optimizer.items()) for step in firsts}, others)


def _held_after(step: int, killed: RankEvidence, went_on: RankEvidence) -> _Held | None:
    """Where the kill came before the next step, the run that went on shows what that step would have been given."""
    last = killed[LastState] if killed.has(LastState) else None
    if len(killed.steps) > step:
        held = _held_before(killed.steps[step:])
    elif last and len(killed.steps) == step < len(went_on.steps):
        held = _held_before(went_on.steps[step:])
        held.weights, held.optimizers, held.others[_AVERAGE] = set(last.weights.values()), set(), set(last.untrained)
    else:
        return None
    if last:  # an optimizer that has not stepped since then still has that state
        stepped = first_of_each_optimizer(killed.steps[step:])
        held.optimizers |= {
            frozenset(one.items()) for number, one in enumerate(last.optimizers) if number not in stepped
        }
    return held
