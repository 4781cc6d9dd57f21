"""Every key of a scenario but `checks`, whose options the checks define."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, Field, field_validator, model_validator

from harness.evidence.instruments import HARDWARE_FAULTS, NODE_FAULTS, FaultKind
from harness.scenario.options import (
    Accepted,
    AnyCase,
    AutoOnOff,
    BackendSetting,
    DeterminismMode,
    Index,
    NonEmptyText,
    OneOrMany,
    Options,
    PrecisionName,
    RankCount,
    RanksPerNode,
    Seed,
    Shorthand,
    StepNumber,
    StrategyName,
    TimeSpan,
    VariableName,
    WorldSize,
)
from harness.scenario.spelling import canonical, quoted
from harness.scenario.workload import WrittenWorkload

T = TypeVar("T")
MatrixAxis = Annotated[OneOrMany[T], Field(min_length=1)]
_Word = Annotated[T, BeforeValidator(lambda value: canonical(value) if isinstance(value, str) else value)]


class WrittenDeterminism(Shorthand):
    main_key = "mode"

    mode: DeterminismMode | None = Field(None, description="strict, but off for a script.")
    cublas_workspace: str = Field(":4096:8", description="CUBLAS_WORKSPACE_CONFIG in modes strict and warn.")
    launch_blocking: bool = Field(False, description="Set CUDA_LAUNCH_BLOCKING.")

    @field_validator("cublas_workspace")
    @classmethod
    def _is_a_workspace(cls, value: str) -> str:
        if value not in (":4096:8", ":16:8"):
            raise ValueError(f"expected ':4096:8' or ':16:8', got {quoted(value)}")
        return value


class WrittenFault(Options):
    kind: _Word[FaultKind]
    rank: Index | None = Field(None, description="The rank that it strikes.")
    peer: Index | None = Field(None, description="The rank at the other end of a slow_link.")
    node: Index | None = Field(None, description="The node that stop_node or partition strikes.")
    step: StepNumber = Field(1, description="The optimizer step at which it strikes.")
    seconds: TimeSpan | None = Field(
        None, description="What slow adds to each step (0.25), or slow_link to each message (0.02)."
    )

    @model_validator(mode="after")
    def _has_its_target(self) -> "WrittenFault":
        target, other = ("node", "rank") if self.kind in NODE_FAULTS else ("rank", "node")
        if getattr(self, other) is not None:
            raise ValueError(f"{self.kind} strikes a {target}; give {target} instead of {other}")
        if getattr(self, target) is None:
            raise ValueError(f"{self.kind} needs the {target} that it strikes, as in {target}: 1")
        if self.seconds is not None and self.kind not in ("slow", "slow_link"):
            raise ValueError(f"seconds applies to slow and slow_link, not to {self.kind}; remove it")
        if self.kind == "slow_link" and self.peer in (None, self.rank):
            raise ValueError("slow_link needs another rank for its other end, as in rank: 0 and peer: 1")
        if self.kind != "slow_link" and self.peer is not None:
            raise ValueError(f"peer applies to slow_link, not to {self.kind}; remove it")
        if self.kind in HARDWARE_FAULTS and self.step != 1:
            raise ValueError(f"{self.kind} lasts through the whole job; remove step")
        return self


class WrittenExpectation(Shorthand):
    main_key = "fail"

    fail: _Word[str] = Field(description="The check that must fail.")
    rank: Index | None = Field(None, description="The rank that it must name.")


class MatrixAxes(Options):
    """The keys whose lists make a matrix, in the order in which their values appear in a job's name."""

    workload: MatrixAxis[WrittenWorkload] = Field([], description="mlp (default), convnet, transformer, or a script.")
    world_size: MatrixAxis[WorldSize] = Field([], description="The ranks of all nodes (2); auto is one for each GPU.")
    nodes: MatrixAxis[RankCount] = Field([], description="The number of nodes that share the ranks (1).")
    ranks_per_node: MatrixAxis[RanksPerNode] = Field([], description="The ranks on each node.")
    backend: MatrixAxis[BackendSetting] = Field(
        [], description="gloo (default); auto is nccl when every rank has a GPU."
    )
    strategy: MatrixAxis[StrategyName] = Field(
        [], description="How a built-in workload is spread over the ranks (ddp)."
    )
    model_parallel_size: MatrixAxis[RankCount] = Field([], description="This many consecutive ranks hold one model.")
    precision: MatrixAxis[PrecisionName] = Field([], description="Of a built-in workload (32-true).")
    determinism: MatrixAxis[WrittenDeterminism] = Field([], description="strict, warn, off or fast.")
    seed: MatrixAxis[Seed] = Field(
        [], description="Seeds built-in workloads; a script reads {seed} or HARNESS_SEED (0)."
    )
    image: MatrixAxis[NonEmptyText] = Field([], description="The image that --launcher docker starts on each node.")


class Scenario(MatrixAxes):
    """A scenario of the harness."""

    name: NonEmptyText | None = Field(None, description="Starts each job's name; the file's stem by default.")
    checks: Any = Field(None, description="Each a name, or a name with options.")
    timeout: TimeSpan = Field(120, description="The longest time without a step, batch or collective.")
    duration: TimeSpan | None = Field(None, description="Repeat each job's checks for this long, with new seeds.")
    device: AnyCase[Literal["auto", "cpu", "cuda"]] = Field("auto", description="auto: cuda for nccl, cpu for gloo.")
    env: dict[VariableName, str] = Field({}, description="Environment variables of the ranks.")
    exclude: OneOrMany[MatrixAxes] = Field([], description="Cells of the matrix to leave out.")
    faults: OneOrMany[WrittenFault] = Field([], description="Faults to inject.")
    expect: WrittenExpectation | None = Field(None, description="The job passes only if this check fails.")
    allow_unverified: bool = Field(False, description="Exit 0 although something could not be verified.")
    strict: bool = Field(False, description="Warnings fail.")
    accept: OneOrMany[Accepted] = Field([], description="Findings, or reasons for unverified, that are intended.")
    start: AnyCase[Literal["auto", "fork", "spawn"]] = Field("auto", description="How a node starts its ranks.")
    cuda_on_cpu: AutoOnOff = Field(
        "auto", description="Whether the CPU stands in for CUDA; auto: if the script needs it."
    )
