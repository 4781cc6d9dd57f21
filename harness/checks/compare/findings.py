"""Says in words how a workload differs from its base."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from harness import wording
from harness.checks.compare.first_operator import Culprit
from harness.checks.compare.measure import Error, steps_of
from harness.checks.compare.records import Compared, Pairs
from harness.evidence.run import Run
from harness.instruments.precision import Precision
from harness.judging.ranks import tensors_of
from harness.results.verdict import Finding

_PHASES = {"forward": "the forward pass", "loss": "the loss", "backward": "the backward pass"}


def of_tensors(pairs: Pairs) -> Iterator[Finding]:
    def shown(tensors: Mapping[str, list[int]]) -> str:
        return wording.listing(f"{name} {shape}" for name, shape in tensors.items())

    if pairs.missing or pairs.extra:
        sides = (("the base", pairs.missing), ("the workload", pairs.extra))
        yield Finding(
            code="missing_tensor" if pairs.missing else "extra_tensor",
            message="changed: " + "; ".join(f"only {who} has {shown(held)}" for who, held in sides if held),
            tensor=next(iter(pairs.extra or pairs.missing)),
            look_at=("tensor",) if pairs.extra else (),
            hint="The steps of models with different parameters cannot be compared.",
        )
    elif pairs.missing_buffers or pairs.extra_buffers:
        names = (("the base", pairs.missing_buffers), ("the workload", pairs.extra_buffers))
        message = "; ".join(f"only {who} has the buffers {wording.listing(held)}" for who, held in names if held)
        yield Finding(code="other_buffers", severity="warning", message=message, hint="Old checkpoints may not load.")


def of_precision(own: Run, base: Run, pairs: Pairs) -> Iterator[Finding]:
    """The replay switches mixed precision off, so the runs that were left alone must show a change of it."""
    ours, theirs = _precision(own), _precision(base)
    own_tensors = tensors_of(own.ranks[0])
    for name, info in tensors_of(base.ranks[0]).items():
        if (other := own_tensors.get(pairs.renamed.get(name, name))) and other.dtype != info.dtype:
            ours["the weights' dtype"], theirs["the weights' dtype"] = other.dtype, info.dtype
    if changes := [f"{key} is {ours[key]}, and {theirs[key]} in the base" for key in ours if ours[key] != theirs[key]]:
        hint = "If that is intended, add --accept compare:precision."
        yield Finding(code="precision", message=f"changed in precision: {'; '.join(changes)}", hint=hint)


def has_mixed_precision(run: Run) -> bool:
    return set(_precision(run).values()) != {"off"}


def of_step_count(own: Run, base: Run) -> Iterator[Finding]:
    for one, other in zip(own.ranks, base.ranks, strict=True):
        if len(one.steps) != len(other.steps):
            message = f"changed: the workload took {len(one.steps)} steps, and the base {len(other.steps)}"
            yield Finding(code="step_count", message=message, step=min(len(one.steps), len(other.steps)) + 1)
            return


def of_initial_weights(errors: Sequence[Error], pairs: Pairs) -> Finding:
    names = [pairs.renamed.get(error.tensor, error.tensor) for error in errors]
    return Finding(
        code="initial_weights",
        message=f"changed before step 1, in the initial weights: {wording.listing(names)}, by {errors[0].size:.1e}",
        step=0,
        tensor=names[0],
        actual=errors[0].size,
        look_at=("tensor", "seed"),
        hint="Compare the seed, the initialisation, and the order in which the layers are built.",
    )


def of_samples(step: int) -> Finding:
    return Finding(
        code="samples",
        message=f"changed from step {step}, in the data: it trains on other inputs or targets than the base",
        step=step,
        look_at=("sampler", "loader", "dataset", "forward"),
        hint="Compare the sampler and its seed, the batch size, and the preprocessing.",
    )


def of_random_numbers(step: int) -> Finding:
    return Finding(
        code="random_numbers",
        message=f"changed from step {step}, in the random numbers: the model draws others than the base's",
        step=step,
        look_at=("seed", "forward"),
        hint="Compare the seeds, and what else draws from torch's generator.",
    )


def of_gradients(
    errors: Sequence[Error], worst: Error, culprit: Culprit | None, pairs: Pairs, was_clipped: bool
) -> Finding:
    """`errors` are those above their limits in the first step that has any."""
    of_forward = {error.quantity: error for error in errors if error.quantity in ("output", "loss")}
    phase = "forward" if "output" in of_forward else "loss" if of_forward else "backward"
    phase = culprit.phase if culprit and (culprit.phase != "backward" or not of_forward) else phase
    sizes = [f"the {name} differs by {error.size:.1e}" for name, error in of_forward.items() if error is not worst]
    place, kinds = _PHASES[phase], {"forward": ("forward",), "loss": ("loss",), "backward": ("backward",)}[phase]
    if culprit and culprit.phase == phase:
        place += f", at {culprit}"
    elif phase == "backward" and not any(error.quantity == "unclipped" for error in errors) and was_clipped:
        place, kinds = "the clipping of the gradients", ("clipping",)
    location = culprit.entry.location if culprit and culprit.phase == phase else None
    return Finding(
        code="forward" if phase == "forward" else "loss" if phase == "loss" else "backward",
        message=f"changed from step {worst.step}, in {place}: {_size(worst, pairs)}",
        hint=wording.sentence(f"in that step, {wording.listing(sizes)}") if sizes else None,
        location=location,
        look_at=() if location else kinds,
        **_facts(worst, pairs),
    )


def of_update(worst: Error, pairs: Pairs) -> Finding:
    if worst.quantity == "update":
        message = f"changed from step {worst.step}, in the optimizer: from the same gradients, {_size(worst, pairs)}"
        return Finding(code="optimizer", message=message, look_at=("update", "optimizer"), **_facts(worst, pairs))
    place = "a buffer" if worst.quantity == "buffer" else "what follows the last update"
    message = f"changed from step {worst.step}, in {place}: {_size(worst, pairs)}"
    return Finding(code="weights", message=message, look_at=("tensor", "step"), **_facts(worst, pairs))


def of_settings(replay: Run, errors: Sequence[Error], pairs: Pairs) -> Finding | None:
    """A hyperparameter counts even if it has had no effect yet. Two kinds of optimizer may mean other things by it."""
    updates = [error for error in errors if error.quantity == "update" and error.is_over]
    for step in range(1, steps_of(replay) + 1):
        for compared in (rank.steps[step - 1][Compared] for rank in replay.ranks):
            own, base = compared.optimizers
            if not (compared.settings if own == base else any(error.step == step for error in updates)):
                continue
            changes = [f"it is {own}, and {base} in the base"] if own != base else []
            changes += [
                f"{one.name}{one.of_some} is {_numbers(one.own)}, and {_numbers(one.base)} in the base"
                for one in compared.settings
            ]
            first = max(updates, key=lambda error: (-error.step, error.size), default=None)
            is_rate = [one.name for one in compared.settings] == ["lr"]
            return Finding(
                code="learning_rate" if is_rate else "optimizer",
                message=f"changed from step {step}, in the optimizer: {'; '.join(changes)}",
                hint=wording.sentence(f"in step {first.step}, {_size(first, pairs)}") if first else None,
                step=step,
                tensor=compared.settings[0].tensor if compared.settings else None,
                look_at=("schedule", "optimizer") if is_rate else ("optimizer",),
            )
    return None


def of_harmless_values(errors: Sequence[Error]) -> Finding:
    first = errors[0]
    size = statistics.median(error.size for error in errors if error.quantity == first.quantity)
    message = f"from step {first.step}, the {first.quantity} differs by {size:.1e}, although the gradients agree"
    return Finding(code="other_values", severity="warning", message=message, step=first.step)


def of_near_rounding(worst: Error, culprit: Culprit | None, pairs: Pairs) -> Finding:
    message = (
        f"in most steps the gradients differ by more than usual rounding: in step {worst.step} by {worst.size:.1e}, "
        f"against {worst.least_limit:.1e}" + (f", beginning at {culprit}" if culprit else "")
    )
    return Finding(
        code="near_rounding",
        severity="warning",
        message=message,
        location=culprit.entry.location if culprit else None,
        hint="That is a less exact kernel or a very small change. A larger model, or trained weights, may tell which.",
        **_facts(worst, pairs),
    )


def _size(error: Error, pairs: Pairs) -> str:
    name = pairs.renamed.get(error.tensor, error.tensor)
    if error.only_in:
        return f"{name} gets a gradient only in the {error.only_in}"
    subjects = {"gradient": f"the gradient of {name}", "unclipped": f"the unclipped gradient of {name}"}
    subjects |= {"update": f"the update of {name}", "output": "the output", "loss": "the loss"}
    return f"{subjects.get(error.quantity, name)} differs by {error.size:.1e}, and rounding explains {error.limit:.1e}"


def _facts(error: Error, pairs: Pairs) -> dict[str, Any]:
    return {
        "step": error.step,
        "rank": error.ranks[0] if len(error.ranks) == 1 else None,
        "ranks": error.ranks,
        "tensor": pairs.renamed.get(error.tensor, error.tensor) or None,
        "expected": error.limit,
        "actual": error.size,
    }


def _numbers(numbers: Sequence[float]) -> str:
    text = ", ".join(f"{number:.7g}" for number in numbers)
    return f"({text})" if len(numbers) > 1 else text


def _precision(run: Run) -> dict[str, str]:
    rank = run.ranks[0]
    found = {"mixed precision": rank[Precision].autocast or "off"}
    found["16-bit gradient reduction"] = rank[Precision].reduced_in or "off"
    is_on_gpu = str(rank.environment.get("device")).startswith("cuda")
    found["TF32"] = "on" if is_on_gpu and rank.ended and rank.ended.settings.get("matmul_tf32") else "off"
    return found
