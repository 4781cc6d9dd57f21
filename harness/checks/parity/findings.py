"""Puts a parity fault into words, with a hint drawn from the evidence."""

import math

from harness import wording
from harness.checks.base import Judgement, unverified
from harness.checks.parity.limits import Limit
from harness.checks.parity.measure import Measured
from harness.checks.parity.trial import Trial
from harness.checks.training import data_ranks
from harness.results.verdict import Finding


def of_gradients(trial: Trial, step: Measured, base: Limit) -> Finding | None:
    if step.error <= step.limit:
        return None
    if step.one_sided:
        return _one_sided(step)
    source = f"for {base.source}" if step.limit == base.value else "from the model's own noise"
    what = f"the gradient of {step.tensor}" if step.tensor in step.reference.gradient_norms else f"the {step.tensor}"
    what = "the gradient before clipping" if step.unclipped_ratio else what
    wrong = [rank for rank, error in step.rank_errors.items() if error > step.limit]
    some = bool(wrong) and len(wrong) < len(step.ranks) and not step.unclipped_ratio
    changes = f" ({wording.listing(trial.changes())})" if trial.changes() else ""
    return Finding(
        code="gradient_differs",
        message=f"at step {step.number}, {what}{f' on {wording.ranks(wrong)}' if some else ''} differs from one "
        f"process's by {step.error:.1e}; the limit {source} is {step.limit:.0e}{changes}",
        rank=wrong[0] if some and len(wrong) == 1 else None,
        ranks=wrong if some else list(step.ranks),
        step=step.number,
        tensor=step.tensor,
        expected=step.limit,
        actual=step.error,
        hint=_hint(trial, step),
    )


def of_update(trial: Trial, step: Measured) -> Finding | None:
    if step.undecidable or not step.wrong_weights:
        return None
    ranks = list(step.wrong_weights)
    names = step.wrong_weights[ranks[0]]
    own, reference = step.ranks[ranks[0]].learning_rates, step.reference.learning_rates
    some = len(ranks) < len(step.ranks)
    finding = Finding(
        code="weights_differ",
        message=f"step {step.number} gives other weights{f' on {wording.ranks(ranks)}' if some else ''} than one "
        f"process gets from the same gradients, in {wording.listing(names)}",
        rank=ranks[0] if some and len(ranks) == 1 else None,
        ranks=ranks,
        step=step.number,
        tensor=names[0],
        hint="Do the optimizer's settings depend on the rank or the world size, or does something else write to them?",
    )
    if own != reference:
        finding.code, finding.expected, finding.actual = "learning_rate_differs", reference, own
        finding.message = (
            f"at step {step.number}, the learning rate is {wording.listing(own)} on {wording.ranks(ranks)}, "
            f"but {wording.listing(reference)} in one process with the same global batch"
        )
        finding.hint = "Does the schedule count ranks, or a rank's own samples, instead of global steps?"
    return finding


def summed_loss(trial: Trial, step: Measured) -> Judgement | None:
    """With a fixed per-rank batch, a loss that sums over samples grows with the reference's larger batch."""
    factor = trial.anchoring.batch_factor
    if not (trial.scaled and step.scale and math.isclose(step.scale, 1 / factor, rel_tol=1e-2)):
        return None
    norms = []
    for repeats in (1, factor):
        steps = trial.alone("repeated batch", 1, role="watch", batch_factor=repeats, repeat_batch=True).ranks[0].steps
        norms += [math.hypot(*(own.unclipped_norms or own.gradient_norms).values()) for own in steps]
    if len(norms) < 2 or not math.isclose(norms[1], factor * norms[0], rel_tol=1e-2):
        return None
    return unverified(
        "summed_loss",
        f"the loss sums over a fixed per-rank batch and the ranks average it, which gives 1/{factor} of the sum",
        "That may be meant. Take the mean over the batch to make the runs comparable.",
    )


def _one_sided(step: Measured) -> Finding:
    name = step.one_sided[0]
    in_reference = name in step.reference.gradient_norms
    ranks = [rank for rank, own in step.ranks.items() if (name in own.gradient_norms) != in_reference]
    sides = ["one process", wording.ranks(ranks)][:: 1 if in_reference else -1]
    return Finding(
        code="gradient_missing",
        message=f"at step {step.number}, {wording.listing(step.one_sided)} got a gradient on {sides[0]} "
        f"but none on {sides[1]}",
        rank=ranks[0] if len(ranks) == 1 else None,
        ranks=ranks,
        step=step.number,
        tensor=name,
        hint="An optimizer skips a parameter without a gradient, but decays one whose gradient is zero.\n"
        "Is it used by only some ranks' samples, or cut off by a collective that has no backward?",
    )


def _hint(trial: Trial, step: Measured) -> str:
    leaders = data_ranks(trial.anchored)
    shares = [step.ranks[rank.rank] for rank in leaders]
    count, scale = len(shares), step.scale or 0
    if not math.isfinite(step.error):
        return "It is not finite on the ranks, but is in one process. `finite` says where it arises."
    if count > 1 and math.isclose(scale, count, rel_tol=1e-2):
        return f"It is exactly {count} times the reference. Are gradients summed over the ranks, not averaged?"
    if count > 1 and math.isclose(scale, 1 / count, rel_tol=1e-2):
        return (
            f"It is exactly 1/{count} of the reference. DistributedDataParallel already averages:\n"
            "is the loss divided by the world size, or by a global count, as well?\n"
            "Or are other ranks' outputs gathered by a call that has no backward?"
        )
    if not trial.job.is_script:
        return "The workload is built in, so suspect the backend or a device. `collectives` tests the backend's calls."
    if batch_norm := leaders[0].traits.batch_norm:
        return (
            f"The model has BatchNorm ({wording.listing(batch_norm, 3)}), whose statistics cover only a rank's own "
            "samples.\nUse SyncBatchNorm, or a norm that does not depend on the batch."
        )
    name = step.tensor or ""
    sharded = any(info.sharded for own in leaders[0].steps for info in own.tensors.values())
    norms = [own.gradient_norms.get(name, 0.0) for own in step.ranks.values()]
    if not sharded and not all(math.isclose(norm, norms[0], rel_tol=1e-4) for norm in norms):
        return "The ranks also differ from each other, so it was not reduced. `replicas` says more."
    if scale:
        return f"It is {scale:.4g} times the reference. Is it scaled or clipped by a number that a rank computes alone?"
    if len({own.samples for own in shares}) > 1:
        sizes = wording.listing([own.samples for own in shares])
        return f"The ranks had {sizes} samples, and a mean of their means weights these unequally."
    if len({str(own.elements.row_shapes) for own in (*shares, step.reference) if own.elements}) > 1:
        return (
            "The ranks' inputs have other shapes. Does the loss count padding, or divide by a rank's own token count?"
        )
    if sharded:
        return "The parameters are sharded. Is a norm or a count taken over a rank's shard or samples instead of all?"
    return (
        "Does each rank divide by its own token count or class weights, or compare or clip within its own batch?\n"
        "If not, does the loss use something that differs by rank, such as a buffer or a second model?"
    )
