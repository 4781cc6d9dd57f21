"""`repeatable`: a second run gives the same parameters and buffers at every step."""

from harness import wording
from harness.checks.base import Definition, Judgement, Runs, failed, passed, require_complete, unverified
from harness.checks.reruns import Parting, first_parting, same_samples
from harness.checks.training import main_spec, observe, require_training, training
from harness.evidence.run import RankEvidence, Run
from harness.evidence.spec import RunSpec
from harness.results.verdict import Finding
from harness.scenario.job import Job, Script
from harness.scenario.options import Options

_SEED = "Call torch.manual_seed before building the model; the harness offers a seed as {seed} and HARNESS_SEED."


class RepeatableOptions(Options):
    pass


def judge(job: Job, options: RepeatableOptions, runs: Runs) -> Judgement:
    first = observe(runs, main_spec(job, runs.setting))
    require_complete(first)
    program = training(job, runs.setting, swap_hash_seeds=True)
    second = runs.get(RunSpec(name="rerun", world_size=job.world_size, program=program))
    if parting := first_parting(first, second, to_the_end=second.complete):
        return _explain(job, runs, first, second, parting)
    require_training(first)
    require_complete(second)
    steps = max(len(rank.steps) for rank in first.ranks)
    last = first.ranks[0].steps[-1]
    message = (
        f"a second run gave the same {wording.count(len(last.weights) + len(last.buffers), 'tensor')}, "
        f"bit for bit, at each of {wording.count(steps, 'step')}"
    )
    if warned := _nondeterministic_ops(first):
        message += f", although {wording.listing(warned)} can be nondeterministic"
    return passed(message, metrics={"steps": steps})


def _explain(job: Job, runs: Runs, first: Run, second: Run, parting: Parting) -> Judgement:
    one, other = first.ranks[parting.ranks[0]], second.ranks[parting.ranks[0]]
    tensors = wording.listing(parting.tensors)
    unseeded = any(
        _setting(a, "torch_seed") != _setting(b, "torch_seed") for a, b in zip(first.ranks, second.ranks, strict=True)
    )
    resampled = [
        (step.number, rank.rank)
        for rank, again in zip(first.ranks, second.ranks, strict=True)
        for step, repeat in zip(rank.steps[: parting.step], again.steps, strict=False)
        if not same_samples(step, repeat)
    ]
    ranks = parting.ranks
    if parting.step == 0:
        code, message = "initial_weights", f"a second run starts from other weights, in {tensors}"
        hint = f"torch's generator is not seeded. {_SEED}" if unseeded else "Is the model built before the seed is set?"
    elif resampled:
        ranks = [rank for number, rank in sorted(resampled) if number == min(resampled)[0]]
        code, message = "samples", f"a second run trains on other samples at step {min(resampled)[0]}"
        hint = (
            "Seed every generator that the data goes through: torch's, numpy's, Python's and any of the script's own."
        )
    elif not parting.tensors:
        code, message = "step_count", f"a second run took {len(other.steps)} steps, and the first {len(one.steps)}"
        hint = "Does the script stop, or skip steps, by the clock?"
    else:
        code = "arithmetic"
        message = f"a second run differs from step {parting.step}, in {tensors}, with the same weights and model inputs"
        hint = "Look for unseeded random numbers in the labels, the model or the loss, and for races."
        if unseeded:
            hint = f"torch's generator is not seeded, so dropout and other noise differ. {_SEED}"
        elif warned := _nondeterministic_ops(first):
            hint = f"These ops have no deterministic implementation: {wording.listing(warned)}."
        elif runs.setting.device == "cuda" and not _setting(one, "deterministic_algorithms"):
            hint = "CUDA kernels may round differently on each run. Add --set determinism=strict."
            return unverified("determinism_off", message, hint, retry=("--set", "determinism=strict"))
    if not unseeded and _follows_hash_seed(job, runs, first, parting):
        hint = (
            "The result follows Python's string hash seed: a run with the same one is identical.\n"
            "Does the script iterate over a set of strings, or call hash()? Sort the set."
        )
    finding = Finding(
        code=code,
        message=message,
        rank=ranks[0] if len(ranks) == 1 else None,
        ranks=ranks,
        step=min(resampled)[0] if code == "samples" else parting.step,
        tensor=next(iter(parting.tensors), None),
        hint=hint,
    )
    return failed([finding])


def _follows_hash_seed(job: Job, runs: Runs, first: Run, parting: Parting) -> bool:
    if job.faults or not isinstance(job.workload, Script):
        return False
    program = training(job, runs.setting, steps=min(job.workload.steps, parting.step + 2))
    third = runs.get(RunSpec(name="same hash seeds", world_size=job.world_size, program=program, vital=False))
    return third.complete and first_parting(first, third, to_the_end=False) is None


def _setting(rank: RankEvidence, name: str) -> object:
    return rank.ended.settings.get(name) if rank.ended else None


def _nondeterministic_ops(run: Run) -> list[str]:
    return sorted(
        {op for rank in run.ranks if rank.ended for op in rank.ended.settings.get("nondeterministic_ops", ())}
    )


CHECK = Definition("repeatable", RepeatableOptions, judge)
