"""Turns one comparison into a pass, a failure or an unverified result, and says what kind of loss it saw."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from harness import wording
from harness.checks.parity import comparable, findings, limits
from harness.checks.parity.measure import Measured, measure
from harness.checks.parity.trial import Trial
from harness.errors import Unverified
from harness.instruments.loss_terms import LossTerm
from harness.instruments.replay import BackwardPass, Replayed
from harness.instruments.switches import ShareTargets
from harness.results.verdict import Finding


@dataclass
class Conclusion:
    """The outcome of one comparison. It is a match if neither `failure` nor `unverified` is set."""

    trial: Trial
    steps: list[Measured]
    base: limits.Limit
    failure: Finding | None = None
    mismatch: Measured | None = None  # the failing step, if the failure is in the gradients
    unverified: Unverified | None = None
    warnings: list[Finding] = field(default_factory=list)

    @property
    def matches(self) -> bool:
        return not (self.failure or self.unverified)

    @property
    def has_match(self) -> bool:
        return any(not step.mismatches and step.reference_norm > 0 for step in self.steps)

    @property
    def judged(self) -> list[Measured]:
        """The steps that count: all but those whose mismatch proves nothing."""
        return [step for step in self.steps if not (step.not_comparable and step.mismatches)]

    @property
    def details(self) -> dict[str, Any]:
        error = max((step.error for step in self.judged), default=0)
        return {
            "metrics": {
                "steps": len(self.judged),
                "limit": self.base.value,
                "max_error": error,
                "scratch_bytes": self.trial.recording.bytes,
            },
            "series": {"error": [step.error for step in self.steps], "limit": [step.limit for step in self.steps]},
        }

    @property
    def may_sum(self) -> bool:
        """Whether the loss may be a sum over samples, in which case one process's gradient is the copies' sum."""
        return any(_may_sum(term, one, self.trial, self._varies) for one in self._passes() for term in one.terms)

    @property
    def pools_samples(self) -> bool:
        """Whether samples interact in the loss, as in a contrastive loss or the square root of a batch's mean."""
        return any(
            one.compares_samples or any(term.kind == "nonlinear" for term in one.terms) for one in self._passes()
        )

    @property
    def mixes_samples(self) -> bool:
        return any(reference[Replayed].mixes_samples for step in self.steps for reference in step.references)

    @property
    def hides_counts(self) -> bool:
        """Whether the harness cannot see what the loss is divided by, so that a mean of unequal means would match.

        That is so if a term of the loss is opaque, if no backward pass was seen, or if the copies have different terms
        in the same step.
        """
        forms = [
            {repr([[term.name for term in one.terms] for one in own]) for own in step.passes} for step in self.steps
        ]
        return any(len(form) > 1 or form == {"[]"} for form in forms) or any(
            term.kind == "opaque" for one in self._passes() for term in one.terms
        )

    @property
    def other_targets(self) -> bool:
        return any(reference[Replayed].other_targets for step in self.steps for reference in step.references)

    def coverage(self) -> list[str]:
        """Returns the headline of a pass, followed by sentences on what it covered."""
        trial, recording = self.trial, self.trial.recording
        noisy = [step.number for step in self.steps if step.error > self.base.value]
        error = max((step.error for step in self.steps if step.number not in noisy), default=self.steps[0].error)
        tiny = set.intersection(*(set(step.too_small) for step in self.steps))
        steps, left_out = wording.count(len(self.steps), "step"), ""
        if len(self.steps) < recording.steps:
            left_out = f"As one process, the script takes only {steps}."
        elif recording.steps < max(len(rank.steps) for rank in trial.ranks.ranks):
            left_out = "Later steps were left out, because not all ranks took them."
        depends_on_ranks = any(warning.code in ("sums_averaged", "loss_from_own_batch") for warning in self.warnings)
        headline = f"{trial.job.world_size} ranks match one process for {steps} (error {error:.1e})"
        in_backward = any(own.in_backward for step in self.steps for own in step.ranks.values())
        if trial.ranks.spec.has(ShareTargets):
            headline = f"given the ranks' targets, one process matches, {steps}"
        elif in_backward:
            headline = f"gradients match one process for {steps}; updates not seen"
        sentences = [
            f"each rank matches one process on its own batch, {steps}" if depends_on_ranks else headline,
            f"That is the largest relative error of {'a gradient' if trial.job.is_script else 'the loss or a gradient'}"
            f", and the limit for {self.base.source} is {self.base.value:.0e}.",
        ]
        if in_backward:
            sentences.append("The optimizers step inside the backward pass, so their updates were not compared.")
        else:
            sentences.append("The weights match too.")
        if trial.is_joined and trial.job.is_script:
            sentences.append("One process trained on the ranks' batches, joined into one.")
        if noisy:
            sentences.append(
                f"The error is above that limit at {wording.numbered('step', noisy)}, but the model's own rounding "
                "noise explains it."
            )
        if tiny:
            sentences.append(f"The gradient of {wording.listing(sorted(tiny), 3)} was too small to compare.")
        sentences += [left_out, *self._particulars()]
        if trial.job.is_script and any(one[Replayed].was_fed for one in self.steps[0].references):
            sentences.append(
                "One process was given the ranks' batches, so the way in which they make those was not compared."
            )
        if changes := recording.changes():
            sentences.append(f"For the comparison, {wording.listing(changes)}.")
        if self.hides_counts and not trial.is_joined:
            sentences.append(
                "The harness could not see what the loss is divided by, so it would miss a mean of unequal means."
            )
        return sentences

    def _particulars(self) -> Iterator[str]:
        """Sentences on scripts that are not plain data parallelism."""
        trial, comparisons = self.trial, [one for step in self.steps for one in step.comparisons.values()]
        if parts := {part.name for own in trial.replay.parts.values() for part in own.values()}:
            yield f"The ranks hold parts of {wording.count(len(parts), 'tensor')}, which one process was given joined."
        if any(one.updates for one in comparisons):
            yield (
                "The optimizer reduces the gradients itself, so their mean was compared, and each update to within 5%."
            )
        if trial.ranks.spec.has(ShareTargets):
            yield "One process was given the ranks' targets, so the way in which they make those was not compared."
        if any(findings.scales_linearly(trial, step) for step in self.steps):
            yield f"The learning rate is {trial.shares} times that of one process, as the linear scaling rule has it."

    def _passes(self) -> Iterator[BackwardPass]:
        return (one for step in self.steps for passes in step.passes for one in passes)

    def _varies(self, name: str) -> bool:
        """Whether the term of this name has different divisors in different passes, as a count of tokens does."""
        return (
            len(
                {
                    tuple(term.divisors)
                    for one in self._passes()
                    for term in [own for own in one.terms if own.name == name][:1]
                }
            )
            > 1
        )


def conclude(trial: Trial, rounds_alike: bool = False) -> Conclusion:
    """Returns what the trial shows: its first failure that the user has not accepted, or else why it cannot pass.

    A step is examined in causal order: weights that changed since the last step, the gradients, the optimizer's
    settings, and then the updated weights. `rounds_alike` says that autocast rounds the same way in both runs, so that
    its dtype need not raise the limit. No noise is then measured, since a repeat in full precision settles more.
    """
    steps, base = measure(trial), limits.base_limit(trial, rounds_alike)
    comparable.mark_incomparable_steps(trial, steps, base.value)
    limits.set_limits(trial, steps, base, measures_noise=not rounds_alike)
    found = Conclusion(trial, steps, base)
    # A rate that follows the linear scaling rule may still warm up from a fixed value, or decay to one.
    scales_linearly = any(findings.scales_linearly(trial, step) for step in steps)
    for step in steps:
        of_gradients, of_settings = findings.of_gradients(trial, step, base), findings.of_settings(trial, step)
        if of_settings and of_settings.severity == "warning" and not scales_linearly:
            found.warnings = found.warnings or [of_settings]
        errors = (
            findings.of_weights(step, between_steps=True),
            of_gradients,
            of_settings if of_settings and of_settings.severity == "error" and not step.unverified else None,
            findings.of_weights(step, between_steps=False),
        )
        if failure := next((one for one in errors if one and ("parity", one.code) not in trial.job.accept), None):
            found.failure, found.mismatch = failure, step if failure is of_gradients else None
            return found
        if step.cannot_pass:
            break
    of_step = next((step.unverified for step in steps if step.unverified), None)
    found.unverified = (
        of_step or trial.unfinished() or limits.too_coarse(trial, steps, base) or trial.recording.cut_short()
    )
    if not found.unverified and not any(step.reference_norm > 0 for step in steps):
        hint = "Give the optimizer the model's parameters, and do not call zero_grad between backward and the step."
        found.unverified = Unverified(
            "no_gradients", "the gradient was zero in every step that could be compared", hint
        )
    if found.matches:
        found.warnings += filter(None, [findings.of_batch_norm(trial)])
    return found


def _may_sum(term: LossTerm, one: BackwardPass, trial: Trial, varies: Callable[[str], bool]) -> bool:
    """Whether this loss term may be a sum over the batch, and not a mean.

    An opaque term may be, and so may a mean that is multiplied by the batch size. For a sum, the divisor decides:
    `loss.sum() / len(batch)` is a mean, because the divisor follows the batch, while `loss.sum()` and `loss.sum() /
    GLOBAL_BATCH` are sums, because it is a constant.
    """
    if term.kind == "opaque":
        return True
    if term.kind == "mean":
        return one.samples > 1 and one.samples in term.multipliers
    if term.kind != "sum":
        return False
    divisor = math.prod(term.divisors) / math.prod(factor for factor in term.multipliers if 0 < factor < 1)
    if trial.is_joined:  # a divisor that did not grow with the batch is a constant
        return any(theirs.divisors == term.divisors for theirs in one.rank_terms)
    if trial.batch_ratio < 1.5:
        return divisor == 1
    # The copy got a rank's batch, while the script as one process expects a larger one. A divisor that is a multiple
    # of that larger size, and never varies, is therefore a constant in the script.
    own_batch = round(one.samples * trial.batch_ratio) or 1
    return divisor < one.samples or (
        round(divisor) % own_batch == 0 and term.size not in term.divisors and not varies(term.name)
    )
