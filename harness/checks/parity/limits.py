"""How large an error rounding can explain: first by the dtype, and then by the model's own measured noise."""

import statistics
from dataclasses import dataclass

from harness.checks.parity.measure import Measured, errors
from harness.checks.parity.trial import Trial
from harness.checks.training import tensors_of
from harness.errors import Unverified

_BY_DTYPE = {"float64": 1e-11, "float32": 5e-5, "float16": 5e-3, "bfloat16": 3e-2}
_COARSEST_FOR_SCRIPTS = 5e-3  # half the subtlest real fault that was tried
_ABOVE_NOISE = 4
# (rounding units, pattern). Each is tried with both signs, so a ReLU that sits on its edge switches in one of them.
_PERTURBATIONS = ((1, 0), (32, 1), (32, 2))


@dataclass(frozen=True)
class Limit:
    value: float
    source: str


def base_limit(trial: Trial) -> Limit:
    """By the narrowest dtype that computed or carried a gradient."""
    first = trial.anchored.ranks[0]
    trained = {name for step in first.steps for name in step.gradient_norms}
    dtypes = {info.dtype for name, info in tensors_of(first).items() if name in trained}
    for traits in (rank.traits for rank in trial.anchored.ranks):
        seen = (traits.autocast if trial.anchoring.autocast else None, traits.computed_in, traits.reduced_in)
        dtypes.update(filter(None, seen))
    if trial.job.is_script:
        dtypes.add("float32")  # a script's float64 model may still meet a float32 value
    narrowest = max(dtypes & _BY_DTYPE.keys(), key=_BY_DTYPE.__getitem__, default="float32")
    return Limit(_BY_DTYPE[narrowest], narrowest)


def set_limits(trial: Trial, steps: list[Measured], base: Limit) -> None:
    """Raises a step's limit only by what perturbing the weights does to that very step."""
    for step in steps:
        step.limit = base.value
    for size, pattern in _PERTURBATIONS:
        for sign in (1, -1):
            suspects = [step for step in steps if not step.obstacle and step.error > step.limit and not step.one_sided]
            if not suspects or _is_persistent(suspects, steps):
                return
            run = trial.alone(
                "noise", suspects[-1].number, role="follow", perturbation=sign * size, perturbation_seed=pattern
            )
            for step, noisy in zip(steps, run.ranks[0].steps, strict=False):
                if (
                    step in suspects
                    and noisy.comparison
                    and noisy.rows == step.reference.rows
                    and noisy.drew == step.reference.drew
                ):
                    step.noise = max(step.noise or 0.0, *errors(noisy.comparison.gradients).values())
                    step.limit = max(base.value, _ABOVE_NOISE * step.noise)
                elif step in suspects and noisy.comparison and step.noise is None:
                    step.noise = 0.0


def too_coarse(trial: Trial, steps: list[Measured], base: Limit) -> Unverified | None:
    """A script does not pass on errors as large as real faults are."""
    typical = (
        statistics.median(step.error for step in steps if not step.obstacle or step.error <= step.limit) if steps else 0
    )
    if not trial.job.is_script or typical <= _COARSEST_FOR_SCRIPTS:
        return None
    return Unverified(
        "too_noisy",
        f"the gradients differ by {typical:.1e} in a typical step; rounding in {base.source} explains that, "
        "but a fault could hide in it",
        "Check the script in a wider dtype.",
    )


def _is_persistent(suspects: list[Measured], steps: list[Measured]) -> bool:
    """Switches are sporadic. An error far above the noise in most steps needs no further measuring."""
    far_above = [step for step in suspects if step.noise is not None and step.error > 100 * step.noise]
    return (
        len(far_above) >= 3
        and 4 * len(far_above) >= 3 * len(steps)
        and far_above[0] is suspects[0]
        and (suspects[0].error >= min(step.error for step in far_above[1:]) / 10)
    )
