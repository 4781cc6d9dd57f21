"""Turns the ranks' comparisons into one error for each step."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from harness import wording
from harness.checks.parity import comparable
from harness.checks.parity.trial import Trial
from harness.checks.training import data_ranks, tensors_of
from harness.errors import Unverified
from harness.evidence.training import Comparison, Difference, Step, TensorInfo

_SHARE_OF_ALL = 0.01  # of the whole gradient's norm, added to each tensor's so that tiny ones raise no alarm
_EPSILON = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
_CLIPPING_TOLERANCE = 5e-3

Infos = Mapping[int, Mapping[str, TensorInfo]]


@dataclass(eq=False)
class Measured:
    number: int
    reference: Step
    ranks: dict[int, Step]
    error: float = 0
    tensor: str | None = None  # the one with that error
    rank_errors: dict[int, float] = field(default_factory=dict)  # in that tensor
    limit: float = 0
    noise: float | None = None
    reference_norm: float = 0
    scale: float | None = None  # the ranks' gradient is the reference's times this, if it is any multiple
    unclipped_ratio: float | None = None  # set only where clipping hid a difference
    one_sided: list[str] = field(default_factory=list)  # with a gradient in only one of the runs
    too_small: list[str] = field(default_factory=list)
    wrong_weights: dict[int, list[str]] = field(default_factory=dict)
    rates_differ: bool = False
    obstacle: Unverified | None = None  # why a mismatch of the gradients would prove nothing
    undecidable: Unverified | None = None  # why the step cannot pass whatever its gradients
    padded: bool = False

    @property
    def blocked(self) -> Unverified | None:
        return self.obstacle if self.obstacle and self.error > self.limit else self.undecidable


def measure(trial: Trial) -> list[Measured]:
    """Up to the first step after which the runs no longer hold the same weights."""
    ranks = trial.anchored.ranks
    infos = {rank.rank: tensors_of(rank) for rank in ranks}
    leaders = [rank.rank for rank in data_ranks(trial.anchored)]
    other_start: list[str] = []
    measured: list[Measured] = []
    for reference, *steps in zip(trial.reference.ranks[0].steps, *(rank.steps for rank in ranks), strict=False):
        step = Measured(reference.number, reference, dict(enumerate(steps)))
        measured.append(step)
        other_start += _other_start(step, infos)
        shares = [steps[rank] for rank in leaders]
        step.obstacle = comparable.obstacle(reference, shares, other_start)
        step.padded = bool(step.obstacle) and not other_start and comparable.is_padded(reference, shares)
        _measure_gradients(step, infos, with_loss=not trial.job.is_script)
        step.rates_differ = any(own.learning_rates != reference.learning_rates for own in steps)
        if other_start:
            step.undecidable = step.obstacle
            break
        if not (trial.scaled and any(earlier.rates_differ for earlier in measured)):
            _measure_weights(step, infos)
        step.undecidable = step.undecidable or _rate_obstacle(trial, measured) or _update_obstacle(step)
        if step.wrong_weights and (step.undecidable or not trial.anchoring.store_weights):
            break
    return measured


def spread_obstacles(steps: list[Measured], limit: float) -> None:
    """What spoiled one step may spoil others, in which nothing of it shows."""
    # Draws ahead of the first forward pass cannot be told from those that built the model.
    second_round = next((step for step in steps[1:] if step.reference.optimizer == steps[0].reference.optimizer), None)
    if second_round and second_round.obstacle and second_round.obstacle.reason == "random_in_step":
        steps[0].obstacle = steps[0].obstacle or second_round.obstacle
    spoiled: Measured | None = None
    for step in steps:
        if step.obstacle and step.error > limit:
            spoiled = step
        elif spoiled and spoiled.obstacle and not step.obstacle:
            # Noise may be kept for later steps, and a GAN's second optimizer reuses the first one's inputs.
            is_same_round = step.reference.optimizer > spoiled.reference.optimizer
            if spoiled.obstacle.reason == "random_in_step" or is_same_round:
                step.obstacle, step.padded = spoiled.obstacle, spoiled.padded
            else:
                spoiled = None


def errors(differences: Mapping[str, Difference]) -> dict[str, float]:
    whole = math.sqrt(sum(difference.reference for difference in differences.values()))
    return {
        name: _ratio(math.sqrt(difference.error), math.sqrt(difference.reference) + _SHARE_OF_ALL * whole)
        for name, difference in differences.items()
    }


def _ratio(error: float, size: float) -> float:
    if math.isnan(error) or not math.isfinite(size):
        return math.inf
    return error / size if size else math.inf if error else 0.0


def _joined(
    step: Measured, infos: Infos, pick: Callable[[Comparison], Mapping[str, Difference]]
) -> dict[str, Difference]:
    """Of each shard its worst replica, summed over the shards."""
    worst: dict[str, dict[str, Difference]] = {}
    for rank, own in step.ranks.items():
        for name, difference in pick(own.comparison or Comparison()).items():
            shards = worst.setdefault(name, {})
            shard = infos[rank][name].shard if name in infos[rank] else str(rank)
            if shard not in shards or difference.error > shards[shard].error or math.isnan(difference.error):
                shards[shard] = difference
    return {name: _sum(list(shards.values())) for name, shards in worst.items()}


def _sum(parts: list[Difference]) -> Difference:
    return Difference(
        error=sum(part.error for part in parts),
        reference=sum(part.reference for part in parts),
        own=sum(part.own for part in parts),
    )


def _measure_gradients(step: Measured, infos: Infos, with_loss: bool) -> None:
    comparisons = {rank: own.comparison or Comparison() for rank, own in step.ranks.items()}
    gradients = _joined(step, infos, lambda comparison: comparison.gradients)
    found = errors(gradients)
    for name, difference in _joined(step, infos, lambda comparison: comparison.exports).items():
        found[name] = _ratio(math.sqrt(difference.error), math.sqrt(difference.reference))
    if with_loss and step.reference.loss is not None:
        mean = sum(own.loss or 0.0 for own in step.ranks.values()) / len(step.ranks)
        found["loss"] = _ratio(abs(mean - step.reference.loss), abs(step.reference.loss) + _SHARE_OF_ALL)
    step.tensor = max(found, key=found.__getitem__, default=None)
    step.error = found[step.tensor] if step.tensor else 0.0
    step.rank_errors = {
        rank: _ratio(math.sqrt(own.error), math.sqrt(gradients[step.tensor].reference))
        for rank, comparison in comparisons.items()
        if step.tensor and (own := comparison.gradients.get(step.tensor))
    }

    whole = _sum(list(gradients.values()))
    step.reference_norm = math.sqrt(whole.reference)
    step.too_small = [name for name, part in gradients.items() if part.reference < 1e-10 * whole.reference]
    if 0 < whole.reference < math.inf:
        ratio = math.sqrt(whole.own / whole.reference)
        if math.isclose(math.sqrt(whole.error / whole.reference), abs(ratio - 1), rel_tol=1e-3):
            step.scale = ratio
    if (ratio_before := _unclipped_ratio(step, infos)) and abs(ratio_before - 1) > max(
        _CLIPPING_TOLERANCE, 2 * step.error
    ):
        step.unclipped_ratio = step.scale = ratio_before
        step.error = abs(ratio_before - 1)

    step.one_sided = sorted({name for part in comparisons.values() for name in (*part.missing, *part.extra)})
    unseen = [name for name in step.reference.gradient_norms if name not in gradients and name not in step.one_sided]
    if unseen or step.reference.nonfinite_gradients:
        step.one_sided = []
    if step.one_sided:
        step.error = math.inf
    if step.reference.nonfinite_gradients:
        message = f"the reference's own gradients are not finite at step {step.number}"
        step.obstacle = step.undecidable = Unverified("reference_not_finite", message, "Make `finite` pass first.")
    elif unseen:
        message = f"no rank holds {wording.listing(unseen)} as one process does, at step {step.number}"
        hint = "Parity needs the same parameter names and shapes at every world size, as DDP and DTensors keep them."
        step.obstacle = step.undecidable = Unverified("other_tensors", message, hint)


def _unclipped_ratio(step: Measured, infos: Infos) -> float | None:
    """None where the ranks clip before they reduce, since their norms are then not meant to be the reference's."""
    shards: dict[tuple[str, str], float] = {}
    for rank, own in step.ranks.items():
        for name, norm in own.unclipped_norms.items():
            if not math.isclose(shards.setdefault((name, infos[rank][name].shard), norm), norm, rel_tol=1e-4):
                return None
    reference = math.hypot(*step.reference.unclipped_norms.values())
    same_tensors = {name for name, _ in shards} == set(step.reference.unclipped_norms)
    return math.hypot(*shards.values()) / reference if same_tensors and 0 < reference < math.inf else None


def _other_start(step: Measured, infos: Infos) -> list[str]:
    stored = _joined(step, infos, lambda comparison: comparison.initial)
    return [
        name
        for name, digest in step.reference.initial.items()
        if (stored[name].error != 0 if name in stored else _held_otherwise(step, infos, name, digest))
    ]


def _held_otherwise(step: Measured, infos: Infos, name: str, digest: int) -> bool:
    whole = (own for rank, own in step.ranks.items() if name in own.initial and not infos[rank][name].sharded)
    return any(own.initial[name] != digest for own in whole)


def _measure_weights(step: Measured, infos: Infos) -> None:
    for rank, own in step.ranks.items():
        comparison = own.comparison or Comparison()
        wrong = []
        for name in comparison.gradients:
            info = infos[rank][name]
            if not info.sharded:
                is_right = own.weights[name] == step.reference.weights[name]
            else:  # vector code may round the end of a shard otherwise than the middle of a tensor
                difference = comparison.weights[name]
                is_right = math.sqrt(difference.error) <= _EPSILON.get(info.dtype, 0) * math.sqrt(difference.reference)
            if not is_right:
                wrong.append(name)
        if wrong:
            step.wrong_weights[rank] = wrong


def _rate_obstacle(trial: Trial, so_far: list[Measured]) -> Unverified | None:
    """With a fixed per-rank batch, a rate that is higher from the start is a choice. Any other may be a fault."""
    step = so_far[-1]
    if not (trial.scaled and step.rates_differ):
        return None
    own_steps = (earlier for earlier in so_far if earlier.reference.optimizer == step.reference.optimizer)
    first = next((earlier for earlier in own_steps if any(earlier.reference.learning_rates)), step)
    if any(own.learning_rates < step.reference.learning_rates for own in step.ranks.values()):
        how = "is below"
    elif not first.rates_differ:
        how = "has drifted from"
    else:
        return None
    message = f"the ranks' learning rate at step {step.number} {how} that of one process with their whole batch"
    hint = "Does the schedule count ranks? To have it judged, fix the global batch by passing {per_rank_batch}."
    return Unverified("other_learning_rate", message, hint)


def _update_obstacle(step: Measured) -> Unverified | None:
    if not step.wrong_weights:
        return None
    if any(own.evaluations > 1 for own in step.ranks.values()):
        message = "the optimizer evaluates the model several times in a step, which cannot be anchored"
        return Unverified("several_evaluations", message, "Check the script with an optimizer such as SGD or Adam.")
    if step.obstacle and step.obstacle.reason in ("other_batch_size", "other_tensors", "reference_not_finite"):
        return step.obstacle
    if step.obstacle and (step.rates_differ or step.one_sided):
        return step.obstacle
    return None
