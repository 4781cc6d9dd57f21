"""`repeatable`: a second run gives the same parameters and buffers at every step."""

import math
from collections.abc import Mapping

from harness import torch_messages, wording
from harness.evidence.run import RankEvidence, Run
from harness.evidence.spec import RunSpec, Training
from harness.instruments.faults import InjectFaults
from harness.instruments.generators import Draws, Seeds
from harness.instruments.gradients import Gradients
from harness.instruments.switches import PoisonEmptyTensors, UseDeterministicKernels
from harness.instruments.weights import Weights
from harness.judging.base import Definition, Judgement, Runs, failed, passed, records, require_complete, unverified
from harness.judging.extra_runs import explain, unanswered
from harness.judging.operators import with_differing_operator
from harness.judging.reruns import RECORDERS, Divergence, first_divergence, same_samples, second_spec, tensors_after
from harness.judging.training import get_training_run, require_training, training_program
from harness.results.verdict import Finding
from harness.scenario.job import Job, Script
from harness.scenario.options import Options

_MOST_ROUNDING = 0.03  # as in bfloat16
_SEED = "To use the harness's seed, put {seed} in the script's arguments, or read HARNESS_SEED."
_GENERATORS = {
    "torch": "torch's generator is not seeded. Call torch.manual_seed before building the model.",
    "cuda": "torch's CUDA generator is not seeded.",
    "numpy": "numpy's global generator is not seeded. Call numpy.random.seed.",
    "python": "Python's generator is not seeded. Call random.seed.",
}


class RepeatableOptions(Options):
    pass


def judge(job: Job, options: RepeatableOptions, runs: Runs) -> Judgement:
    first = get_training_run(runs, runs.main)
    require_complete(first)
    second = runs.get(second_spec(job, runs))
    if divergence := first_divergence(first, second, to_the_end=second.complete):
        return _explain(job, runs, first, second, divergence)
    require_training(first)
    if not second.complete:
        raise unanswered(second, "whether the first one repeats")
    steps = first.most_steps
    last = first.ranks[0].steps[-1]
    warned = _nondeterministic_ops(first)
    return passed(
        f"a second run was identical, bit for bit, for {wording.count(steps, 'step')}",
        f"The check compared {wording.count(len(tensors_after(last)), 'tensor')} after each step.",
        f"Other runs may still differ, because {wording.listing(warned)} can be nondeterministic." if warned else "",
        metrics={"steps": steps},
    )


def _with_deterministic_kernels(job: Job, runs: Runs, difference: str, change: float | None) -> Judgement:
    """Returns the judgement of two more runs, for a script whose CUDA kernels may add up in any order.

    Most scripts use such a kernel, as in the backward pass of attention or of a convolution. If two runs with torch's
    deterministic kernels are identical, and the first two differed by little, rounding is taken to be the cause.
    """

    def run(name: str, falls_back_to_cpu: bool, is_second: bool = False) -> Run:
        faults = [] if is_second else job.step_faults
        kernels = UseDeterministicKernels(falls_back_to_cpu=falls_back_to_cpu)
        program = training_program(job, runs.job_env, swap_hash_seeds=is_second)
        program = program.with_instruments(*RECORDERS, kernels, InjectFaults(faults=faults))
        return runs.get(RunSpec(name=name, world_size=job.world_size, program=program, counts_for_liveness=False))

    first = run("deterministic kernels", falls_back_to_cpu=False)
    lacks_kernel = any(rank.ended and torch_messages.NONDETERMINISTIC in rank.ended.message for rank in first.ranks)
    if lacks_kernel:
        first = run("deterministic kernels", falls_back_to_cpu=True)
    second = run("deterministic kernels again", lacks_kernel, is_second=True) if first.complete else first
    if not (second.complete and all(rank.steps for rank in second.ranks)):
        raise unanswered(second, f"whether CUDA's rounding is why {difference},")
    if divergence := first_divergence(first, second):
        return _explain(job, runs, first, second, divergence)
    require_training(first)
    if change is None or change > _MOST_ROUNDING:
        size = "no gradient shows by how much" if change is None else f"a gradient's norm changes by {change:.0%}"
        message = f"{difference}; {size}, but two runs with deterministic kernels agree"
        return unverified(
            "determinism_off", message, "Look for a race between streams, or a GPU that errs now and then."
        )
    steps = first.most_steps
    return passed(
        f"with deterministic kernels, two runs were identical for {wording.count(steps, 'step')}",
        "As the script is written, its runs differ, by no more than the rounding of CUDA's kernels can explain.",
        metrics={"steps": steps},
    )


def _gradient_change(first: Run, second: Run, step: int) -> float | None:
    """Returns the largest relative change of a gradient's norm, or None if no finite norms can be compared.

    A hundredth of the whole norm keeps tiny ones out.
    """
    changes = []
    for one, other in zip(first.ranks, second.ranks, strict=True):
        if min(len(one.steps), len(other.steps)) >= step:
            ours, theirs = one.steps[step - 1][Gradients].norms, other.steps[step - 1][Gradients].norms
            if floor := math.hypot(*ours.values()) / 100:
                changes += [abs(norm - theirs.get(name, 0)) / (norm + floor) for name, norm in ours.items()]
    return max(changes) if changes and all(map(math.isfinite, changes)) else None


def _explain(job: Job, runs: Runs, first: Run, second: Run, divergence: Divergence) -> Judgement:
    """Returns the judgement for two runs that diverge, with the most likely cause.

    The code names the first thing that differs: the initial weights, the samples, the number of steps, or else the
    arithmetic. The hint names an unseeded generator, or Python's hash seed if a third run shows that to be the cause. A
    script that sets no seed at all gets only a warning, unless the user named the checks.
    """
    one, other = first.ranks[divergence.ranks[0]], second.ranks[divergence.ranks[0]]
    tensors, unseeded = wording.listing(divergence.tensors), _unseeded(first, second, divergence)
    resampled = [
        (step.number, rank.rank)
        for rank, again in zip(first.ranks, second.ranks, strict=True)
        for step, repeat in zip(rank.steps[: divergence.step], again.steps, strict=False)
        if not same_samples(step, repeat)
    ]
    ranks, is_deterministic = divergence.ranks, first.spec.has(UseDeterministicKernels)
    if divergence.step == 0:
        code, message = "initial_weights", f"a second run starts from different weights, in {tensors}"
        hint = f"The model is built before the seed is set, or from an unseeded generator. {_SEED}"
    elif resampled:
        ranks = [rank for number, rank in sorted(resampled) if number == min(resampled)[0]]
        code, message = "samples", f"a second run trains on different samples at step {min(resampled)[0]}"
        hint = "Look for data that is drawn before the seed is set, or from an unseeded generator."
    elif not divergence.tensors:
        code, message = "step_count", f"a second run took {len(other.steps)} steps, and the first {len(one.steps)}"
        hint = "Does the script stop or skip steps depending on the time?"
    else:
        code = "arithmetic"
        message = (
            f"a second run differs from step {divergence.step}, in {tensors}, with the same weights and model inputs"
        )
        hint = "Look for unseeded random numbers in the labels, the model or the loss, and for races."
        if warned := _nondeterministic_ops(first):
            hint = f"These ops have no deterministic implementation: {wording.listing(warned)}."
        elif runs.job_env.device == "cuda" and not (is_deterministic or _setting(one, "deterministic_algorithms")):
            return _with_deterministic_kernels(job, runs, message, _gradient_change(first, second, divergence.step))
    # A library may draw from another generator to no effect, so that alone does not settle the cause.
    reads_empty = "torch" not in unseeded and _reads_uninitialised_memory(job, runs, first, divergence)
    follows_hash_seed = "torch" not in unseeded and not reads_empty and _follows_hash_seed(job, runs, first, divergence)
    unseeded = [] if follows_hash_seed or reads_empty else unseeded
    if reads_empty:
        hint = (
            "The script trains on uninitialised memory: when `torch.empty` gives NaN, so do the weights.\n"
            "Initialise every tensor that comes from torch.empty, torch.Tensor(size) or to_empty()."
        )
    elif reseeded := sorted(_reseeded(one, other) & set(unseeded)):
        hint = (
            f"During training, the script gives {wording.listing(reseeded)} a new seed that changes from run to run.\n"
            "Derive that seed from the first one and the step, or draw from a separate generator."
        )
    elif unseeded:
        hint = " ".join(
            _GENERATORS.get(name, f"The generator {name} is not seeded. Give it a seed.") for name in unseeded
        )
        if first.spec.spawning:
            hint += "\nA seed that the parent process sets does not reach the ranks that it spawns."
        hint += f"\n{_SEED}"
    elif follows_hash_seed:
        hint = (
            "The result depends on Python's hash seed: a run with the same PYTHONHASHSEED is identical.\n"
            "Does the script iterate over a set of strings, or call hash()? Sort the set."
        )
    elif code == "arithmetic" and is_deterministic:
        hint = f"A kernel from outside torch may round differently on each run. If the script has none: {hint}"
        return unverified("determinism_off", f"even with torch's deterministic kernels, {message}", hint)
    finding = Finding(
        code=code,
        message=message,
        rank=ranks[0] if len(ranks) == 1 else None,
        ranks=ranks,
        step=min(resampled)[0] if code == "samples" else divergence.step,
        tensor=next(iter(divergence.tensors), None),
        hint=hint,
    )
    if unseeded and job.is_script and not job.names_checks and _seeds_nothing(first, second):
        finding.code, finding.severity = "not_seeded", "warning"
        finding.message = f"the script sets no fixed seed, so {message}"
        return passed("the script sets no fixed seed, so its runs may differ", findings=[finding])
    is_traceable = code == "arithmetic" and not is_deterministic
    return failed([with_differing_operator(job, runs, finding) if is_traceable else finding])


def _unseeded(first: Run, second: Run, divergence: Divergence) -> list[str]:
    """Returns the first generators without a fixed seed whose states differ between the runs.

    Only the steps up to the divergence count. A generator with a fixed seed can differ too, but only as a consequence.
    """
    for index in range(max(divergence.step, 1)):
        found: dict[str, None] = {}
        for one, other in zip(first.ranks, second.ranks, strict=True):
            if index < min(len(one.steps), len(other.steps)):
                ours, theirs = one.steps[index][Draws].after, other.steps[index][Draws].after
                fixed = _fixed_seeds(one, other)
                if _setting(one, "torch_seed") != _setting(other, "torch_seed"):  # as after torch.seed()
                    fixed -= {"torch"}
                found |= dict.fromkeys(name for name in ours if ours[name] != theirs.get(name) and name not in fixed)
        if found:
            return list(found)
    return []


def _fixed_seeds(one: RankEvidence, other: RankEvidence) -> set[str]:
    """Returns the generators that got the same seed in both runs. torch.manual_seed also seeds CUDA's."""
    fixed = _with_equal_state(one[Seeds].given, other[Seeds].given)
    return fixed | {"cuda"} if "torch" in fixed else fixed


def _reseeded(one: RankEvidence, other: RankEvidence) -> set[str]:
    """Returns the generators that began training with a fixed seed and later got another, as from the clock."""
    return _with_equal_state(one[Seeds].at_first_step, other[Seeds].at_first_step) - _fixed_seeds(one, other)


def _with_equal_state(ours: Mapping[str, object], theirs: Mapping[str, object]) -> set[str]:
    return {name for name, state in ours.items() if theirs.get(name) == state}


def _seeds_nothing(first: Run, second: Run) -> bool:
    """Whether the script gives no generator a fixed seed. A seed that changes, such as the time, counts as none."""
    return not any(
        one[Seeds].by_script and (_fixed_seeds(one, other) or _reseeded(one, other))
        for one, other in zip(first.ranks, second.ranks, strict=True)
    )


def _reads_uninitialised_memory(job: Job, runs: Runs, first: Run, divergence: Divergence) -> bool:
    """Whether filling empty tensors with NaN puts NaN into weights that were finite.

    This is asked before the hash seed is, since ranks with the same hash seed also inherit the same stale memory.
    """
    if job.faults or not isinstance(job.workload, Script):
        return False
    program = training_program(job, runs.job_env, steps=max(1, divergence.step)).with_instruments(PoisonEmptyTensors())
    run = explain(
        runs,
        RunSpec(name="NaN in empty tensors", world_size=job.world_size, program=program, counts_for_liveness=False),
    )
    pairs = (
        pair
        for one, other in zip(first.ranks, run.ranks if run else (), strict=False)
        for pair in zip(one.steps, other.steps, strict=False)
    )
    return any(poisoned[Weights].nonfinite and not own[Weights].nonfinite for own, poisoned in pairs)


def _follows_hash_seed(job: Job, runs: Runs, first: Run, divergence: Divergence) -> bool:
    """Whether a third run, with the first run's PYTHONHASHSEED, repeats the first where the second did not."""
    if job.faults or not isinstance(job.workload, Script):
        return False
    program = training_program(job, runs.job_env, steps=min(job.workload.steps, divergence.step + 2))
    assert isinstance(first.spec.program, Training)
    if kernels := first.spec.program.instrument(UseDeterministicKernels):
        program = program.with_instruments(kernels)
    spec = RunSpec(name="same hash seeds", world_size=job.world_size, program=program, counts_for_liveness=False)
    third = explain(runs, spec)
    return third is not None and third.complete and first_divergence(first, third, to_the_end=False) is None


def _setting(rank: RankEvidence, name: str) -> object:
    return rank.ended.settings.get(name) if rank.ended else None


def _nondeterministic_ops(run: Run) -> list[str]:
    return sorted(
        {op for rank in run.ranks if rank.ended for op in rank.ended.settings.get("nondeterministic_ops", ())}
    )


CHECK = Definition(
    "repeatable",
    RepeatableOptions,
    judge,
    records(*RECORDERS),
    claim="a second run gives the same parameters",
    position=70,
    next_runs=lambda job, options, runs: [second_spec(job, runs)],
    is_slow=True,
    default_for=("script", "built_in"),
    also_judges=("short epochs", "whole run"),
    repeats_runs=True,
    amounts=("steps",),
)
