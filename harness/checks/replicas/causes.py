"""Says why replicas parted, as far as the evidence shows it."""

import math
from collections.abc import Sequence

from harness import wording
from harness.checks.training import group_ranks_by
from harness.evidence.run import RankEvidence
from harness.evidence.training import Gradients, Joins, Layout, Step, Weights


def cause(ranks: Sequence[RankEvidence], number: int, names: list[str]) -> str:
    is_new = number > 1 and any(name in rank.steps[number - 1][Weights].initial for rank in ranks for name in names)
    starts = {rank.steps[max(number, 1) - 1][Weights].initial.get(names[0]) for rank in ranks}
    if (is_new or not number) and len(starts) > 1:
        if ranks[0][Layout].ddp and len({tuple(rank.steps[0][Weights].new) for rank in ranks}) > 1:
            return (
                "The ranks register their parameters in different orders, and DistributedDataParallel pairs them by "
                "position.\nBuild the model in one order on every rank: sort any set of names that it iterates over."
            )
        return (
            "They were initialised differently. Seed every rank alike before building the model, or broadcast "
            "rank 0's weights.\nIf they are meant to differ, list them under `ignore`; "
            "if they are parts of one model, set model_parallel_size."
        )
    steps = {rank.rank: rank.steps[number - 1] for rank in ranks}
    if len(rates := group_ranks_by((rank, tuple(step.learning_rates)) for rank, step in steps.items())) > 1:
        seen = [f"{wording.listing(steps[group[0]].learning_rates)} on rank {group[0]}" for group in rates[:2]]
        return f"Their learning rates differ: {' but '.join(seen)}.\nDoes the schedule depend on a rank's own data?"
    busiest = max(steps, key=lambda rank: steps[rank].collectives)
    if any(
        step.collectives < steps[busiest].collectives and step.backward_passes < steps[busiest].backward_passes
        for step in steps.values()
    ):
        return (
            f"Rank {busiest} ran more backward passes than the others before this step.\n"
            "Did it skip optimizer.step() on a condition that only it could see?"
        )
    norms = [[step[Gradients].norms.get(name, 0.0) for step in steps.values()] for name in names]
    if any(step[Joins].ended for step in steps.values()):
        return (
            "This follows a join(), which shares the weights but not the optimizer's state.\n"
            "Does the optimizer keep momentum, or does something write to the weights between epochs?"
        )
    if all(math.isclose(norm, row[0], rel_tol=1e-5) for row in norms for norm in row):
        return (
            "Their gradients and learning rates agree.\n"
            "Does the optimizer's state differ, or does something else write to the weights? If not, suspect memory."
        )
    return _why_gradients_differ(ranks, list(steps.values()), names)


def _why_gradients_differ(ranks: Sequence[RankEvidence], steps: list[Step], names: list[str]) -> str:
    layout = ranks[0][Layout]
    uncarried = "Their gradients already differ, and no collective carried them.\n"
    for listed, question in (
        (layout.added_after_wrap, "Was {} added or replaced after the model was wrapped in DistributedDataParallel?"),
        (layout.frozen_at_wrap, "{} was frozen when DistributedDataParallel wrapped the model. Wrap it again."),
        (layout.never_wrapped, "{} is outside the module that DistributedDataParallel wraps."),
    ):
        if name := next((name for name in names if name in listed), None):
            return uncarried + question.format(f"`{_layer_of(name)}`")
    if layout.ddp and not any(step.collectives for step in steps):
        if any(step.ddp_synced is False for step in steps):
            return uncarried + "Every backward pass of this step ran under no_sync(); the last one must not."
        return uncarried + "The forward pass bypassed DistributedDataParallel. Call the wrapper, not its .module."
    if not any(step.collectives for step in steps):
        return uncarried + "Wrap the model in DistributedDataParallel, or all-reduce the gradients."
    return (
        "Their gradients already differ, although a collective ran.\n"
        "Is every gradient reduced, is each asynchronous call waited for, and does nothing change them afterwards?"
    )


def _layer_of(name: str) -> str:
    """Unless it has only a number, as in a Sequential."""
    layer = name.rpartition(".")[0]
    return name if not layer or layer.isdigit() else layer
