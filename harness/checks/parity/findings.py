"""Puts a mismatch into words."""

import math
import re

from harness import wording
from harness.checks.parity import causes
from harness.checks.parity.limits import Limit
from harness.checks.parity.measure import Measured
from harness.checks.parity.records import MicroBatches
from harness.checks.parity.trial import Trial
from harness.evidence.run import Run
from harness.instruments.gradients import Gradients
from harness.instruments.layout import Layout
from harness.judging.ranks import group_ranks_by
from harness.results.verdict import Finding

_SETTINGS = {"lr": "the learning rate", "initial_lr": "the base learning rate"}
_RATE = re.compile(r"(^|_)lr$")


def of_gradients(trial: Trial, step: Measured, base: Limit) -> Finding | None:
    """Returns a finding if the step was comparable and its gradients differ by more than its limit."""
    if step.not_comparable or not step.mismatches:
        return None
    if step.one_sided:
        return _one_sided(step)
    source = f"for {base.source}" if step.limit == base.value else "that the measured rounding noise allows"
    is_gradient = any(step.tensor in own[Gradients].norms for own in step.ranks.values())
    what = f"the gradient of {step.tensor}" if is_gradient else f"the {step.tensor}"
    what = "the gradient before clipping" if step.unclipped_ratio else what
    wrong = [rank for rank, error in step.rank_errors.items() if error > step.limit]
    some = bool(wrong) and len(wrong) < len(step.ranks) and not step.unclipped_ratio
    changes = f" ({wording.listing(trial.recording.changes())})" if trial.recording.changes() else ""
    cause = causes.find(trial, step)
    lead = f"{cause.name}: " if cause.name else ""
    return Finding(
        code="gradient_differs",
        message=f"{lead}at step {step.number}, {what}{f' on {wording.ranks(wrong)}' if some else ''} differs from one "
        f"process's by {step.error:.1e}; the limit {source} is {step.limit:.0e}{changes}",
        rank=wrong[0] if some and len(wrong) == 1 else None,
        ranks=wrong if some else list(step.ranks),
        step=step.number,
        tensor=step.tensor,
        expected=step.limit,
        actual=step.error,
        hint=cause.hint,
        look_at=cause.look_at,
    )


def of_weights(step: Measured, between_steps: bool) -> Finding | None:
    """Returns a finding if the weights differ after the update or, with `between_steps`, changed before it."""
    wrong = step.moved_weights if between_steps else step.wrong_weights
    if step.cannot_pass or not wrong:
        return None
    ranks = list(wrong)
    some, names = len(ranks) < len(step.ranks), wrong[ranks[0]]
    where = f" on {wording.ranks(ranks)}" if some else ""
    if between_steps:
        message = (
            f"between steps {step.number - 1} and {step.number}, the weights{where} change differently than in one "
            "process"
        )
        hint = "Something besides the optimizer writes to them, and it depends on the rank or the world size."
    else:
        message = (
            f"step {step.number} gives different weights{where} than in one process, from the same gradients and "
            "settings"
        )
        hint = "The optimizer's state differs, or its update depends on the rank or the world size."
    return Finding(
        code="weights_differ",
        message=f"{message}, in {wording.listing(names)}",
        rank=ranks[0] if some and len(ranks) == 1 else None,
        ranks=ranks,
        step=step.number,
        tensor=names[0],
        hint=hint,
    )


def of_settings(trial: Trial, step: Measured) -> Finding | None:
    """Returns a finding if an optimizer setting, such as the learning rate, differs from that of one process.

    It is only a warning if all ranks agree and the script fixes the per-rank batch, since `lr * world_size` is then the
    usual linear scaling rule. With a fixed global batch, or if the ranks disagree, it is an error.
    """
    differing = {rank: comparison.settings for rank, comparison in step.comparisons.items() if comparison.settings}
    if not differing or scales_linearly(trial, step):
        return None
    ranks = list(differing)
    key = min(differing[ranks[0]], key=lambda key: (key != "lr", key not in _SETTINGS, key))
    reference, own = differing[ranks[0]][key]
    ranks_agree = (
        len(group_ranks_by((rank, repr(one.settings.get(key))) for rank, one in step.comparisons.items())) == 1
    )
    what = _SETTINGS.get(key, f"the optimizer's {key}")
    theirs, ours = next((one, other) for one, other in zip(own, reference, strict=True) if one != other)
    digits = next((count for count in range(3, 17) if f"{theirs:.{count}g}" != f"{ours:.{count}g}"), 17)
    factor = f", a factor of {theirs / ours:.4g}" if ours and digits <= 4 else ""
    finding = Finding(
        code="learning_rate_differs" if key in _SETTINGS else "weights_differ",
        message=(
            f"at step {step.number}, {what} is {theirs:.{digits}g} on {wording.ranks(ranks)}, but "
            f"{ours:.{digits}g} in one process"
        ),
        rank=ranks[0] if len(ranks) == 1 else None,
        ranks=ranks,
        step=step.number,
        expected=reference,
        actual=own,
    )
    if ranks_agree and not trial.fixes_global_batch:
        finding.code, finding.severity = "learning_rate_follows_world_size", "warning"
        finding.message += factor
        finding.hint = (
            "The per-rank batch is fixed, so this may be meant, though it is not exactly the linear scaling rule.\n"
            "If the run should not depend on the number of ranks, set the rate and its schedule by the global batch."
        )
    else:
        finding.message += f" with the same global batch{factor}" if trial.fixes_global_batch else factor
        finding.hint = f"Let {what} depend on the global step, not on the world size or a rank's own samples."
        if not ranks_agree:
            finding.hint = f"Call scheduler.step() on every rank, at the same steps.\n{finding.hint}"
    return finding


def scales_linearly(trial: Trial, step: Measured) -> bool:
    """Whether the only setting that differs is a learning rate that grows exactly as the global batch does."""
    settings = [comparison.settings for comparison in step.comparisons.values()]
    if trial.fixes_global_batch or not all(own and all(_RATE.search(key) for key in own) for own in settings):
        return False
    pairs = [pair for own in settings for sides in own.values() for pair in zip(*sides, strict=True)]
    return all(math.isclose(theirs, trial.shares * ours, rel_tol=1e-6) for ours, theirs in pairs)


def of_micro_batches(run: Run) -> Finding | None:
    """Returns a finding if a pipeline sums the gradients of micro-batches whose losses are means.

    One process with the same schedule makes the same mistake, so no comparison would show it.
    """
    summed = [(step.number, rank.rank, step[MicroBatches].summed_means) for rank in run.ranks for step in rank.steps]
    if not (first := min((entry for entry in summed if entry[2]), default=None)):
        return None
    number, rank, count = first
    return Finding(
        code="micro_batches_summed",
        message=f"at step {number}, the pipeline adds up the gradients of {count} micro-batches whose losses are "
        f"means, so the gradient is {count} times that of the whole batch",
        rank=rank,
        ranks=[one.rank for one in run.ranks],
        step=number,
        hint="Give the schedule scale_grads=True, or let its loss_fn return a sum.",
    )


def of_batch_norm(trial: Trial) -> Finding | None:
    """Returns a warning if BatchNorm uses per-rank statistics. Call it only when the comparison has matched."""
    layers = trial.ranks.ranks[0][Layout].batch_norm
    if not layers or trial.shares == 1 or (trial.is_joined and not trial.recording.synchronized_batch_norm):
        return None
    return Finding(
        code="batch_norm_not_synced",
        severity="warning",
        message=f"BatchNorm ({wording.listing(layers, 3)}) takes its statistics from a rank's own samples, "
        "so the result depends on the number of ranks",
        tensor=layers[0],
        hint="That is usual for large per-rank batches. For small ones, use SyncBatchNorm or LayerNorm.",
    )


def of_own_batch(step: Measured) -> Finding:
    """Returns the warning for ranks that match their copies, but not one process on their joined batch."""
    return Finding(
        code="loss_from_own_batch",
        severity="warning",
        message="the loss compares or pools the samples of a rank's own batch, so it depends on the number of ranks: "
        f"the gradient on the global batch differs by {step.error:.1e}",
        step=step.number,
        tensor=step.tensor,
        hint="For negatives or statistics from all ranks, gather them with torch.distributed.nn.functional.all_gather.",
    )


def of_averaged_sums(step: Measured, shares: int) -> Finding:
    """Returns the warning for ranks that match their copies, but have 1/N of the gradient of their joined batch."""
    return Finding(
        code="sums_averaged",
        severity="warning",
        message=f"the loss is a sum over a rank's samples and the ranks average it, so the gradient is 1/{shares} of "
        "what one process gets from the whole batch",
        step=step.number,
        hint="With another number of ranks, the same global batch takes steps of another size. Take the mean instead.",
    )


def _one_sided(step: Measured) -> Finding:
    name = step.one_sided[0]
    missing = [rank for rank, comparison in step.comparisons.items() if name in comparison.missing]
    ranks = missing or [rank for rank, comparison in step.comparisons.items() if name in comparison.extra]
    sides = ["one process", wording.ranks(ranks)][:: 1 if missing else -1]
    return Finding(
        code="gradient_missing",
        message=f"at step {step.number}, {wording.listing(step.one_sided)} got a gradient on {sides[0]} "
        f"but none on {sides[1]}",
        rank=ranks[0] if len(ranks) == 1 else None,
        ranks=ranks,
        step=step.number,
        tensor=name,
        hint="An optimizer skips a parameter without a gradient, but decays one whose gradient is zero.\n"
        "Reduce the gradient of every parameter that any rank uses, and gather with calls that have a backward.",
    )
