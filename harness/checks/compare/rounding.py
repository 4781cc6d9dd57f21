"""Decides whether a workload trains as its base does: identically, equally up to rounding, or differently."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from harness import wording
from harness.checks.compare import findings
from harness.checks.compare.measure import (
    OF_BACKWARD,
    OF_FORWARD,
    PLAINLY_ROUNDING,
    Error,
    is_persistent,
    steps_of,
    typical_size,
)
from harness.checks.compare.paired_runs import PairedRuns
from harness.checks.compare.records import Compared, DropoutUsed, Pairs
from harness.checks.compare.replays import Replayed, Replays
from harness.errors import Unverified
from harness.evidence.run import Run
from harness.instruments.gradients import Gradients
from harness.instruments.samples import Samples
from harness.instruments.weights import Weights
from harness.judging.reruns import first_divergence
from harness.results.verdict import Finding

_COARSEST = 5e-3  # an error that is larger in most steps could hide a real change, whatever explains it
_INITIAL_UNITS = 16  # times the least limit; a generator's functions, such as erfinv, round differently by version
_OF_GRADIENTS = (*OF_FORWARD, *OF_BACKWARD)


@dataclass
class Outcome:
    findings: list[Finding] = field(default_factory=list)
    unverified: Unverified | None = None  # why, even without an error among the findings, it must not pass
    is_identical: bool = False
    notes: list[str] = field(default_factory=list)
    errors: list[Error] = field(default_factory=list)
    pairs: Pairs = field(default_factory=Pairs)


def is_unseeded(trial: PairedRuns) -> bool:
    """Whether two runs of the base were given other weights, samples or random numbers. Kernels may round at will."""

    def given(run: Run) -> list[object]:
        initial = [(rank.steps[0][Weights].initial, f"{rank.steps[0].loss or 0:.3e}") for rank in run.ranks]
        return [initial, [step[Samples].rows for rank in run.ranks for step in rank.steps]]

    if _given_the_same(trial.own[0], trial.other[0]):
        return False
    if len(trial.other) < 2:
        trial.add_round()
    return given(trial.other[0]) != given(trial.other[1])


def compare_steps(trial: PairedRuns) -> Outcome:
    own, base = trial.own[0], trial.other[0]
    if _is_identical(own, base):
        return Outcome(is_identical=True)
    replays = Replays(trial)
    replayed = replays.replay()
    if not steps_of(replayed.run):
        replays.require_whole(replayed)
    outcome = Outcome(list(findings.of_tensors(replayed.pairs)), pairs=replayed.pairs)
    if replayed.pairs.missing or replayed.pairs.extra:
        outcome.unverified = Unverified(
            "not_compared", "the steps of models with different parameters were not compared"
        )
        return outcome
    outcome.findings += findings.of_precision(own, base, replayed.pairs)
    try:
        _judge_replay(replays, replayed, outcome)
    except Unverified as error:
        outcome.unverified = error
    outcome.findings += findings.of_step_count(own, base)
    outcome.findings.sort(key=lambda finding: (finding.severity == "warning", finding.step or 0))
    if renamed := [f"{old} is now {new}" for old, new in replayed.pairs.renamed.items()]:
        outcome.notes.append(f"Renamed tensors were paired by their shapes and order: {wording.listing(renamed, 3)}.")
    if has_dropout := any(rank[DropoutUsed].was_used for rank in replays.recorded.ranks):
        outcome.notes.append("Dropout was compared by its place and probability, and not by its masks.")
    if has_autocast := findings.has_mixed_precision(base) and not replays.keeps_autocast:
        outcome.notes.append("The steps were compared with mixed precision off.")
    outcome.is_identical = not (has_dropout or has_autocast or any(error.size for error in outcome.errors))
    return outcome


def by_module(outcome: Outcome) -> dict[str, Error]:
    """Each module's gradient error that comes nearest to its limit, or goes furthest beyond it."""
    found = defaultdict(list)
    for error in outcome.errors:
        if error.quantity == "gradient":
            name = outcome.pairs.renamed.get(error.tensor, error.tensor)
            found[name.rpartition(".")[0] or name].append(error)
    return {module: max(errors, key=lambda one: one.size / one.limit) for module, errors in found.items()}


def _judge_replay(replays: Replays, replayed: Replayed, outcome: Outcome) -> None:
    """The initial weights, the data, the gradients and the updates are judged apart, and each may give a finding."""
    pairs = replayed.pairs
    initial = [error for error in replayed.errors if error.step == 1 and error.quantity == "weights"]
    if unlike := [error for error in initial if error.size > _INITIAL_UNITS * error.floor]:
        outcome.findings.append(findings.of_initial_weights(unlike, pairs))
    settings = findings.of_settings(replayed.run, replayed.errors, pairs)
    replayed = _with_the_same_inputs(replays, replayed, outcome)
    errors = outcome.errors = list(_comparable(replays, replayed))
    replays.set_limits([error for error in errors if not (settings and error.quantity == "update")])
    over = [error for error in errors if error.is_over]
    if of_gradients := [error for error in over if error.quantity in _OF_GRADIENTS]:
        outcome.findings += _of_gradients(replays, replayed, errors, of_gradients)
    else:
        outcome.findings += _of_near_rounding(replays, replayed, errors)
    if settings:
        outcome.findings.append(settings)
    others = [
        error for error in over if error.quantity not in _OF_GRADIENTS and not (settings and error.quantity == "update")
    ]
    if others:
        outcome.findings.append(findings.of_update(min(others, key=lambda one: (one.step, -one.size)), pairs))
    replays.require_whole(replayed)
    _require_evidence(replays, replayed, errors)


def _with_the_same_inputs(replays: Replays, replayed: Replayed, outcome: Outcome) -> Replayed:
    """Reports other data or random numbers, and then returns a replay that is given the base's.

    They count only in a step whose gradients differ: a model may take its inputs in another form, to the same effect.
    """
    steps = range(1, steps_of(replayed.run) + 1)
    other_data = [step for step in steps if replays.has_other_samples(replayed, step)]
    other_state = [step for step in steps if any(one.has_other_random_state for one in _compared(replayed.run, step))]
    in_doubt = {*other_data, *other_state}
    suspects = [error for error in replayed.errors if error.step in in_doubt and error.quantity in ("loss", "gradient")]
    replays.set_limits(suspects)
    differing = sorted({error.step for error in suspects if error.is_over and error.quantity == "gradient"})
    of_data = next((step for step in differing if step in other_data), None)
    of_state = (
        other_state[0] if other_state and any(rank[DropoutUsed].was_used for rank in replayed.run.ranks) else None
    )
    fed = replays.replay(feeds_inputs=True) if differing else replayed
    if differing and not of_data:
        before, after = (
            typical_size([e for e in one.errors if e.step in differing], "gradient") for one in (replayed, fed)
        )
        fed, of_state = (fed, differing[0]) if after < before / 10 else (replayed, of_state)
    if of_data:
        outcome.findings.append(findings.of_samples(of_data))
    if of_state and not (of_data and of_data <= of_state):
        outcome.findings.append(findings.of_random_numbers(of_state))
    return replace(fed, steps_with_other_data=frozenset(other_data) & frozenset(differing))


def _comparable(replays: Replays, replayed: Replayed) -> Iterator[Error]:
    """Leaves out the errors that only follow from other weights or inputs, which have findings of their own."""
    by_step = defaultdict(list)
    for error in replayed.errors:
        by_step[error.step].append(error)
    for step, errors in by_step.items():
        left_out = {"input", "target", *(["weights"] if step == 1 else ())}
        seen = {error.quantity: error for error in errors}
        if step == 1 and any(one.began_late for one in _compared(replayed.run, step)):
            left_out |= {*_OF_GRADIENTS, "buffer"}
        if step in replayed.steps_with_other_data:
            if "input" not in seen or replays.has_other_split(replayed, step):
                left_out |= {*_OF_GRADIENTS, "buffer"}
            elif "target" not in seen and typical_size(errors, "gradient") > PLAINLY_ROUNDING:
                left_out |= {"loss", "unclipped", "gradient"}  # a loss written by hand kept its own targets
        elif not replayed.feeds_inputs and ("input" not in seen or seen["input"].is_over):
            left_out |= {"output"}  # the same samples may be in another order
        yield from (error for error in errors if error.quantity not in left_out)


def _of_gradients(
    replays: Replays, replayed: Replayed, errors: Sequence[Error], over: list[Error]
) -> Iterator[Finding]:
    """A difference only in the outputs or the loss is a warning, if the gradients agree beyond doubt."""
    gradients = [error for error in over if error.quantity in OF_BACKWARD]
    steps = {error.step for error in over}
    beside = [error for error in errors if error.quantity == "gradient" and error.step in steps]
    if beside and not gradients and typical_size(beside, "gradient") <= PLAINLY_ROUNDING:
        yield findings.of_harmless_values(over)
        return
    step = (gradients or over)[0].step
    in_step = [error for error in over if error.step == step]
    worst = max(in_step, key=lambda one: (one in gradients, bool(one.only_in), one.quantity == "gradient", one.size))
    culprit = replays.culprit(replayed, worst)
    was_clipped = any(error.quantity == "unclipped" and error.step == step for error in errors)
    yield findings.of_gradients(in_step, worst, culprit, replayed.pairs, was_clipped)


def _of_near_rounding(replays: Replays, replayed: Replayed, errors: Sequence[Error]) -> Iterator[Finding]:
    """Warns of gradients that are within their limits, but in most steps beyond what one rounding unit explains.

    A less exact kernel looks like that, and so does a very small change, such as GELU's approximation by tanh.
    """
    beyond = [error for error in errors if error.quantity == "gradient" and error.size > error.least_limit]
    if beyond and is_persistent({error.step for error in beyond}, beyond[0].step, replays.steps):
        worst = min(beyond, key=lambda error: (error.step, error.least_limit / error.size))
        yield findings.of_near_rounding(worst, replays.culprit(replayed, worst), replayed.pairs)


def _require_evidence(replays: Replays, replayed: Replayed, errors: Sequence[Error]) -> None:
    steps = range(1, steps_of(replayed.run) + 1)
    if names := sorted({name for step in steps for one in _compared(replayed.run, step) for name in one.uncompared}):
        message = f"the two shard {wording.listing(names)} in ways that cannot be laid over each other"
        raise Unverified("other_sharding", message, "Compare two runs that split the model in the same way.")
    if not {"gradient", "update"} <= {error.quantity for error in errors}:
        raise Unverified("not_compared", "no step's gradients and updates could be compared with the base's")
    if (size := typical_size(errors, "gradient")) > _COARSEST:
        message = (
            f"the gradients differ by {size:.1e} in a typical step; rounding explains that, but it could hide a change"
        )
        raise Unverified("too_coarse", message, "Compare the two with their weights in float32.")


def _compared(run: Run, step: int) -> list[Compared]:
    return [rank.steps[step - 1][Compared] for rank in run.ranks]


def _given_the_same(own: Run, base: Run) -> bool:
    def given(run: Run) -> list[object]:
        initial = [sorted(rank.steps[0][Weights].initial.values()) for rank in run.ranks]
        return [initial, [step[Samples].rows for rank in run.ranks for step in rank.steps]]

    return given(own) == given(base)


def _is_identical(own: Run, base: Run) -> bool:
    """Under a learning rate of zero any two runs keep the same weights, so the rest must be equal too."""

    def computed(run: Run) -> str:
        steps = (step for rank in run.ranks for step in rank.steps)
        return repr([(step.loss, step.learning_rates, sorted(step[Gradients].norms.items())) for step in steps])

    return not first_divergence(own, base) and computed(own) == computed(base)
