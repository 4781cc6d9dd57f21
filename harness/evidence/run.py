"""All that is known about one run once it has ended."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter

from harness.evidence.assignment import Protection
from harness.evidence.faults import Fault
from harness.evidence.position import Position
from harness.evidence.record import ByKind, K, Record, find
from harness.evidence.spec import RunSpec, Spawning
from harness.evidence.training import Overview, Step


class Pending(Record):
    """A collective that was issued and has not finished."""

    name: str
    group: str
    members: list[int]
    peer: int | None = None  # of a send or a receive
    sizes: list[list[int]] = []
    dtypes: list[str] = []


class Started(Record):
    kind: Literal["started"] = "started"
    environment: dict[str, Any]


class Protected(Record):
    """The rank runs a user's script, and is about to start it."""

    kind: Literal["protected"] = "protected"
    protection: Protection
    filters_connections: bool = False


class HeldBack(Record):
    """Something that was on its way to a service, and did not leave."""

    kind: Literal["held_back"] = "held_back"
    what: Literal["request", "connection", "wandb run", "read"]  # a read is sent, but asks for what was held back
    where: str  # a host, perhaps with a port
    program: str = ""  # that tried to connect
    location: str | None = None
    may_mislead: bool = False  # the script uses an answer that may not be the one it would really get
    steps: int = 0  # that the rank had taken; the supervisor fills it in


class FoundSecrets(Record):
    kind: Literal["found_secrets"] = "found_secrets"
    values: list[str]


class ThreadRaised(Record):
    """A thread that does not train has died, and the script goes on."""

    kind: Literal["thread_raised"] = "thread_raised"
    message: str
    position: Position


class Joined(Record):
    kind: Literal["joined"] = "joined"
    backend: str
    world_size: int


class Noted(Record):
    """What an instrument sent at once, and not with a step."""

    kind: Literal["noted"] = "noted"
    records: ByKind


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
    pending: list[Pending] = []  # read only once `progress` has stopped, since reading is slow
    transports: list[str] = []  # NCCL's, for a rank that never sends its final event


class Ended(Record):
    """The rank's final event."""

    kind: Literal["ended"] = "ended"
    how: Literal["finished", "stopped", "raised", "exited", "unable"]
    message: str = ""
    reason: str | None = None  # for 'unable': the harness cannot do its part here
    hint: str | None = None
    retry: tuple[str, ...] = ()
    spawning: Spawning | None = None  # what the rank learnt of how the script starts its ranks
    shareable_imports: int | None = None  # only this many of the fork server's imports hold for the rank
    refused_path: str | None = None  # of a write that the view could not take
    wants_gpu: bool = False  # the failure came from code that needs one, or from a test for one
    wants_nccl: bool = False  # gloo refused a call while it stood in for NCCL
    # A run of any length meets it: an import failed, a module or DDP's wrapper has no such attribute, or torch.load
    # refused an object.
    is_unavoidable: bool = False
    lacks_item: bool = False  # `next` met the end of an iterator, and the script did not expect one
    position: Position | None = None
    peak_memory: int | None = None  # bytes: CUDA's allocator peak, or resident memory
    cpu_wait_share: float = 0  # of its life, in which it was ready to run and had no core
    settings: dict[str, Any] = {}  # seeds and flags, read back from torch

    @property
    def is_failure(self) -> bool:
        return self.how in ("raised", "exited")


class Exited(Record):
    """From the node: the process is gone, and the harness did not end it."""

    kind: Literal["exited"] = "exited"
    code: int  # negative for a signal
    position: Position | None = None  # from faulthandler
    last_output: str = ""


Event = Annotated[
    Started
    | Protected
    | HeldBack
    | FoundSecrets
    | ThreadRaised
    | Joined
    | Step
    | Overview
    | Noted
    | Observation
    | Injected
    | Snapshot
    | Ended
    | Exited,
    Field(discriminator="kind"),
]


@dataclass
class RankEvidence:
    rank: int
    node: int = 0
    environment: dict[str, Any] = field(default_factory=dict)
    protected: Protected | None = None
    held_back: list[HeldBack] = field(default_factory=list)
    secrets: list[str] = field(default_factory=list)
    dead_threads: list[ThreadRaised] = field(default_factory=list)
    joined: Joined | None = None
    steps: list[Step] = field(default_factory=list)
    overview: Overview = field(default_factory=Overview)
    noted: list[Noted] = field(default_factory=list)
    observations: list[dict[str, Any]] = field(default_factory=list)
    injected: list[Fault] = field(default_factory=list)
    snapshot: Snapshot | None = None
    ended: Ended | None = None
    exited: Exited | None = None
    last_output: str = ""
    frozen: bool = False  # it did not answer, and was aborted for its stack
    left_at: float | None = None  # when it ended or exited, on the judge's clock

    def __getitem__(self, kind: type[K]) -> K:
        """A recorder's record of the whole run."""
        return find(self.overview.records, kind)

    def has(self, kind: type[K]) -> bool:
        return kind.filed_as() in self.overview.records

    def all(self, kind: type[K]) -> list[K]:
        """The records of this kind that an instrument passed to `observer.note`, in order."""
        return [record for noted in self.noted for record in noted.records.values() if isinstance(record, kind)]

    @property
    def done(self) -> bool:
        """It reached the end of its program, or the step limit."""
        if self.ended is None:
            return self.exited is not None and self.exited.code == 0  # through os._exit
        return self.ended.how in ("finished", "stopped")

    @property
    def transports(self) -> list[str]:
        """How NCCL connected it to other ranks, such as P2P or NET/IB."""
        at_end = self.ended.settings.get("transports") if self.ended else None
        return at_end or (self.snapshot.transports if self.snapshot else [])

    @property
    def gone(self) -> bool:
        return self.ended is not None or self.exited is not None


# complete: every rank is done, or waits only for ranks that are stopped at the step limit.
Outcome = Literal["complete", "crashed", "deadlocked", "timed_out", "node_lost"]


@dataclass
class Run:
    spec: RunSpec
    ranks: list[RankEvidence]
    outcome: Outcome = "complete"
    timeout: float = 0
    lost_nodes: dict[int, str] = field(default_factory=dict)  # node -> what happened to it
    crashed_only_once: bool = False  # a second try got further
    failure_in_parallel: str = ""  # how a first try failed, which ran beside other runs
    log: str = ""  # rank 0's, in the results

    __pydantic_config__ = Record.model_config

    def save(self, path: Path) -> None:
        path.write_bytes(TypeAdapter(Run).dump_json(self))

    @staticmethod
    def load(path: Path) -> "Run":
        return TypeAdapter(Run).validate_json(path.read_bytes())

    @property
    def most_steps(self) -> int:
        """Of any rank."""
        return max(len(rank.steps) for rank in self.ranks)

    @property
    def optimizers(self) -> int:
        """How many optimizers take turns on rank 0, and so how many steps make one update of all the weights."""
        return len({step.optimizer for step in self.ranks[0].steps}) or 1

    @property
    def complete(self) -> bool:
        return self.outcome == "complete"

    @property
    def inability(self) -> Ended | None:
        """The final event of a rank in which the harness could not do its part. That is no fault of the script."""
        return next((rank.ended for rank in self.ranks if rank.ended and rank.ended.how == "unable"), None)
