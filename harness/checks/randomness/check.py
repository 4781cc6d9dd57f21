"""`randomness`: ranks, loader workers and epochs draw different numbers."""

from collections.abc import Iterator
from itertools import combinations

from harness import wording
from harness.checks.randomness.records import Noise, RandomStream, RandomTensors, RecordNoise, RecordRandomTensors
from harness.errors import Unverified
from harness.evidence.run import RankEvidence, Run
from harness.evidence.spec import RunSpec
from harness.evidence.training import Step
from harness.instruments.cuda_on_cpu import CudaMapped
from harness.instruments.generators import Draws, RecordGenerators
from harness.instruments.phases import RecordPhases
from harness.instruments.samples import RecordSamples, Samples
from harness.instruments.shares import RecordShares, Shares
from harness.judging.base import Definition, Judging, Runs, concluded, nothing_to_judge, records, skipped
from harness.judging.extra_runs import confirm
from harness.judging.ranks import data_ranks, undeclared_model_parallelism
from harness.judging.split import find_split
from harness.judging.training import get_training_run, require_training, training_program
from harness.results.verdict import Finding
from harness.scenario.job import Job
from harness.scenario.options import Options

_GLOBAL = {
    "torch": "torch's generator",
    "cuda": "torch's CUDA generator",
    "numpy": "numpy's global generator",
    "python": "Python's generator",
}
_BY_RANK = "Once the model is built, seed each rank differently, as with torch.manual_seed(seed + rank)."


class RandomnessOptions(Options):
    pass


def judge(job: Job, options: RandomnessOptions, runs: Runs) -> Judging:
    trained = [rank for rank in runs.get(runs.main).ranks if rank.steps]
    findings: dict[str, Finding] = {}
    for rank in trained:
        for finding in (*_repeated_in_loader(rank), *_repeated_in_steps(rank)):
            first = findings.setdefault(finding.code, finding)
            first.ranks = sorted({*(first.ranks or ()), rank.rank})
    if findings:
        yield concluded(list(findings.values()), "")
    try:
        require_training(main := get_training_run(runs, runs.main))
    except Unverified as error:
        return nothing_to_judge(job, error.reason, error.message, error.hint)
    streams = [stream for rank in trained for stream in rank[Noise].streams]
    in_steps = any(step[Draws].in_step for rank in main.ranks for step in rank.steps)
    if not (streams or in_steps):
        return skipped("nothing_drawn", "no random draws were seen in data loading or training")
    main = find_split(job, runs, main).applied_to(main)
    warning = _same_on_ranks(job, runs, main)
    compared = {
        "ranks": len(data_ranks(main)) > 1 and not warning,
        "steps": in_steps,
        "loader workers": any(stream.worker for stream in streams),
        "epochs": any(stream.epoch for stream in streams),
    }
    names = [name for name, was_compared in compared.items() if was_compared]
    return concluded(
        [warning] if warning else [],
        "no rank repeats its own random numbers" if warning else "no stream of random numbers repeats",
        f"The check compared the streams between {wording.listing(names or ['batches'])}.",
    )


def _named(generator: str) -> str:
    return _GLOBAL.get(generator, f"the generator {generator}")


def _repeated_in_loader(rank: RankEvidence) -> Iterator[Finding]:
    """Yields a finding for each loader worker or epoch that draws the same random numbers as an earlier one.

    Two streams are the same if a generator has equal states both before and after a batch, as when every worker
    inherits one `np.random.default_rng(0)`. Equal states before it are not enough: a generator that is seeded for each
    sample starts alike too, but ends differently.
    """
    seen: dict[tuple[str, tuple[int, int]], RandomStream] = {}
    for stream in sorted(rank[Noise].streams, key=lambda stream: (stream.epoch, stream.worker or 0)):
        if (first := seen.setdefault((stream.generator, stream.states), stream)) is stream:
            continue
        if stream.generator not in _GLOBAL:
            hint = "Each worker gets an identical copy of it. Seed it in worker_init_fn, from get_worker_info().seed."
            hint = hint if stream.worker is not None else "Do not give it the same seed again for each epoch."
        elif stream.worker is not None:
            hint = (
                "Seed a worker from torch.utils.data.get_worker_info().seed, which differs by worker and by epoch, "
                "and do not set the same seed again before each epoch."
            )
        else:
            hint = "Seed it once, or add the epoch to the seed."
        if first.epoch == stream.epoch:
            code, who = "workers_repeat", f"loader workers {first.worker} and {stream.worker} draw"
        else:
            code, who = "epochs_repeat", "in every epoch, the loader draws"
        yield Finding(code=code, message=f"{who} the same numbers from {_named(stream.generator)}", hint=hint)


def _repeated_in_steps(rank: RankEvidence) -> Iterator[Finding]:
    """Yields a finding for each step that takes a generator through the same states as an earlier step did.

    That happens if `torch.manual_seed(0)` is called in every epoch, or by an evaluation.
    """
    seen: dict[tuple[object, ...], Step] = {}
    for step in rank.steps:
        for name, states in _drawn(step).items():
            first = seen.setdefault((step.optimizer, name, states), step)
            # Data that is made up from a seed comes again by design.
            if first is not step and (step[Samples].batches or step[Samples].rows != first[Samples].rows):
                yield Finding(
                    code="steps_repeat",
                    message=f"step {step.number} draws the same numbers from {_named(name)} as step {first.number}",
                    step=step.number,
                    hint="The same seed is set again, for each epoch or for an evaluation. Seed once, add the epoch "
                    "to the seed, or evaluate inside torch.random.fork_rng().",
                )


def _drawn(step: Step) -> dict[str, tuple[int, int]]:
    """The generators that moved between the step's first forward pass and its end."""
    draws = step[Draws]
    states = {name: (draws.before.get(name), draws.after.get(name)) for name in draws.in_step}
    return {name: (before, after) for name, (before, after) in states.items() if before and after and before != after}


def _same_on_ranks(job: Job, runs: Runs, run: Run) -> Finding | None:
    """Returns a warning if two ranks train on different samples, but with the same random numbers.

    That may be the same augmentation, dropout masks or noise, as after `torch.manual_seed(0)` on every rank. Only
    data-parallel ranks are compared, since those of one model-parallel group may have to agree.
    """
    ranks = data_ranks(run)
    if len(ranks) < 2 or undeclared_model_parallelism(job, run):
        return None
    for one, other in combinations(ranks[:8], 2):
        theirs = {(stream.generator, stream.states) for stream in other[Noise].streams}
        shared = next((own for own in one[Noise].streams if (own.generator, own.states) in theirs), None)
        if one.steps[0][Samples].rows == other.steps[0][Samples].rows:
            continue  # that is for `data` to report
        if shared and any(batch.indices for batch in one.steps[0][Samples].batches):
            return _warning(one, other, f"numbers from {_named(shared.generator)} as they load their samples")
        if _share_a_generator(one, other):
            if one[Noise].dropout and {"torch", "cuda"} & _drawn(one.steps[-1]).keys():
                return _warning(one, other, "dropout masks")
            return _same_tensors(job, runs, one, other)
    return None


def _share_a_generator(one: RankEvidence, other: RankEvidence) -> bool:
    """Whether a torch generator that the last common step drew from ends in the same state on both ranks.

    If the step drew from the CUDA generator, only that one counts.
    """
    if one.has(CudaMapped) and one[Noise].cuda_seed != other[Noise].cuda_seed:
        return False  # on real GPUs, those seeds would count
    last, of_other = (rank.steps[min(len(one.steps), len(other.steps)) - 1][Draws] for rank in (one, other))
    names = [name for name in last.in_step if name not in ("numpy", "python")]
    names = [name for name in names if name == "cuda" or "cuda" not in names]
    return any(name in last.after and last.after[name] == of_other.after.get(name) for name in names)


def _same_tensors(job: Job, runs: Runs, one: RankEvidence, other: RankEvidence) -> Finding | None:
    """Returns a warning if an extra run shows both ranks drawing an identical tensor of per-sample noise."""
    run = _draws_of(job, runs, "noise", job.world_size)
    for ours, theirs in zip(run.ranks[one.rank].steps, run.ranks[other.rank].steps, strict=False):
        for digest, location in ours[RandomTensors].locations.items():
            if digest in theirs[RandomTensors].locations and not _is_for_global_batch(
                job, runs, run.ranks[one.rank], digest
            ):
                return _warning(one, other, "noise").model_copy(update={"location": location or None})
    return None


def _draws_of(job: Job, runs: Runs, name: str, world_size: int) -> Run:
    program = training_program(job, runs.job_env, world_size=world_size, steps=min(3, job.workload.steps))
    program = program.with_instruments(RecordRandomTensors(), RecordShares())
    spec = RunSpec(name=name, world_size=world_size, program=program, counts_for_liveness=False)
    return confirm(runs, spec, "whether the ranks draw the same noise")


def _is_for_global_batch(job: Job, runs: Runs, rank: RankEvidence, digest: int) -> bool:
    """Whether one process draws the very same tensor for a larger input, so that each rank takes a slice of the whole.

    Context-parallel ranks sample one rollout together in that way, and seeding them differently would break the script.
    """
    try:
        alone = _draws_of(job, runs, "noise of one process", 1).ranks[0]
    except Unverified:
        return False
    whole, own = alone[Shares].batch, rank[Shares].batch
    is_larger = whole is not None and own is not None and whole.size >= 2 * own.size
    return is_larger and any(digest in step[RandomTensors].locations for step in alone.steps)


def _warning(one: RankEvidence, other: RankEvidence, what: str) -> Finding:
    return Finding(
        code="same_on_ranks",
        severity="warning",
        message=f"ranks {one.rank} and {other.rank} train on different samples, but draw the same {what}",
        ranks=[one.rank, other.rank],
        hint=f"A global batch then has less variety than it would in one process. {_BY_RANK}",
    )


CHECK = Definition(
    "randomness",
    RandomnessOptions,
    judge,
    records(RecordPhases(), RecordNoise(), RecordGenerators(), RecordSamples()),
    claim="ranks, loader workers and epochs draw different numbers",
    position=120,
    default_for=("script",),
    also_judges=("short epochs", "whole run"),
)
