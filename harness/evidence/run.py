"""All that is known about one run once it has ended."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field

from harness.evidence.record import Record
from harness.evidence.spec import Fault, RunSpec
from harness.evidence.training import Step, Traits


class Position(Record):
    """Where a rank's main thread is, or was when it died."""

    location: str | None = None  # file:line in the user's code
    activity: str | None = None  # a collective's name, 'backward' or 'forward'
    in_collective: bool = False  # `activity` is a collective
    stack: str = ""


class Pending(Record):
    """A collective that was issued and has not finished."""

    name: str
    group: str
    members: list[int]
    sequence: int
    sizes: list[list[int]] = []


class Started(Record):
    kind: Literal["started"] = "started"
    environment: dict[str, Any]


class Joined(Record):
    kind: Literal["joined"] = "joined"
    backend: str
    world_size: int


class Observation(Record):
    """One thing that a probe yielded."""

    kind: Literal["observation"] = "observation"
    value: dict[str, Any]


class Injected(Record):
    kind: Literal["injected"] = "injected"
    fault: Fault


class Snapshot(Record):
    """A rank's answer when the run has gone quiet."""

    kind: Literal["snapshot"] = "snapshot"
    progress: int  # grows with every batch, forward pass and collective
    cpu_seconds: float
    position: Position
    can_wait: bool  # the main thread is in a call that waits for other ranks
    pending: list[Pending] = []
    issued: dict[str, int] = {}  # group -> the sequence number of its last collective


class Ended(Record):
    """The rank's last word."""

    kind: Literal["ended"] = "ended"
    how: Literal["finished", "parked", "raised", "exited", "unable"]
    message: str = ""
    reason: str | None = None  # for 'unable': the harness cannot do its part here
    position: Position | None = None
    final_weights: dict[str, int] = {}
    peak_memory: int | None = None  # bytes: CUDA's allocator peak, or resident memory
    settings: dict[str, Any] = {}  # seeds and flags, read back from torch


class Exited(Record):
    """From the node: the process is gone, and the harness did not end it."""

    kind: Literal["exited"] = "exited"
    code: int  # negative for a signal
    position: Position | None = None  # from faulthandler
    last_output: str = ""


Event = Annotated[
    Started | Joined | Step | Traits | Observation | Injected | Snapshot | Ended | Exited, Field(discriminator="kind")
]


@dataclass
class RankEvidence:
    rank: int
    node: int = 0
    environment: dict[str, Any] = field(default_factory=dict)
    joined: Joined | None = None
    steps: list[Step] = field(default_factory=list)
    traits: Traits = field(default_factory=Traits)
    observations: list[dict[str, Any]] = field(default_factory=list)
    injected: list[Fault] = field(default_factory=list)
    snapshot: Snapshot | None = None
    ended: Ended | None = None
    exited: Exited | None = None
    left_at: float | None = None  # when it ended or exited, on the judge's clock

    @property
    def done(self) -> bool:
        """It reached the end of its program, or the step limit."""
        return self.ended is not None and self.ended.how in ("finished", "parked")

    @property
    def gone(self) -> bool:
        return self.ended is not None or self.exited is not None


# complete: every rank is done, or waits only for ranks that are parked at the step limit.
Outcome = Literal["complete", "crashed", "deadlocked", "timed_out", "node_lost"]


@dataclass
class Run:
    spec: RunSpec
    ranks: list[RankEvidence]
    outcome: Outcome = "complete"
    lost_nodes: dict[int, str] = field(default_factory=dict)  # node -> what happened to it

    @property
    def complete(self) -> bool:
        return self.outcome == "complete"
