"""Compares a restarted script with the run that saved its checkpoint and went on."""

from dataclasses import dataclass
from functools import cached_property

from harness import wording
from harness.checks.resume.losses import LOSSES, lost_state
from harness.checks.resume.records import Save, Saves, State
from harness.checks.resume.restarts import Way, files_of, loads_of, real_steps, saves_of
from harness.evidence.run import RankEvidence, Run
from harness.judging.ranks import tensors_of
from harness.judging.reruns import tensors_after
from harness.results.verdict import Finding

_SAVED_WITH = {"optimizer_state": "optimizer", "grad_scaler": "scaler"}
_SAVED_TOO_EARLY = "The scheduler was loaded. Is it saved before its step, or loaded before the optimizer?"


@dataclass(frozen=True)
class Comparison:
    went_on: Run
    restarted: Run
    way: Way
    is_repeatable: bool = False  # equal state gives equal bits, as it does on the CPU

    @cached_property
    def save(self) -> Save:
        """What all ranks saved at the step whose files the restart read."""
        read = {one.path for one in loads_of(self.restarted)}
        written = max((one.step for one in files_of(self.went_on) if one.path in read), default=0)
        saves = saves_of(self.went_on)
        step = max((one.step for one in saves if one.step <= written), default=written)
        own = [one for one in saves if one.step == step]
        has, digests = set().union(*(one.has for one in own)), set().union(*(one.digests for one in own))
        location = next((one.location for one in own), None)
        rounded = {exact: loaded for one in own for exact, loaded in one.rounded.items()}
        return Save(step=step, location=location, has=has, digests=digests, rounded=rounded)

    @property
    def is_possible(self) -> bool:
        return all(len(rank.steps) > self.save.step for rank in self.went_on.ranks)

    @cached_property
    def lost(self) -> dict[str, list[int]]:
        """The ranks that lost each kind of state.

        All of it is read before the first step after the restart, so the script need not be repeatable. Only the
        learning rate is followed further, since a scheduler that starts anew may first leave the optimizer's as it is.
        """
        cut, lost = self.save.step, dict[str, list[int]]()
        for one, other in zip(self.went_on.ranks, self.restarted.ranks, strict=True):
            first, again = one.steps[cut], real_steps(other)[0]
            kinds = set(lost_state(first, again)) - {"weights", "optimizer_state", "learning_rate"}
            for number in {step[State].optimizer_number for step in one.steps[cut:]}:
                sides = (
                    [s for s in steps if s[State].optimizer_number == number]
                    for steps in (one.steps[cut:], real_steps(other))
                )
                differences = [lost_state(*pair) for pair in zip(*sides, strict=False)]
                kinds.update({"optimizer_state"}.intersection(*differences[:1]) if differences else ())
                kinds.update("learning_rate" for found in differences if "learning_rate" in found)
            if self._lost_weights(one, other):
                kinds.add("weights")
            # These two may take thousands of steps to show in the training.
            if again[State].scheduler_steps < self._saved_on(one).scheduler_steps:
                kinds.add("learning_rate")
            if "scaler" in self.save.has and not again[State].steps_at_scale and first[State].steps_at_scale:
                kinds.add("grad_scaler")
            for kind in kinds:
                lost.setdefault(kind, []).append(one.rank)
        return {kind: lost[kind] for kind in LOSSES if kind in lost}

    def findings(self) -> list[Finding]:
        """Returns an error for each kind of state that was saved and comes back wrong, and one warning for the rest."""
        lost, save = self.lost, self.save
        wrong = [
            kind for kind, ranks in lost.items() if self.way.option.is_explicit and self._was_saved(kind, ranks[0])
        ]
        if wrong:
            return [self._error(kind, lost[kind]) for kind in (["weights"] if "weights" in wrong else wrong)]
        missing = [LOSSES[kind] for kind in lost]
        if "learning_rate" in lost and "scheduler" in save.has:
            missing[list(lost).index("learning_rate")] = ("the learning rate", _SAVED_TOO_EARLY)
        if "weights" in lost and not self._lost_beyond_rounding(lost["weights"][0]):
            missing[list(lost).index("weights")] = (
                "the exact weights",
                "They are saved in 16 bits. Save them as they are.",
            )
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

    def _saved_on(self, rank: RankEvidence) -> Save:
        """Returns the rank's own save, or that of the first rank that made one."""
        own = (one for other in (rank, *self.went_on.ranks) for one in other[Saves].saves if one.step == self.save.step)
        return next(own, self.save)

    def _lost_weights(self, one: RankEvidence, other: RankEvidence) -> list[str]:
        """Leaves out a weight that came back as it was saved, and that the script changed after the save.

        A weight may have another name after the restart, if another model is then trained first.
        """
        before, after = one.steps[self.save.step][State].weights, real_steps(other)[0][State].weights
        held, saved = set(before.values()), self.save.digests
        changed = (name for name, digest in after.items() if name in before and digest not in held)
        return [name for name in changed if after[name] not in saved or before[name] in saved]

    def _lost_beyond_rounding(self, rank: int) -> list[str]:
        """Leaves out a weight that came back from a 16-bit copy of itself."""
        one, other = self.went_on.ranks[rank], self.restarted.ranks[rank]
        before, after = one.steps[self.save.step][State].weights, real_steps(other)[0][State].weights
        return [name for name in self._lost_weights(one, other) if after[name] != self.save.rounded.get(before[name])]

    def _was_saved(self, kind: str, rank: int) -> bool:
        """The random state and the position in the data never count as saved, since few scripts restore them exactly.

        A shard is saved as part of a whole tensor, whose digest is another, so it is taken to be.
        """
        one, other, save = self.went_on.ranks[rank], self.restarted.ranks[rank], self.save
        before, after = one.steps[save.step][State], real_steps(other)[0][State]
        if kind == "weights":
            infos = tensors_of(one)
            lost = self._lost_beyond_rounding(rank)
            saved = {*save.digests, *save.rounded}
            return any(before.weights[name] in saved or (name in infos and infos[name].sharded) for name in lost)
        if kind == "learning_rate":
            return after.scheduler_steps < self._saved_on(one).scheduler_steps
        return _SAVED_WITH.get(kind) in save.has

    def _lost_moving_average(self) -> bool:
        """Whether a model that no optimizer trains changes at every step, and starts anew after the restart."""
        steps, restarted = self.went_on.ranks[0].steps[self.save.step :], real_steps(self.restarted.ranks[0])
        if len(steps) < 2:
            return False
        before, later, after = (set(step[State].untrained) for step in (steps[0], steps[-1], restarted[0]))
        lost = before - later - after - set(steps[0][State].weights.values())
        return any(self.save.rounded.get(digest) not in after for digest in lost)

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
