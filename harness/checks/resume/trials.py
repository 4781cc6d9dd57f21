"""The restarts that only `thorough` adds: at another world size, and after a kill during a save."""

import math
from collections import defaultdict
from collections.abc import Iterator

from harness import wording
from harness.checks.resume.comparison import Comparison
from harness.checks.resume.records import CheckpointFiles, KillDuringSave, Killed, LastWeights, State
from harness.checks.resume.restarts import Restarter, loads_of, real_steps, saves_of
from harness.evidence.run import Run
from harness.instruments.samples import Samples
from harness.judging.blame import blame
from harness.judging.extra_runs import unanswered
from harness.judging.ranks import tensors_of
from harness.results.verdict import Finding

_MOST_KILLS = 12
_ROUNDING = 1e-9


def other_world_size(restarter: Restarter, usual: Comparison) -> Iterator[Finding | str]:
    """Yields the findings, or a sentence on what held. Only state that the usual restart keeps is expected back."""
    job = restarter.job
    size = job.world_size // 2
    if not size or job.asked_world_size or (size > 1 and size % job.model_parallel_size):
        yield "This job cannot restart at another world size."
        return
    went_on = restarter.train("a save for fewer ranks", restarter.saves[0])
    restarted, on = restarter.restart(went_on, usual.way, size), f"on {wording.count(size, 'rank')}"
    comparison = Comparison(went_on, restarted, usual.way)
    if not (loads_of(restarted) and all(rank.steps for rank in restarted.ranks) and comparison.is_possible):
        crash = None if restarted.complete else blame(restarted, name_the_run=False)[0]
        yield Finding(
            code="fixed_to_world_size",
            severity="warning",
            message=f"the script does not resume {on}{f': {crash.message}' if crash else ''}",
            location=crash.location if crash else None,
            hint="To change the number of ranks later, save whole tensors or use torch.distributed.checkpoint.",
        )
        return
    cut, already_lost = comparison.save.step, usual.lost()
    lost = {kind: what for kind, what in _lost_at_other_size(went_on, restarted, cut) if kind not in already_lost}
    if lost:
        yield Finding(
            code="other_world_size",
            message=f"a restart {on} after step {cut} {wording.listing(lost.values())}",
            step=cut + 1,
            location=next((one.location for one in loads_of(restarted) if one.location), None),
            hint="Save what holds for any number of ranks: whole tensors, and a count of samples, not of batches.",
        )
    else:
        yield f"A restart {on} kept the same state."


def _lost_at_other_size(went_on: Run, restarted: Run, cut: int) -> Iterator[tuple[str, str]]:
    before, after = _squares(went_on, cut), _squares(restarted, None)
    for index, (kind, what) in enumerate([("weights", "the weights"), ("optimizer_state", "the optimizer's state")]):
        pairs = ((one[index], after[key][index]) for key, one in before.items() if key in after)
        if not all(math.isclose(one, other, rel_tol=_ROUNDING) for one, other in pairs):
            yield kind, f"loses {what}"
    first, again = went_on.ranks[0].steps[cut], real_steps(restarted.ranks[0])[0]
    share = len(restarted.ranks) / len(went_on.ranks)
    rates = list(zip(first.learning_rates, again.learning_rates, strict=False))
    # A script may scale its learning rate with the world size, or with the root of it.
    scaled = any(
        all(math.isclose(new, old * share**power, rel_tol=1e-6) for old, new in rates) for power in (0, 0.5, 1)
    )
    if not scaled and again[State].scheduler_steps < first[State].scheduler_steps:
        yield "learning_rate", "goes back in the schedule"
    trained = {row for rank in went_on.ranks for step in rank.steps[:cut] for row in step[Samples].rows}
    due = {row for rank in went_on.ranks for step in rank.steps[cut:] for row in step[Samples].rows}
    given = [row for rank in restarted.ranks for row in real_steps(rank)[0][Samples].rows]
    if given and trained.isdisjoint(due) and (repeats := sum(row in trained for row in given)) > len(given) / 2:
        yield "data_position", f"trains again on samples from before the save ({repeats} of its first {len(given)})"


def _squares(run: Run, cut: int | None) -> dict[tuple[object, ...], list[float]]:
    """Returns the two sums for each whole tensor, by name and shape. Of replicas, one may hold all the state."""
    of_shards: dict[tuple[object, ...], dict[str, tuple[float, float]]] = defaultdict(dict)
    for rank in run.ranks:
        infos, step = tensors_of(rank), real_steps(rank)[0] if cut is None else rank.steps[cut]
        for name, sums in step[State].squares.items():
            if (info := infos.get(name)) and not info.opaque:
                shards = of_shards[name, tuple(info.shape)]
                shards[info.shard] = max(sums, shards.get(info.shard, sums))
    return {key: [sum(part) for part in zip(*shards.values(), strict=True)] for key, shards in of_shards.items()}


def kills(restarter: Restarter, usual: Comparison) -> Iterator[Finding | str]:
    """Kills the first rank that writes, at each write of the script's second save and in the middle of each file."""
    if len(restarter.saves) < 2:
        yield "The script saved only once, so no save was killed."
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
        if problem := _after_kill(killed, restarter.restart(killed, usual.way), usual):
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


def _after_kill(killed: Run, restarted: Run, usual: Comparison) -> str | None:
    if not all(rank.steps for rank in restarted.ranks):
        why = "" if restarted.complete else f": {blame(restarted, name_the_run=False)[0].message}"
        return f"the restart fails{why}"
    lost, steps, state = usual.lost(), killed.ranks[0].steps, real_steps(restarted.ranks[0])[0][State]
    if "weights" in lost:
        return None
    matching = [step for step in steps[1:] if step[State].weights == state.weights]
    if not matching and state.weights != killed.ranks[0][LastWeights].weights:
        return "the restart comes up with weights from no checkpoint"
    if "optimizer_state" not in lost:
        own = [step for step in steps if step[State].optimizer == state.optimizer and state.optimizer]
        if own and not any(step in own for step in matching):
            return "the restart comes up with the weights of one step and the optimizer's state of another"
    return None
