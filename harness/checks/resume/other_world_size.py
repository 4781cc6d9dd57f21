"""The restart on fewer ranks, which only `thorough` adds."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from harness import wording
from harness.checks.resume.comparison import Comparison
from harness.checks.resume.losses import LOSSES
from harness.checks.resume.records import State
from harness.checks.resume.restarts import Restarter, first_of_each_optimizer, loads_of, real_steps
from harness.errors import Unverified
from harness.evidence.run import Run
from harness.evidence.training import Step
from harness.instruments.samples import Samples
from harness.judging.blame import blame
from harness.judging.ranks import tensors_of
from harness.results.verdict import Finding

_ROUNDING = 1e-9

# A kind of state was kept (True), was lost as this text says, or could not be compared (None).
_Outcome = bool | str | None
_Sums = dict[tuple[object, ...], list[float]]


def restart_on_fewer_ranks(restarter: Restarter, usual: Comparison) -> Iterator[Finding | str]:
    """Yields the findings, or sentences on what held. Only state that the usual restart keeps is expected back."""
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
    cut = comparison.save.step
    found = {**_compare_tensors(went_on, restarted, cut), "learning_rate": _compare_schedule(went_on, restarted, cut)}
    if not {"data_position", "random_state"} & usual.lost.keys():
        found["data_position"] = _compare_position(restarter, went_on, restarted, cut)
    found = {kind: outcome for kind, outcome in found.items() if kind not in usual.lost}
    if lost := [outcome for outcome in found.values() if isinstance(outcome, str)]:
        yield Finding(
            code="other_world_size",
            message=f"a restart {on} after step {cut} {wording.listing(lost, len(lost))}",
            step=cut + 1,
            location=next((one.location for one in loads_of(restarted) if one.location), None),
            hint="Save what holds for any number of ranks: whole tensors, and a count of samples, not of batches.",
        )
        return
    if found.get("weights", True) is None:
        message = f"restarted {on}, the script trains other tensors than it saved, so they cannot be compared"
        raise Unverified("not_comparable", message, "Build the same model at every world size, or drop --thorough.")
    for outcome, sentence in ((True, f"A restart {on} kept"), (None, f"A restart {on} could not be compared in")):
        if names := [LOSSES[kind][0] for kind in found if found[kind] is outcome]:
            yield f"{sentence} {wording.listing(names, len(names))}."


def _compare_tensors(went_on: Run, restarted: Run, cut: int) -> dict[str, _Outcome]:
    """Tensors are paired by name and size. The others, such as the layers of a pipeline, are added up on each side."""
    before = _sums_of_squares(went_on, [rank.steps[cut:] for rank in went_on.ranks])
    after = _sums_of_squares(restarted, [real_steps(rank) for rank in restarted.ranks])
    pairs = [(before.pop(key), after.pop(key)) for key in before.keys() & after.keys()]
    are_all_paired = bool(pairs) and not (before or after)

    def compare(index: int, what: str) -> _Outcome:
        if not all(math.isclose(one[index], other[index], rel_tol=_ROUNDING) for one, other in pairs):
            return f"loses {what}"
        rest, rest_again = (sum(sums[index] for sums in side.values()) for side in (before, after))
        # Totals that differ may be those of other tensors, so they do not prove a loss.
        return are_all_paired or (before and after and math.isclose(rest, rest_again, rel_tol=_ROUNDING)) or None

    return {kind: compare(index, LOSSES[kind][0]) for index, kind in enumerate(["weights", "optimizer_state"])}


def _sums_of_squares(run: Run, steps: Sequence[Sequence[Step]]) -> _Sums:
    """Returns those of each whole tensor and of its optimizer's state. Of replicas, one may hold all the state."""
    of_shards: dict[tuple[object, ...], dict[object, tuple[float, float]]] = defaultdict(dict)
    for rank, own in zip(run.ranks, steps, strict=True):
        infos, states = tensors_of(rank), [step[State] for step in first_of_each_optimizer(own).values()]
        # If two optimizers hold a tensor, the earlier one saw it as it was saved.
        for name, state in {name: one for one in reversed(states) for name in one.squares}.items():
            sums = state.squares[name]
            if info := infos.get(name):
                # A shard that does not know its place does not know the whole size either. Equal bits mean a replica.
                size, shard = (None, state.weights[name]) if info.opaque else (math.prod(info.shape), info.shard)
                shards = of_shards[name, size]
                shards[shard] = max(sums, shards.get(shard, sums))
    return {key: [sum(part) for part in zip(*shards.values(), strict=True)] for key, shards in of_shards.items()}


def _compare_schedule(went_on: Run, restarted: Run, cut: int) -> _Outcome:
    """A script may scale its learning rate with the world size, or with the root of it."""
    before, after = map(first_of_each_optimizer, (went_on.ranks[0].steps[cut:], real_steps(restarted.ranks[0])))
    share = len(restarted.ranks) / len(went_on.ranks)
    pairs = [(before[number], after[number]) for number in before if number in after]
    rates = [pair for one, other in pairs for pair in zip(one.learning_rates, other.learning_rates, strict=False)]
    scaled = (all(math.isclose(new, old * share**power, rel_tol=1e-6) for old, new in rates) for power in (0, 0.5, 1))
    if rates and any(scaled):
        return True
    goes_back = any(other[State].scheduler_steps < one[State].scheduler_steps for one, other in pairs)
    return "goes back in the schedule" if goes_back else None


def _compare_position(restarter: Restarter, went_on: Run, restarted: Run, cut: int) -> _Outcome:
    """The restart should go on with the samples that the first run trained on next.

    If it has others, it skipped some, provided that the order of the data does not depend on the world size. A fresh
    start on that many ranks shows whether it does.
    """
    trained, due, given = _samples(went_on, 0, cut), _samples(went_on, cut, None), _samples(restarted, 0, 1)
    if not given:
        return None
    if _mostly(given, due):
        return True
    if not trained.isdisjoint(due):
        return None
    if _mostly(given, trained):
        return f"trains again on samples from before the save ({len(given & trained)} of its first {len(given)})"
    fresh = restarter.start_afresh(len(restarted.ranks))
    if given.isdisjoint(trained | due) and _mostly(_samples(fresh, 0, 1), _samples(went_on, 0, 1)):
        return "skips the samples that were due next"
    return None


def _samples(run: Run, start: int, stop: int | None) -> set[int]:
    return {row for rank in run.ranks for step in real_steps(rank)[start:stop] for row in step[Samples].rows}


def _mostly(samples: set[int], among: set[int]) -> bool:
    return len(samples & among) > len(samples) / 2
