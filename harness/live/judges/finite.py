"""Finds the rank on which a NaN began, before the gradients' reduction spread it to all."""

from collections.abc import Iterator

from harness import wording
from harness.evidence.position import Locator
from harness.judging.base import Judgement, passed, unverified
from harness.live.judges import Judge
from harness.live.ranks import Ranks, numbers
from harness.results.verdict import Finding

_LOSSES_IN_A_ROW = 100
_SECONDS_FOR_OTHERS = 2  # a rank with an earlier NaN may report later


class Finite(Judge):
    """A loss or gradient that is not finite is no fault yet, since GradScaler and many scripts skip that step.

    It is one when a weight is then NaN, or when 100 losses in a row are not finite. The culprit is the rank whose own
    loss or gradient went wrong first: if that is rank 2 in step 150, the others follow only in step 151.
    """

    check = "finite"

    def __init__(self, ranks: Ranks) -> None:
        super().__init__(ranks)
        self._proved_at: float | None = None
        self._has_told = False

    def judge(self, now: float, is_over: bool) -> Iterator[Finding]:
        bad = [(rank, rank.not_finite) for rank in self.ranks.values() if rank.not_finite]
        if self._has_told or not any(one.weight or one.losses_in_a_row >= _LOSSES_IN_A_ROW for _, one in bad):
            return
        self._proved_at = self._proved_at or now
        if not is_over and now - self._proved_at < _SECONDS_FOR_OTHERS:
            return
        self._has_told = True
        # Within a step the loss comes before the gradient.
        rank, first = min(bad, key=lambda pair: (pair[1].step, pair[1].what != "loss", pair[0].number))
        origins = numbers(other for other, one in bad if (one.step, one.what) == (first.step, first.what))
        weight = next((one.weight for _, one in bad if one.weight), None)
        is_everywhere = len(origins) == len(self.ranks) > 1
        who = "every rank" if is_everywhere else wording.ranks(origins)
        result = f"and now {weight} holds NaN" if weight else "and it has not been finite since"
        hint = "Look at that rank's samples in that step, and for a root, log or norm taken at 0."
        if is_everywhere:
            hint = "Look at the step before: at its learning rate, its gradients and the optimizer's epsilon."
        yield Finding(
            code="gradient_not_finite" if weight else "never_finite_again",
            message=f"in step {first.step}, the {first.what} was not finite on {who}, {result}",
            rank=None if is_everywhere else rank.number,
            ranks=origins,
            step=first.step,
            tensor=weight,
            location=Locator(rank.hello.cwd).display(first.location) if first.location else None,
            hint=hint,
        )

    def conclude(self) -> Judgement:
        if bad := [rank for rank in self.ranks.values() if rank.not_finite]:
            step = min(rank.not_finite.step for rank in bad if rank.not_finite)
            message = f"a loss or gradient of {wording.ranks(numbers(bad))} was not finite in step {step}"
            return unverified("not_watched", f"{message}, and the job ended before its effect showed")
        if not (losses := sum(rank.losses for rank in self.ranks.values())):
            return unverified("not_watched", "no backward pass began at a loss of one number")
        return passed(f"no lasting NaN showed in {wording.count(losses, 'loss', 'losses')}")
