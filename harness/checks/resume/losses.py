"""The kinds of state that a restart can lose, and how two steps show which."""

from harness import wording
from harness.checks.resume.records import State
from harness.evidence.run import Run
from harness.evidence.training import Step
from harness.instruments.generators import Draws
from harness.instruments.samples import Samples
from harness.judging.reruns import same_samples
from harness.results.verdict import Finding

LOSSES = {
    "weights": ("the weights", "Does it find the checkpoint, and load the model's state_dict on every rank?"),
    "optimizer_state": ("the optimizer's state", "Save optimizer.state_dict(), and load it on every rank."),
    "learning_rate": ("the learning rate", "Save the scheduler's state_dict(), and load it after the optimizer's."),
    "random_state": ("the random state", "Save each rank's own generator states, and restore them last."),
    "data_position": ("the position in the data", "Save the epoch and the batch within it, and skip to there."),
    "grad_scaler": ("the GradScaler's scale", "Save scaler.state_dict(), and load it on every rank."),
    "other_state": ("some other state", "Does the script keep state of its own, such as a counter?"),
}


def lost_untrained_model(straight: Run, resumed: Run, cut: int) -> Finding | None:
    """Returns a finding if a model that no optimizer trains, such as a moving average, ends up different.

    It counts only if it changed in each of the last two steps. A copy of the best weights so far changes rarely, and
    need not be restored.
    """
    ranks = []
    for one, other in zip(straight.ranks, resumed.ranks, strict=True):
        held = [set(step[State].untrained) for step in (*one.steps[-3:], *other.steps[-1:])]
        if len(held) == 4 and len(other.steps) > 1 and held[0] != held[1] and held[2] - held[1] - held[3]:
            ranks.append(one.rank)
    if not ranks:
        return None
    return Finding(
        code="other_model",
        message=f"restarting after step {cut} lost an averaged copy of the model, on {wording.ranks(ranks)}",
        rank=ranks[0] if len(ranks) == 1 else None,
        ranks=ranks,
        step=cut + 1,
        hint="Does the script keep a moving average of the weights? Save its state_dict() too, and load it.",
    )


def lost_state(straight: Step, resumed: Step) -> list[str]:
    one, other = straight[State], resumed[State]
    before, before_resumed = straight[Draws].before, resumed[Draws].before
    # The same indices give other samples only through augmentation, which draws from the generators.
    indices = [[batch.indices for batch in step[Samples].batches] for step in (straight, resumed)]
    has_same_indices, has_other_samples = (
        any(indices[0]) and indices[0] == indices[1],
        not same_samples(straight, resumed),
    )
    has_other_draws = any(before.get(name) != before_resumed.get(name) for name in straight[Draws].in_step)
    differs = {
        "weights": any(one.weights.get(name, digest) != digest for name, digest in other.weights.items()),
        "optimizer_state": any(other.optimizer.get(index) != digest for index, digest in one.optimizer.items()),
        "learning_rate": straight.learning_rates != resumed.learning_rates,
        "random_state": has_other_draws or (has_other_samples and has_same_indices),
        "grad_scaler": one.loss_scale != other.loss_scale,
        "data_position": (has_other_samples or indices[0] != indices[1]) and not has_same_indices,
    }
    return [kind for kind, is_lost in differs.items() if is_lost]
