"""Requires the same weights as the other workload's, bit for bit, and says why they are not."""

from harness import wording
from harness.checks.compare.paired_runs import PairedRuns
from harness.errors import Unverified
from harness.evidence.run import RankEvidence, Run
from harness.instruments.samples import Samples
from harness.instruments.weights import FinalWeights
from harness.judging.ranks import tensors_of
from harness.judging.reruns import Divergence, differing, first_divergence, tensors_after
from harness.results.verdict import Finding


def weights_difference(trial: PairedRuns) -> Finding | None:
    """Returns a finding if the two workloads' weights differ at any step, or at the end.

    Both are then run again. If either differs from its own first run, the difference proves nothing, and it raises
    Unverified.
    """
    own, other = trial.own[0], trial.other[0]
    for one, another in zip(own.ranks, other.ranks, strict=True):
        if finding := _unmatched_tensors(one, another, trial.name):
            return finding
    divergence = first_divergence(own, other)
    after_steps = None if divergence else _after_the_last_step(own, other)
    if not (found := divergence or after_steps):
        return None
    trial.add_round()
    for name, (first, second) in (("the workload", trial.own), (trial.name, trial.other)):
        if first_divergence(first, second):
            message = f"the two workloads give different weights, but so do two runs of {name}"
            raise Unverified("not_repeatable", message, "Seed both, and on CUDA set determinism: strict.")
    return _explain(own, other, found, trial.name, is_late=divergence is None)


def _unmatched_tensors(own: RankEvidence, other: RankEvidence, name: str) -> Finding | None:
    ours, theirs = (tensors_after(rank.steps[-1]) for rank in (own, other))
    missing, extra = [key for key in theirs if key not in ours], [key for key in ours if key not in theirs]
    if missing or extra:
        parts = [
            f"only {who} has {wording.listing(keys)}"
            for who, keys in ((name, missing), ("the workload", extra))
            if keys
        ]
        return Finding(
            code="missing_tensor" if missing else "extra_tensor",
            message="; ".join(parts),
            tensor=(missing or extra)[0],
            hint="Tensors are matched by name, without the prefixes that DDP, FSDP, Fabric and torch.compile add.",
        )
    layouts = tensors_of(other)
    for key, info in tensors_of(own).items():
        if key in layouts and (info.sharded, info.shard) != (layouts[key].sharded, layouts[key].shard):
            message = f"the two workloads shard {key} differently, so it cannot be compared bit for bit"
            raise Unverified(
                "other_sharding", message, "To compare only speed and memory, set aspects: [time, memory]."
            )
    return None


def _after_the_last_step(own: Run, other: Run) -> Divergence | None:
    """Returns a difference in the final weights of scripts that finished, which may average them after training."""
    for one, another in zip(own.ranks, other.ranks, strict=True):
        ours, theirs = one.ended, another.ended
        if not (ours and theirs and ours.how == theirs.how == "finished"):
            continue
        if names := differing(one[FinalWeights].parameters, another[FinalWeights].parameters):
            return Divergence(len(one.steps), [one.rank], names)
    return None


def _explain(own: Run, other: Run, divergence: Divergence, name: str, is_late: bool) -> Finding:
    """Returns the finding for a divergence, with a code that names its most likely cause.

    That is the first of these that differs: the initial weights, the number of steps, the samples or the learning rate.
    If none does, the hint points to the loss, the precision and the optimizer.
    """
    one, another = own.ranks[divergence.ranks[0]], other.ranks[divergence.ranks[0]]
    tensors = wording.listing(divergence.tensors)
    pairs = [
        pair
        for ours, theirs in zip(own.ranks, other.ranks, strict=True)
        for pair in zip(ours.steps[: divergence.step], theirs.steps, strict=False)
    ]
    code, message = "weights", f"the workload differs from {name} from step {divergence.step}, in {tensors}"
    if is_late:
        message = f"the workload differs from {name} after the last step, in {tensors}"
        hint = "Does one of them change its weights once training has ended?"
    elif divergence.step == 0:
        code, message = "initial_weights", f"the workload and {name} start from different weights, in {tensors}"
        hint = "Give both the same seed, and let them draw the same random numbers before the model is built."
    elif not divergence.tensors:
        code, message = "step_count", f"the workload took {len(one.steps)} steps, and {name} {len(another.steps)}"
        hint = "Give both the same number of steps, or stop them earlier with workload.steps."
    elif any(ours[Samples].rows != theirs[Samples].rows for ours, theirs in pairs):
        code, hint = "samples", "They train on different samples. Compare the samplers, their seeds and set_epoch."
    elif any(ours.learning_rates != theirs.learning_rates for ours, theirs in pairs):
        code, hint = "learning_rate", "Their learning rates differ. Compare the optimizers and the schedulers."
    else:
        hint = "The model's inputs and the learning rate are the same. Compare the loss, precision and optimizer."
    return Finding(
        code=code,
        message=message,
        rank=divergence.ranks[0] if len(divergence.ranks) == 1 else None,
        ranks=divergence.ranks,
        step=divergence.step,
        tensor=next(iter(divergence.tensors), None),
        hint=hint,
    )
