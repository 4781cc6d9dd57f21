"""Watches one run to its end, and gathers its evidence. A rank's death is an ordinary event."""

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError

from harness.evidence.faults import NODE_FAULTS
from harness.evidence.run import (
    Ended,
    Event,
    Exited,
    FoundSecrets,
    HeldBack,
    Injected,
    Joined,
    Noted,
    Observation,
    Outcome,
    Protected,
    RankEvidence,
    Run,
    Snapshot,
    Started,
    ThreadRaised,
)
from harness.evidence.spec import JobEnv, RunSpec
from harness.evidence.training import Overview, Step
from harness.launch import stall
from harness.launch.node_group import Message, NodeGroup, node_of

_INSPECT_EVERY = 0.5  # seconds of quiet
_BLOCKED_SNAPSHOTS = 4  # in a row on every rank, before a deadlock is called
_BLOCKED_SECONDS_ON_GPUS = 30  # NCCL connects, and cuDNN tunes, inside a first call
_SECONDS_TO_ANSWER = 2.0
_START_SECONDS = 300  # a spawned rank imports torch before its clock starts


class Supervisor:
    def __init__(
        self,
        node_group: NodeGroup,
        spec: RunSpec,
        job_env: JobEnv,
        on_output: Callable[[int, bytes], None],
        on_event: Callable[[Event], None] = lambda event: None,
    ) -> None:
        self._node_group, self._job_env = node_group, job_env
        self._on_output, self._on_event = on_output, on_event
        ranks = [RankEvidence(rank, node_of(rank, spec, job_env)) for rank in range(spec.world_size)]
        self._run = Run(spec, ranks, timeout=job_env.timeout)
        self._blocked = [0] * spec.world_size
        self._on_gpus = job_env.device == "cuda"
        patience = min(_BLOCKED_SECONDS_ON_GPUS, job_env.timeout / 2) if self._on_gpus else 0
        self._blocked_snapshots = max(_BLOCKED_SNAPSHOTS, patience / _INSPECT_EVERY)
        self._answered_at = [0.0] * spec.world_size
        self._progress_at = self._inspected_at = 0.0

    def run(self, cancelled: threading.Event | None = None) -> Run:
        try:
            self._node_group.start(self._run.spec, self._job_env)
            self._progress_at = time.monotonic()
            while (outcome := self._outcome()) is None:
                if cancelled and cancelled.is_set():
                    raise CancelledError
                self._take(self._node_group.poll(0.1))
                self._inspect_if_quiet()
            self._run.outcome = outcome
            if outcome != "complete":
                self._read_final_events()
        finally:
            self._take(self._node_group.stop())
        return self._run

    def _outcome(self) -> Outcome | None:
        """Returns how the run has ended, or None while it goes on.

        It has deadlocked if all running ranks were blocked in several snapshots in a row, in calls that cannot match.
        It has timed out if no rank made progress within the timeout, as when one sleeps or computes for ever.
        """
        ranks = self._run.ranks
        if any(_has_crashed(rank) for rank in ranks):
            return "crashed"
        if all(_is_over(rank) for rank in ranks):
            return "complete"
        if self._node_group.lost_nodes():
            return "node_lost"
        running = [rank for rank in ranks if not rank.gone]
        stuck = running and all(self._blocked[rank.rank] >= self._blocked_snapshots for rank in running)
        if stuck and not stall.can_still_match(ranks, self._on_gpus):
            # Waiting for a rank that the harness stopped is the harness's doing.
            stopped = [rank for rank in ranks if rank.ended and rank.ended.how == "stopped"]
            waits_for_stopped = (
                stopped and len(stopped) + len(running) == len(ranks) and not stall.left_behind(stopped, running)
            )
            return "complete" if waits_for_stopped else "deadlocked"
        limit = self._job_env.timeout + (0 if all(rank.environment or rank.gone for rank in ranks) else _START_SECONDS)
        if time.monotonic() - self._progress_at > limit and self._had_time_to_answer(running):
            return "timed_out"
        return None

    def _had_time_to_answer(self, running: list[RankEvidence]) -> bool:
        """Batches and collectives show only in snapshots, so a timeout needs some that are new enough."""
        due = self._progress_at + self._job_env.timeout
        return time.monotonic() > due + _SECONDS_TO_ANSWER or all(self._answered_at[r.rank] > due for r in running)

    def _inspect_if_quiet(self) -> None:
        now = time.monotonic()
        if now - max(self._progress_at, self._inspected_at) > _INSPECT_EVERY:
            self._inspected_at = now
            self._node_group.inspect()

    def _read_final_events(self) -> None:
        """Learns where every rank is. One that cannot say, because it is frozen, is made to dump its stack."""
        self._run.lost_nodes = self._node_group.lost_nodes()
        self._wait_until(lambda: not self._running(), 0.2)  # the peers of a dead rank fail by themselves
        asked_at = time.monotonic()
        self._node_group.inspect()

        def silent() -> list[int]:
            return [rank.rank for rank in self._running() if self._answered_at[rank.rank] < asked_at]

        self._wait_until(lambda: not silent(), _SECONDS_TO_ANSWER)
        if frozen := silent():
            for rank in frozen:
                self._run.ranks[rank].frozen = True
            self._node_group.abort(frozen)
            self._wait_until(lambda: not silent(), _SECONDS_TO_ANSWER)
        self._run.lost_nodes = self._node_group.lost_nodes()
        if self._run.lost_nodes:
            self._run.outcome = "node_lost"

    def _running(self) -> list[RankEvidence]:
        return [rank for rank in self._run.ranks if not rank.gone and rank.node not in self._run.lost_nodes]

    def _wait_until(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline:
            self._take(self._node_group.poll(0.02))

    def _take(self, messages: Iterable[Message]) -> None:
        for message in messages:
            if isinstance(message.content, bytes):
                self._on_output(message.rank, message.content)
            elif isinstance(held := message.content, HeldBack):  # no progress, since a client may retry for ever
                rank = self._run.ranks[message.rank]
                rank.held_back.append(held.model_copy(update={"steps": len(rank.steps)}))
            elif isinstance(message.content, Snapshot):
                self._take_snapshot(self._run.ranks[message.rank], message.content)
            else:
                self._take_event(self._run.ranks[message.rank], message.content)

    def _take_snapshot(self, rank: RankEvidence, snapshot: Snapshot) -> None:
        blocked = stall.is_blocked(rank.snapshot, snapshot, spins=self._on_gpus)
        self._blocked[rank.rank] = self._blocked[rank.rank] + 1 if blocked else 0
        self._answered_at[rank.rank] = time.monotonic()
        if snapshot.progress != (rank.snapshot.progress if rank.snapshot else 0):
            self._progress_at = time.monotonic()
        rank.snapshot = snapshot

    def _take_event(self, rank: RankEvidence, event: Event) -> None:
        self._progress_at = time.monotonic()
        self._blocked[rank.rank] = 0
        self._on_event(event)
        match event:
            case Step():
                rank.steps.append(event)
            case Noted():
                rank.noted.append(event)
            case Observation():
                rank.observations.append(event.value)
            case Overview():
                rank.overview = event
            case Started():
                rank.environment = event.environment
            case Protected():
                rank.protected = event
            case FoundSecrets():
                rank.secrets += event.values
            case ThreadRaised():
                rank.dead_threads.append(event)
            case Joined():
                rank.joined = event
            case Injected():
                rank.injected.append(event.fault)
                if event.fault.kind in NODE_FAULTS:
                    self._node_group.inject(event.fault)
            case Ended():
                rank.ended = event
            case Exited():
                rank.exited = event
        if rank.gone and rank.left_at is None:
            rank.left_at = self._progress_at
            # It may just have released the others from a barrier, so they must show again that they still wait.
            self._blocked = [min(count, int(self._blocked_snapshots) - _BLOCKED_SNAPSHOTS) for count in self._blocked]


def _has_crashed(rank: RankEvidence) -> bool:
    if rank.ended and not rank.done:
        return True
    return rank.exited is not None and rank.exited.code != 0


def _is_over(rank: RankEvidence) -> bool:
    """A script that has finished must also exit; one that hangs on its way out would hang under torchrun."""
    return rank.exited is not None or (rank.ended is not None and rank.ended.how == "stopped")
