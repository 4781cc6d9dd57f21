"""Compares a restarted script with the run that saved its checkpoint and went on."""

from dataclasses import dataclass

from harness import wording
from harness.checks.resume.losses import LOSSES, lost_state
from harness.checks.resume.records import Save, State
from harness.checks.resume.restarts import Way, files_of, loads_of, real_steps, saves_of
from harness.evidence.run import RankEvidence, Run
from harness.judging.ranks import tensors_of
from harness.judging.reruns import tensors_after
from harness.results.verdict import Finding

_SAVED_WITH = {"optimizer_state": "optimizer", "learning_rate": "scheduler", "grad_scaler": "scaler"}


@dataclass(frozen=True)
class Comparison:
    went_on: Run
    restarted: Run
    way: Way
    is_repeatable: bool = False  # equal state gives equal bits, as it does on the CPU

    @property
    def save(self) -> Save:
        """What all ranks saved at the step whose files the restart read."""
        read = {one.path for one in loads_of(self.restarted)}
        written = max((one.step for one in files_of(self.went_on) if one.path in read), default=0)
        saves = saves_of(self.went_on)
        step = max((one.step for one in saves if one.step <= written), default=written)
        own = [one for one in saves if one.step == step]
        has, digests = set().union(*(one.has for one in own)), set().union(*(one.digests for one in own))
        return Save(step=step, location=next((one.location for one in own), None), has=has, digests=digests)

    @property
    def is_possible(self) -> bool:
        return all(len(rank.steps) > self.save.step for rank in self.went_on.ranks)

    def lost(self) -> dict[str, list[int]]:
        """Returns the ranks that lost each kind of state.

        All of it is read before the first step after the restart, so the script need not be repeatable. Only the
        learning rate is followed further, since a scheduler that starts anew may first leave the optimizer's as it is.
        """
        cut, lost = self.save.step, dict[str, list[int]]()
        for one, other in zip(self.went_on.ranks, self.restarted.ranks, strict=True):
            pairs = list(zip(one.steps[cut:], real_steps(other), strict=False))
            firsts = list({before.optimizer: (before, after) for before, after in reversed(pairs)}.values())
            kinds = {kind for pair in firsts for kind in lost_state(*pair) if kind == "optimizer_state"}
            kinds.update(lost_state(*pairs[0]))
            if any(before.learning_rates != after.learning_rates for before, after in pairs):
                kinds.add("learning_rate")
            if not self._lost_weights(one, other):
                kinds.discard("weights")
            for kind in kinds:
                lost.setdefault(kind, []).append(one.rank)
        return {kind: lost[kind] for kind in LOSSES if kind in lost}

    def findings(self) -> list[Finding]:
        """Returns an error for each kind of state that was saved and comes back wrong, and one warning for the rest."""
        lost, save = self.lost(), self.save
        wrong = [
            kind for kind, ranks in lost.items() if self.way.option.is_explicit and self._was_saved(kind, ranks[0])
        ]
        if wrong:
            return [self._error(kind, lost[kind]) for kind in (["weights"] if "weights" in wrong else wrong)]
        missing = [LOSSES[kind] for kind in lost]
        if self._lost_moving_average():
            missing.append(("a moving average of the weights", "Save the average's state_dict() too, and load it."))
        if not missing and self.is_repeatable and not self.is_identical():
            missing.append(LOSSES["other_state"])
        if not missing:
            return []
        warning = Finding(
            code="not_restored",
            severity="warning",
            message=f"a restart from the save after step {save.step} does not bring back "
            f"{wording.listing((what for what, _ in missing), 7)}",
            step=save.step + 1,
            location=save.location,
            hint="\n".join(remedy for _, remedy in missing),
        )
        return [warning]

    def is_identical(self) -> bool:
        """Whether rank 0's next step gave the same tensors. Other ranks may have had buffers of their own."""
        one, other = self.went_on.ranks[0].steps[self.save.step], real_steps(self.restarted.ranks[0])[0]
        after = tensors_after(one)
        return all(after.get(name, digest) == digest for name, digest in tensors_after(other).items())

    def _lost_weights(self, one: RankEvidence, other: RankEvidence) -> list[str]:
        """Leaves out a weight that came back as it was saved, and that the script changed after the save."""
        before, after, saved = (
            one.steps[self.save.step][State].weights,
            real_steps(other)[0][State].weights,
            self.save.digests,
        )
        return [
            name
            for name, digest in after.items()
            if before.get(name, digest) != digest and (digest not in saved or before[name] in saved)
        ]

    def _was_saved(self, kind: str, rank: int) -> bool:
        """The random state and the position in the data never count as saved, since few scripts restore them exactly.

        A shard is saved as part of a whole tensor, whose digest is another, so it is taken to be.
        """
        one, other, save = self.went_on.ranks[rank], self.restarted.ranks[rank], self.save
        before, after = one.steps[save.step][State], real_steps(other)[0][State]
        if kind == "weights":
            infos = tensors_of(one)
            lost = self._lost_weights(one, other)
            return any(before.weights[name] in save.digests or (name in infos and infos[name].sharded) for name in lost)
        if kind == "learning_rate" and (any(after.scheduler_steps) or not any(before.scheduler_steps)):
            return False  # the scheduler was loaded, or there is none
        return _SAVED_WITH.get(kind) in save.has

    def _lost_moving_average(self) -> bool:
        """Whether a model that no optimizer trains changes at every step, and starts anew after the restart."""
        steps, restarted = self.went_on.ranks[0].steps[self.save.step :], real_steps(self.restarted.ranks[0])
        if len(steps) < 2:
            return False
        before, later, after = (set(step[State].untrained) for step in (steps[0], steps[-1], restarted[0]))
        return bool(before - later - after - set(steps[0][State].weights.values()))

    def _error(self, kind: str, ranks: list[int]) -> Finding:
        save, loads = self.save, loads_of(self.restarted)
        one, other = self.went_on.ranks[ranks[0]], self.restarted.ranks[ranks[0]]
        names = self._lost_weights(one, other) if kind == "weights" else []
        what = f"the weights of {wording.listing(names)}" if names else LOSSES[kind][0]
        where = f" on {wording.ranks(ranks)}" if len(ranks) < len(self.went_on.ranks) else ""
        saved_at = f" at {save.location}" if save.location else ""
        remedy = {
            "weights": "Load the model's state_dict on every rank. Note that strict=False ignores wrong keys.",
            "optimizer_state": "Load the optimizer's state_dict on every rank, or each rank's own if it is sharded.",
            "learning_rate": "Load the scheduler's state_dict, after the optimizer's.",
            "grad_scaler": "Load the GradScaler's state_dict on every rank.",
        }[kind]
        return Finding(
            code=kind,
            message=f"a restart loses {what}{where}, which the script saved{saved_at} after step {save.step}",
            rank=ranks[0] if len(ranks) == 1 else None,
            ranks=ranks,
            step=save.step + 1,
            tensor=next(iter(names), None),
            location=next((one.location for one in loads if one.location), save.location),
            hint=remedy,
        )
