"""What the judging monitor knows of each rank of the job. None of it grows with the steps."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from harness.evidence.position import Position
from harness.evidence.run import Ended, Snapshot
from harness.live.protocol import Facts, Hello, NotFinite, Report


@dataclass
class Rank:
    hello: Hello
    node: int = 0  # 0 is the judge's own, and the others count in the order in which they called
    facts: Facts = field(default_factory=Facts)
    steps: int = 0
    progress: int = -1
    losses: int = 0
    not_finite: NotFinite | None = None
    # These three are known only while it makes no progress.
    snapshot: Snapshot | None = None
    work: str | None = None  # empty if it is idle
    is_silent: bool = False
    ended: Ended | None = None
    has_exited: bool = False
    exit_code: int | None = None
    last_call: Position = field(default_factory=Position)  # the call that it waited in when its process ended
    left_at: float | None = None
    is_unseen: bool = False  # the connection to it or to its node was lost

    @property
    def number(self) -> int:
        return self.hello.rank

    @property
    def is_running(self) -> bool:
        return not (self.has_exited or self.is_unseen)

    def note_report(self, report: Report) -> bool:
        """Returns whether the rank has made progress."""
        self.steps, self.losses = report.steps, report.losses
        self.not_finite = NotFinite(**report.not_finite) if report.not_finite else None
        if report.facts:
            self.facts = Facts(**report.facts)
        if has_moved := report.progress != self.progress:
            self.progress, self.snapshot, self.work, self.is_silent = report.progress, None, None, False
        return has_moved

    def note(self, kind: str, fields: dict[str, Any], now: float) -> None:
        if kind == "stack":
            self.snapshot = Snapshot(progress=self.progress, cpu_seconds=0, **fields)
        elif kind == "facts":
            self.facts = Facts(**fields)
        elif kind == "usage":
            self.work, self.is_silent = fields["work"], fields["is_silent"]
        elif kind == "ended":
            self.ended, self.left_at = Ended(**fields), now
        elif kind == "exited":
            self.has_exited, self.exit_code, self.last_call = True, fields["code"], Position(**fields["position"])
            self.steps, self.left_at = max(self.steps, fields["steps"]), self.left_at or now
        elif kind == "unseen":
            self.is_unseen = True


class Ranks(dict[int, Rank]):
    """By number. A rank that has never called is absent."""

    def __init__(self, world_size: int) -> None:
        super().__init__()
        self.world_size = world_size

    def unseen(self) -> list[int]:
        return [number for number in range(self.world_size) if number not in self or self[number].is_unseen]

    def steps(self) -> int:
        return max((rank.steps for rank in self.values()), default=0)


def numbers(ranks: Iterable[Rank]) -> list[int]:
    return sorted(rank.number for rank in ranks)
