"""A job: one cell of a scenario's matrix, with every default filled in."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from harness.evidence.faults import HARDWARE_FAULTS, Fault
from harness.evidence.spec import DeterminismSpec
from harness.workloads.shapes import Shape, data_parallel_size


@dataclass(frozen=True)
class BuiltIn:
    name: str
    steps: int
    global_batch: int
    shape: Shape
    strategy: str = "ddp"
    precision: str = "32-true"

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Script:
    """A user's script or module. `args` may still hold placeholders."""

    script: Path | None  # absolute
    module: str | None = None
    args: tuple[str, ...] = ()
    steps: int = 20
    global_batch: int | None = None
    preseed: bool = False
    one_process_args: tuple[str, ...] = ()

    def __str__(self) -> str:
        return self.script.name if self.script else str(self.module)


Workload = BuiltIn | Script


@dataclass(frozen=True)
class Expectation:
    """The job passes only if this check fails, and names this rank."""

    fail: str
    rank: int | None = None


@dataclass(frozen=True)
class Invocation:
    """How the job was asked for, so that a failure can say how to ask again."""

    options: tuple[str, ...] = ()  # other than those below
    overrides: tuple[str, ...] = ()  # --set
    checks: tuple[str, ...] = ()  # --checks
    script: tuple[str, ...] = ()  # SCRIPT and ARGS of `harness check`
    is_module: bool = False  # -m
    strict: bool = False
    accept: tuple[str, ...] = ()
    allow_write: tuple[str, ...] = ()
    allow_host: tuple[str, ...] = ()
    text: str | None = None  # a scenario that came from no file
    among_others: bool = False  # its scenario has more jobs
    command: str = "check"  # that was given the script


@dataclass(frozen=True)
class Job:
    name: str
    source: Path | None  # the scenario file as the user named it; None for `harness check`
    folder: Path  # absolute; paths are relative to it, and scripts run in a view of it
    world_size: int
    workload: Workload
    checks: Mapping[str, BaseModel]  # name -> options, in the scenario's order; `liveness` is always first
    backend: Literal["gloo", "nccl", "auto"] = "gloo"
    device: Literal["auto", "cpu", "cuda"] = "auto"  # auto: cuda for nccl, cpu for gloo
    seed: int = 0
    determinism: DeterminismSpec = field(default_factory=DeterminismSpec)
    timeout: float = 120
    env: Mapping[str, str] = field(default_factory=dict)
    nodes: int = 1
    states_nodes: bool = False  # otherwise a cluster spreads the job over its own
    image: str | None = None
    model_parallel_size: int = 1
    states_model_parallel_size: bool = False
    faults: tuple[Fault, ...] = ()
    expect: Expectation | None = None
    allow_unverified: bool = False
    strict: bool = False
    thorough: bool = False
    accept: tuple[tuple[str, str], ...] = ()  # a check, and the code of a finding or a reason
    allow_write: tuple[Path, ...] = ()  # absolute
    allow_host: tuple[str, ...] = ()
    names_checks: bool = False  # otherwise its checks are the defaults
    start: Literal["auto", "fork", "spawn"] = "auto"
    cuda_on_cpu: Literal["auto", "on", "off"] = "auto"
    asked_world_size: int | None = None  # where the script fixes another one
    why_on_cpu: str | None = None  # where the script's ranks could not share a GPU
    duration: float | None = None
    ranks_per_node: int | None = None  # where the scenario states it
    is_auto_sized: bool = False  # its world size follows the machines, and is provisional until they are known
    # The job at another world size and number of nodes. Raises UsageError.
    resize: "Callable[[int, int], Job] | None" = field(default=None, compare=False, repr=False)
    invocation: Invocation = field(default=Invocation(), compare=False)

    @property
    def is_for_cpu(self) -> bool:
        """Whatever GPUs there are."""
        if self.backend == "gloo":
            return self.device != "cuda"
        return self.backend == "auto" and (self.device == "cpu" or self.cuda_on_cpu == "on")

    @property
    def step_faults(self) -> list[Fault]:
        return [fault for fault in self.faults if fault.kind not in HARDWARE_FAULTS]

    @property
    def hardware_faults(self) -> list[Fault]:
        return [fault for fault in self.faults if fault.kind in HARDWARE_FAULTS]

    @property
    def is_script(self) -> bool:
        return isinstance(self.workload, Script)

    @property
    def data_parallel_size(self) -> int:
        """The number of different shards that a global batch is split into."""
        if isinstance(self.workload, BuiltIn):
            return data_parallel_size(self.workload.strategy, self.world_size, self.model_parallel_size)
        return self.world_size // self.model_parallel_size
