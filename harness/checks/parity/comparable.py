"""Whether the ranks and the reference did the same work in a step. If not, a mismatch proves nothing."""

from collections import Counter
from collections.abc import Sequence

from harness import wording
from harness.errors import Unverified
from harness.evidence.training import Step


def obstacle(reference: Step, shares: Sequence[Step], other_start: Sequence[str]) -> Unverified | None:
    """`shares` has the step of one rank for each share of the data."""
    at = f"at step {reference.number}"
    if other_start:
        return Unverified(
            "other_initial_weights",
            f"one process and the ranks start from different weights, in {wording.listing(other_start)}",
            "Seed torch before building the model, with a seed that does not depend on the world size.",
        )
    if any(step.skipped != reference.skipped for step in shares):
        hint = "Lower GradScaler's init_scale, or check the script in full precision."
        return Unverified("other_skipped_steps", f"GradScaler skipped other steps in one process, {at}", hint)
    if any(step.evaluations > 1 for step in (reference, *shares)):
        return None
    if not same_samples(reference, shares):
        return _other_samples(reference, shares)
    if drawn := [
        name
        for step in shares
        for name in {**reference.drew, **step.drew}
        if step.drew.get(name) != reference.drew.get(name)
    ]:
        return Unverified(
            "random_in_step",
            f"the script draws random numbers from {drawn[0]} {at}, and one process gets others than the ranks",
            "Switch that noise off for this check, or draw it for the global batch and give each rank its slice.",
        )
    return None


def same_samples(reference: Step, shares: Sequence[Step]) -> bool:
    if reference.rows and Counter(reference.rows) == Counter(row for step in shares for row in step.rows):
        return True
    if (loaded := _loaded(reference)) and loaded == sum(map(_loaded, shares), Counter()):
        return True
    return _same_elements(reference, shares)


def is_padded(reference: Step, shares: Sequence[Step]) -> bool:
    """The sampler filled an epoch's last batches up with samples that it had given out before."""
    ours, theirs = sum(map(_loaded, shares), Counter()), _loaded(reference)
    return any(batch.last for step in shares for batch in step.batches) and bool(theirs) and theirs < ours


def _loaded(step: Step) -> Counter[int]:
    return Counter(row for batch in step.batches for row in batch.rows)


def _same_elements(reference: Step, shares: Sequence[Step]) -> bool:
    """Sees through inputs that are padded to the longest of a batch, or whose first dimension is not the batch."""
    whole, parts = reference.elements, [step.elements for step in shares if step.elements]
    if whole is None or len(parts) < len(shares):
        return False
    padding = whole.count - sum(part.count for part in parts)
    difference = (whole.checksum - sum(part.checksum for part in parts)) % 2**64
    return any(difference == padding * edge % 2**64 for edge in whole.edges)


def _other_samples(reference: Step, shares: Sequence[Step]) -> Unverified:
    at = f"at step {reference.number}"
    total = sum(step.samples for step in shares)
    if not reference.samples:
        hint = "Feed the model from a DataLoader, or call it with the batch as tensors."
        return Unverified("no_samples", f"the gradients differ {at}, but the samples could not be seen", hint)
    if total != reference.samples:
        return Unverified(
            "other_batch_size",
            f"one process trains on {reference.samples:,} samples {at}, and the ranks on {total:,} in all",
            "Divide a fixed global batch by the world size, or pass {per_rank_batch} and give --global-batch.",
        )
    indices = [
        sorted(index for step in steps for batch in step.batches for index in batch.indices or ())
        for steps in ([reference], shares)
    ]
    if indices[0] and indices[0] == indices[1]:
        hint = (
            "The indices are the same, so the dataset augments at random or differs by rank. Switch that off to check."
        )
    elif reference.number > 1:
        hint = "The steps before agreed. Does a rank skip a batch, or an epoch's length or order follow the world size?"
    elif reference.batches:
        hint = (
            "The ranks' batches must add up to one process's. Is the data sharded twice, or by a wrong count?\n"
            "If not, shuffle alike at every world size: with a DistributedSampler in one process too, "
            "or in Accelerate with use_seedable_sampler=True."
        )
    else:
        hint = "Draw the same global batch on every rank, with one seed, and give each rank its slice."
    return Unverified("other_samples", f"one process and the ranks train on different samples {at}", hint)
