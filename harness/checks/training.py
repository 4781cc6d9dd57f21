"""The training runs that several checks share, and what must hold before one can pass."""

from collections.abc import Iterable
from typing import Any, TypeVar

from harness import wording
from harness.checks.base import Runs, require_complete
from harness.errors import Unverified
from harness.evidence.instruments import (
    InjectFaults,
    Recorder,
    RecordGradients,
    RecordLayout,
    RecordPortableDigests,
    RecordWeights,
)
from harness.evidence.run import RankEvidence, Run
from harness.evidence.spec import RunSpec, Setting, Training
from harness.evidence.training import Gradients, Layout, TensorInfo, Weights
from harness.scenario import fill_placeholders
from harness.scenario.job import BuiltIn, Job, Workload
from harness.scenario.workload import for_one_process
from harness.workloads import shapes

MAIN = "training"
_LINES_SHOWN = 6
T = TypeVar("T")
_ALWAYS = (RecordWeights(), RecordGradients(), RecordLayout())


def training(
    job: Job, setting: Setting, workload: Workload | None = None, world_size: int | None = None, **changes: Any
) -> Training:
    """The job's workload, or another, as a program. A world size of 1 gives the unsplit reference."""
    workload, world_size = workload or job.workload, world_size or job.world_size
    parts = job.model_parallel_size if world_size > 1 else 1
    if isinstance(workload, BuiltIn):
        args = shapes.arguments(workload.name, workload.strategy, workload.shape, workload.precision)
        options = {"steps": workload.steps, "global-batch": workload.global_batch, "seed": job.seed}
        options |= {"model-parallel-size": parts}
        args += [f"--{name}={value}" for name, value in options.items()]
        args += [f"--backend={setting.backend}", f"--device={setting.device}"]
        shares = shapes.data_parallel_size(workload.strategy, world_size, parts)
        program = Training(
            module="harness.workloads.train",
            args=args,
            steps=workload.steps,
            is_user_script=False,
            model_group_size=world_size // shares,
        )
    else:
        args = fill_placeholders(
            workload.args,
            seed=job.seed,
            world_size=world_size,
            data_parallel_size=world_size // parts,
            global_batch=workload.global_batch,
            steps=workload.steps,
        )
        program = Training(
            script=str(workload.script) if workload.script else None,
            module=workload.module,
            args=for_one_process(args, job.world_size) if world_size == 1 else args,
            steps=workload.steps,
            preseed=workload.preseed,
            model_group_size=parts,
        )
    return program.model_copy(update=changes).with_instruments(*_ALWAYS)


def main_spec(job: Job, setting: Setting, recorders: Iterable[Recorder]) -> RunSpec:
    faults = [InjectFaults(faults=job.step_faults)] if job.step_faults else []
    recorders = [*recorders, *[RecordPortableDigests()] * (setting.device == "cuda")]
    return RunSpec(
        name=MAIN, world_size=job.world_size, program=training(job, setting).with_instruments(*recorders, *faults)
    )


def observe(runs: Runs, spec: RunSpec) -> Run:
    """The run, if it shows distributed training at all. It may have broken off, and still show a fault."""
    run = runs.get(spec)
    if not any(rank.steps for rank in run.ranks):
        require_complete(run)
        raise _no_steps(run)
    if spec.world_size > 1 and not any(rank.overview.communicated for rank in run.ranks):
        require_complete(run)
        joined = any(rank.joined for rank in run.ranks)
        raise Unverified(
            "no_communication",
            f"the {spec.world_size} ranks {'issued no collective' if joined else 'joined no process group'}, "
            "so each trained a copy of its own",
            ("W" if joined else "Call init_process_group, and w") + "rap the model in DistributedDataParallel.",
        )
    return run


def require_training(run: Run) -> None:
    """What a pass needs besides the absence of a fault."""
    require_complete(run)
    if idle := [rank.rank for rank in run.ranks if not rank.steps]:
        raise Unverified("no_steps", f"{wording.ranks(idle)} took no optimizer step")
    if not any(norm > 0 for rank in run.ranks for step in rank.steps for norm in step[Gradients].norms.values()):
        raise Unverified(
            "no_gradients",
            "no step had a gradient other than zero or NaN, so nothing was trained",
            "Check that the optimizer holds the model's parameters, and that zero_grad does not follow backward.",
        )


def tensors_of(rank: RankEvidence) -> dict[str, TensorInfo]:
    return {name: info for step in rank.steps for name, info in step[Weights].new.items()}


def unused_tensors(rank: RankEvidence) -> list[str]:
    """That an optimizer holds, though they are in no module and never get a gradient."""
    with_gradients = {name for step in rank.steps for name in step[Gradients].norms}
    return [name for step in rank.steps for name in step[Weights].outside_modules if name not in with_gradients]


def model_signature(rank: RankEvidence) -> int:
    """Equal on ranks that hold the same part of a model, whatever the order of its layers."""
    first = rank.steps[0][Weights].new if rank.steps else {}
    return hash((stages_of(rank), frozenset((name, *info.shape) for name, info in first.items())))


def stages_of(rank: RankEvidence) -> tuple[int, ...]:
    return tuple(rank[Layout].stages) if rank.steps else ()


def undeclared_model_parallelism(job: Job, run: Run) -> Unverified | None:
    """Ranks that split a model by hand hold other weights and share their samples, which is a fault anywhere else."""
    if job.model_parallel_size > 1 or not all(rank.steps for rank in run.ranks):
        return None
    if any(rank[Layout].ddp or stages_of(rank) or _is_sharded(rank) for rank in run.ranks):
        return None
    one, other = (rank.steps[0] for rank in (run.ranks[0], run.ranks[min(1, len(run.ranks) - 1)]))
    same_loss = one.loss is not None and one.loss == other.loss and one[Weights].initial != other[Weights].initial
    if not (same_loss or run.ranks[0][Layout].collectives_in_forward):
        return None
    sign = "get the same loss from different weights" if same_loss else "communicate inside the model's forward pass"
    return Unverified(
        "model_parallel",
        f"the ranks {sign}, so they may hold parts of one model, and which of them do is unknown",
        "Set model_parallel_size to the number of consecutive ranks that hold one model.",
        ("--set", f"model_parallel_size={job.world_size}"),
    )


def _is_sharded(rank: RankEvidence) -> bool:
    return any(info.sharded for info in tensors_of(rank).values())


def data_ranks(run: Run) -> list[RankEvidence]:
    """One rank for each share of the data."""
    leaders: dict[int, RankEvidence] = {}
    for rank in run.ranks:
        data_rank = rank[Layout].data_rank if rank.steps else None
        leaders.setdefault(rank.rank if data_rank is None else data_rank, rank)
    return list(leaders.values())


def group_ranks_by(opinions: Iterable[tuple[int, T]]) -> list[list[int]]:
    """Ranks grouped by what they hold, the largest group first."""
    groups: dict[T, list[int]] = {}
    for rank, opinion in opinions:
        groups.setdefault(opinion, []).append(rank)
    return sorted(groups.values(), key=lambda group: -len(group))


def minority(groups: list[list[int]]) -> list[int]:
    """The ranks outside the largest group, if it is larger than any other."""
    if len(groups) < 2 or len(groups[0]) == len(groups[1]):
        return []
    return sorted(rank for group in groups[1:] for rank in group)


def _no_steps(run: Run) -> Unverified:
    if skipped := max(rank.overview.skipped_steps for rank in run.ranks):
        message = f"GradScaler skipped all {wording.count(skipped, 'step')}, because no gradient was finite"
        return Unverified("no_steps", message, "Look for a NaN in the loss, or lower the scaler's init_scale.")
    hint = "The harness sees steps of torch.optim.Optimizer and its subclasses. Do the script's arguments let it train?"
    if last_lines := run.ranks[0].last_output.strip().splitlines()[-_LINES_SHOWN:]:
        shown = "\n".join(f"  {line[:200]}" for line in last_lines)
        hint += f"\nIts last output:\n{shown}\nAll of it is in {run.log}, in the results."
    return Unverified("no_steps", "the script ended without an optimizer step", hint)
