"""The restarts after a kill during a save, which only `thorough` adds."""

from collections.abc import Iterator

from harness import wording
from harness.checks.resume.comparison import Comparison
from harness.checks.resume.records import CheckpointFiles, KillDuringSave, Killed, LastState, State
from harness.checks.resume.restarts import Restarter, loads_of, real_steps, saves_of
from harness.evidence.run import RankEvidence, Run
from harness.judging.blame import blame
from harness.judging.extra_runs import unanswered
from harness.results.verdict import Finding

_MOST_KILLS = 12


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
        if problem := _after_kill(killed, restarter.restart(killed, usual.way), second, usual):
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


def _after_kill(killed: Run, restarted: Run, second: int, usual: Comparison) -> str | None:
    """Returns what is wrong, unless all ranks came up with the state of one and the same save."""
    if not all(rank.steps for rank in restarted.ranks):
        why = "" if restarted.complete else f": {blame(restarted, name_the_run=False)[0].message}"
        return f"the restart fails{why}"
    if not loads_of(restarted):
        return "the restart reads no checkpoint, and trains from the start"
    saves = {second, *(one.step for one in saves_of(killed))}
    with_weights, with_optimizer = [], []
    for before, after in zip(killed.ranks, restarted.ranks, strict=True):
        state = real_steps(after)[0][State]
        saved = {step: held for step in saves if (held := _state_after(before, step))}
        own = {step for step, held in saved.items() if held.weights == state.weights}
        # A rank that the kill took with it reports nothing of the last save. What matches no other must be that one.
        unknown = set() if own else saves - saved.keys()
        with_weights.append(own | unknown)
        with_optimizer.append({step for step in own if state.optimizer in saved[step].optimizers} | unknown)
    if not all(with_weights):
        return "the restart comes up with weights from no checkpoint"
    if not set.intersection(*with_weights):
        return "the ranks come up with the weights of different steps"
    if "optimizer_state" not in usual.lost and not set.intersection(*with_optimizer):
        return "the restart comes up with the weights of one step, but not with the optimizer's state of that step"
    return None


def _state_after(rank: RankEvidence, step: int) -> LastState | None:
    if later := [one[State] for one in rank.steps[step:]]:
        first_of_each = {state.optimizer_number: state.optimizer for state in reversed(later)}
        return LastState(weights=later[0].weights, optimizers=list(first_of_each.values()))
    return rank[LastState] if len(rank.steps) == step and rank.has(LastState) else None
