"""Every key of a scenario but `checks`, whose options the checks define."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, Field, field_validator, model_validator

from harness.evidence.faults import HARDWARE_FAULTS, NODE_FAULTS, FaultKind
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

    mode: DeterminismMode | None = Field(None, description="The default is strict, or off for a script.")
    cublas_workspace: str = Field(
        ":4096:8", description="The value of CUBLAS_WORKSPACE_CONFIG in the modes strict and warn."
    )
    launch_blocking: bool = Field(False, description="Set CUDA_LAUNCH_BLOCKING.")

    @field_validator("cublas_workspace")
    @classmethod
    def _is_a_workspace(cls, value: str) -> str:
        if value not in (":4096:8", ":16:8"):
            raise ValueError(f"this must be ':4096:8' or ':16:8', but it is {quoted(value)}")
        return value


class WrittenFault(Options):
    kind: _Word[FaultKind]
    rank: Index | None = Field(None, description="The rank to inject the fault into.")
    peer: Index | None = Field(None, description="The rank at the other end of a slow_link.")
    node: Index | None = Field(None, description="The node that stop_node stops, or that partition cuts off.")
    step: StepNumber = Field(1, description="The optimizer step at which the fault is injected.")
    seconds: TimeSpan | None = Field(
        None, description="The delay that slow adds to each step (default 0.25), or slow_link to each message (0.02)."
    )

    @model_validator(mode="after")
    def _has_its_target(self) -> "WrittenFault":
        target, other = ("node", "rank") if self.kind in NODE_FAULTS else ("rank", "node")
        if getattr(self, other) is not None:
            raise ValueError(
                f"the fault {self.kind} is injected into a {target}; write `{target}` in place of `{other}`"
            )
        if getattr(self, target) is None:
            raise ValueError(f"the fault {self.kind} needs a {target}; add one, as in `{target}: 1`")
        if self.seconds is not None and self.kind not in ("slow", "slow_link"):
            raise ValueError(f"`seconds` applies only to the faults slow and slow_link, not to {self.kind}; remove it")
        if self.kind == "slow_link" and self.peer in (None, self.rank):
            raise ValueError("the fault slow_link needs two different ranks, as in `rank: 0` and `peer: 1`")
        if self.kind != "slow_link" and self.peer is not None:
            raise ValueError(f"`peer` applies only to the fault slow_link, not to {self.kind}; remove it")
        if self.kind in HARDWARE_FAULTS and self.step != 1:
            raise ValueError(f"the fault {self.kind} lasts through the whole job; remove `step`")
        return self


class WrittenExpectation(Shorthand):
    main_key = "fail"

    fail: _Word[str] = Field(description="The check that must fail.")
    rank: Index | None = Field(None, description="The rank that the failed check must blame.")


class MatrixAxes(Options):
    """The keys whose lists make a matrix, in the order in which their values appear in a job's name."""

    workload: MatrixAxis[WrittenWorkload] = Field(
        [], description="What to train: your script, or the built-in mlp (the default), convnet or transformer."
    )
    world_size: MatrixAxis[WorldSize] = Field(
        [], description="The number of ranks over all nodes (default 2), or auto for one on each GPU."
    )
    nodes: MatrixAxis[RankCount] = Field([], description="The number of nodes that share the ranks (default 1).")
    ranks_per_node: MatrixAxis[RanksPerNode] = Field([], description="The number of ranks on each node.")
    backend: MatrixAxis[BackendSetting] = Field(
        [], description="The torch.distributed backend (default gloo). auto chooses nccl if there are GPUs."
    )
    strategy: MatrixAxis[StrategyName] = Field(
        [], description="How a built-in workload is spread over the ranks (default ddp)."
    )
    model_parallel_size: MatrixAxis[RankCount] = Field([], description="This many consecutive ranks hold one model.")
    precision: MatrixAxis[PrecisionName] = Field(
        [], description="The precision of a built-in workload (default 32-true)."
    )
    determinism: MatrixAxis[WrittenDeterminism] = Field(
        [], description="Whether torch must use deterministic algorithms: strict, warn, off or fast."
    )
    seed: MatrixAxis[Seed] = Field(
        [], description="The seed of a built-in workload (default 0). A script gets it as {seed} or HARNESS_SEED."
    )
    image: MatrixAxis[NonEmptyText] = Field([], description="The image that --launcher docker starts on each node.")


class Scenario(MatrixAxes):
    """A scenario of the harness."""

    name: NonEmptyText | None = Field(
        None, description="The start of each job's name. The default is the file's name without its ending."
    )
    checks: Any = Field(None, description="The checks to run. Each is a name, or a name with options.")
    timeout: TimeSpan = Field(120, description="Report a hang after this long without a step, batch or collective.")
    duration: TimeSpan | None = Field(None, description="Repeat each job's checks for this long, with new seeds.")
    device: AnyCase[Literal["auto", "cpu", "cuda"]] = Field(
        "auto", description="Where the tensors live. auto chooses cuda for nccl, and cpu for gloo."
    )
    env: dict[VariableName, str] = Field({}, description="Environment variables of the ranks.")
    exclude: OneOrMany[MatrixAxes] = Field([], description="Combinations of the listed values to leave out.")
    faults: OneOrMany[WrittenFault] = Field([], description="Faults to inject, to test that a check finds them.")
    expect: WrittenExpectation | None = Field(None, description="The job passes only if this check fails.")
    allow_unverified: bool = Field(False, description="Exit with 0 even if something could not be verified.")
    strict: bool = Field(False, description="Treat warnings as failures.")
    thorough: bool = Field(
        False,
        description="Add the slower trials of a script: other world sizes, kills during a save, and rare batches.",
    )
    accept: OneOrMany[Accepted] = Field([], description="Problems to report without failing, each as CHECK:CODE.")
    allow_write: OneOrMany[NonEmptyText] = Field([], description="Paths below which a script's writes are real.")
    allow_host: OneOrMany[NonEmptyText] = Field([], description="Hosts to which all of a script's requests are sent.")
    start: AnyCase[Literal["auto", "fork", "spawn"]] = Field("auto", description="How a node starts its ranks.")
    cuda_on_cpu: AutoOnOff = Field(
        "auto", description="Run a script's CUDA calls on the CPU. auto does so if it needs a GPU and there is none."
    )
