"""Says why the ranks' gradient is not one process's, as far as the evidence shows it."""

import math
from statistics import median

from harness import wording
from harness.checks.parity.comparable import term_ratios
from harness.checks.parity.measure import Measured
from harness.checks.parity.trial import Trial
from harness.checks.training import tensors_of
from harness.evidence.replay import BackwardPass, LossTerm
from harness.evidence.training import Gradients, Samples


def cause(trial: Trial, step: Measured) -> str:
    if not math.isfinite(step.error):
        return "It is not finite on the ranks, but is in one process. `finite` says where it arises."
    if trial.recording.has_stages:
        scaled = f"It is {_times(step.scale)} the reference. " if step.scale else ""
        return (
            f"{scaled}A pipeline schedule runs the backward pass on what its loss_fn returns.\n"
            "Divide the loss there, as one process does, and set the schedule's scale_grads to match."
            if scaled
            else "Do the stages together compute the whole model, and are weights that two stages share kept in step?"
        )
    sharded = any(info.sharded for info in tensors_of(trial.ranks.ranks[0]).values())
    norms = [own[Gradients].norms.get(step.tensor or "", 0.0) for own in step.ranks.values()]
    if not sharded and not all(math.isclose(norm, norms[0], rel_tol=1e-4) for norm in norms):
        return "The ranks also differ from each other, so it was not reduced. `replicas` says more."
    return _of_joined(trial, step) if trial.is_joined else _of_copies(trial, step, sharded)


def is_scaled_by(step: Measured, factor: float) -> bool:
    return step.scale is not None and factor != 1 and math.isclose(step.scale, factor, rel_tol=1e-2)


def is_reweighted(step: Measured) -> bool:
    return any(factor != 1 for passes in step.passes for one in passes for factor in one.factors)


def _of_copies(trial: Trial, step: Measured, sharded: bool) -> str:
    if divided := _own_counts(step):
        return divided
    if weighed := _terms_weighed_otherwise(step):
        return weighed
    # Where one process takes N times a rank's micro-batches, each weighs 1/N as much.
    ratios = [median(one.ratio or 0 for one in passes) / trial.repeats for passes in step.passes]
    if not all(math.isclose(ratio, ratios[0], rel_tol=1e-3) for ratio in ratios):
        rank = max(range(len(ratios)), key=lambda rank: abs(ratios[rank] - 1))
        return (
            f"Before any reduction, rank {rank}'s gradient is {_times(ratios[rank])} what one process gets from the "
            "same samples, so its loss is scaled by a number of its own.\nScale every rank's loss alike."
        )
    count, is_own_right = trial.shares, math.isclose(ratios[0], 1, rel_tol=1e-2)
    if step.scale and not is_own_right and math.isclose(step.scale, ratios[0], rel_tol=1e-2):
        remedy = (
            "The reduction already averages, so do not divide the loss by the world size, or by a global count, as"
            " well."
        )
        remedy = (
            remedy if ratios[0] < 1 else "That turns the average over the ranks into a sum. Do not multiply the loss."
        )
        return (
            f"It is {_times(step.scale)} the reference, and so is each rank's own gradient before any"
            f" reduction.\n{remedy}"
        )
    if is_own_right and is_scaled_by(step, count):
        return (
            f"It is {_times(count)} the reference, although each rank's own gradient is right: they are summed, "
            "not averaged.\nDivide them by the world size."
        )
    if is_own_right and is_scaled_by(step, 1 / count):
        return (
            f"It is {_times(1 / count)} the reference, although each rank's own gradient is right: they are divided "
            "by the world size twice.\nDivide them once; DistributedDataParallel does so itself."
        )
    scaled = f"It is {_times(step.scale)} the reference. " if step.scale else ""
    own = "right" if is_own_right else f"{_times(ratios[0])} one process's"
    remedy = (
        "The parameters are sharded, so a norm for clipping must be taken over all shards."
        if sharded
        else "Look at a communication hook or a hand-written all-reduce, and at what scales or clips the gradients."
    )
    return (
        f"{scaled}Each rank's own gradient is {own}, so the difference arises in the reduction or after it.\n{remedy}"
    )


def _own_counts(step: Measured) -> str | None:
    """Ranks that divide by their own counts, as their copies do, where one process divides by the total."""
    for passes in zip(*step.passes, strict=False):
        for index in range(min(len(one.rank_terms) for one in passes)):
            if all(one.factors[index : index + 1] in ([], [1]) for one in passes):
                continue
            columns = zip(*(_denominators(one.rank_terms[index]) for one in passes), strict=False)
            if counts := next((column for column in columns if len(set(column)) > 1), None):
                low, high = sorted((counts.index(min(counts)), counts.index(max(counts))))
                return (
                    f"Rank {low} divides its loss by {counts[low]:.6g} {_unit(passes, counts)} and rank {high} by "
                    f"{counts[high]:.6g}, so the average over the ranks is a mean of means.\n"
                    "All-reduce the count, and divide each rank's sum by that total over the world size."
                )
    return None


def _denominators(term: LossTerm) -> list[float]:
    return [term.count, *term.divisors, *(1 / factor for factor in term.multipliers if factor)]


def _unit(passes: tuple[BackwardPass, ...], counts: tuple[float, ...]) -> str:
    if [one.samples for one in passes] == list(counts):
        return "samples"
    return (
        "tokens or elements" if all(math.isclose(n, round(n), abs_tol=1e-3) for n in counts) else "(its class weights)"
    )


def _terms_weighed_otherwise(step: Measured) -> str | None:
    for rank, passes in enumerate(step.passes):
        for one in passes:
            ratios = term_ratios(one)
            if len(ratios) == len(one.terms) and not all(math.isclose(r, ratios[0], rel_tol=1e-3) for r in ratios):
                weights = [
                    f"{ratio:.4g} for term {number} ({term.name})"
                    for number, (ratio, term) in enumerate(zip(ratios, one.terms, strict=True), 1)
                ]
                return (
                    f"Rank {rank} weighs the terms of its loss otherwise than one process does, by"
                    f" {wording.listing(weights)}.\nScale every term by the world size alike, or none."
                )
    return None


def _of_joined(trial: Trial, step: Measured) -> str:
    count, losses = trial.shares, [own.loss for own in step.ranks.values() if own.loss is not None] or [0.0]
    loss = step.references[0].loss
    same_loss = bool(loss) and math.isclose(sum(losses) / len(losses), loss or 0, rel_tol=1e-5)
    scaled = f"It is {_times(step.scale)} the reference. " if step.scale else ""
    if not trial.job.is_script:
        return (
            f"{scaled}The workload is built in, so suspect the backend or a device. `collectives` tests the backend's"
            " calls."
        )
    if same_loss and is_scaled_by(step, count):
        return (
            f"{scaled}The loss is right, so the gradients are summed over the ranks, not averaged.\nDivide them by the"
            " world size."
        )
    if same_loss:
        return (
            f"{scaled}The ranks' losses average to one process's, so the forward pass is right and the backward pass "
            "is not.\nWhat is gathered from other ranks must carry its gradient back, as "
            "torch.distributed.nn.functional.all_gather does and torch.distributed.all_gather does not."
        )
    if step.scale:
        return f"{scaled}The loss differs too, so it is scaled by the world size, or divided by the wrong count."
    if len(set(sizes := [own[Samples].count for own in step.ranks.values()])) > 1:
        return f"The ranks had {wording.listing(sizes)} samples, and a mean of their means weighs these unequally."
    averages = f" They average to {sum(losses) / len(losses):.6g}, and one process has {loss:.6g}." if loss else ""
    return (
        f"The ranks' losses already differ from one process's on the same samples.{averages}\n"
        "Take every count and statistic in the loss over all ranks, and give all ranks the same labels for a sample."
    )


def _times(factor: float) -> str:
    for whole, words in ((factor, "exactly {} times"), (1 / factor if factor else 0, "exactly 1/{} of")):
        if whole > 1.5 and math.isclose(whole, round(whole), rel_tol=1e-2):
            return words.format(round(whole))
    return f"{factor:.4g} times"
