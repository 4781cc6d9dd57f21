"""Finds a hang, and the rank that died first. `blame` names the culprit, as it does for a run of the harness's own."""

import signal
from collections.abc import Iterator
from typing import Any, cast

from harness import torch_messages, wording
from harness.evidence.run import Exited, Outcome, RankEvidence, Run, Snapshot
from harness.evidence.spec import RunSpec, Training
from harness.judging import blame
from harness.judging.base import Judgement, passed
from harness.launch.stall import can_still_match
from harness.live.judges import Judge
from harness.live.protocol import Report
from harness.live.ranks import Rank, Ranks
from harness.results.verdict import Finding

_SETTLING_SECONDS = 1.5  # for the other ranks to say where they were
_LONGEST_TICK = 2  # a longer gap means that the monitor was suspended, and perhaps the job with it
_TIMEOUTS_AT_WORK = 10
_STOPPING = (-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)


class Liveness(Judge):
    """A job hangs if for the whole timeout no rank makes progress and none is at work.

    Progress is a batch, a pass, a step or a collective. So a rank that sleeps while the others wait for it is a hang,
    and one that writes a checkpoint meanwhile is not. Where that cannot be proved, because a rank is out of sight or
    computes without end, there is only a warning.
    """

    check = "liveness"

    def __init__(self, ranks: Ranks, timeout: float) -> None:
        super().__init__(ranks)
        self.timeout = timeout
        self.is_hung = False
        self.is_stopping = False  # the user or the scheduler has asked the job to end
        self.has_command_failed = False
        self.stalled_seconds = self._idle_seconds = 0.0
        self._judged_at: float | None = None
        self._has_told_failure = self._has_warned = False

    def note_progress(self) -> None:
        self.stalled_seconds = self._idle_seconds = 0.0
        self.is_hung = self._has_warned = False

    def note(self, rank: Rank, report: Report) -> None:
        if rank.note_report(report):
            self.note_progress()

    def judge(self, now: float, is_over: bool) -> Iterator[Finding]:
        seconds, self._judged_at = min(now - (self._judged_at or now), _LONGEST_TICK), now
        running = [rank for rank in self.ranks.values() if rank.is_running]
        gone = [rank for rank in self.ranks.values() if self._has_failed(rank)]
        if gone and not self._has_told_failure and (is_over or now - _first(gone) > _SETTLING_SECONDS):
            self._has_told_failure = True
            if not (self.is_stopping or self.is_hung):
                yield from self._failure()
        if is_over or not running:
            return
        self.stalled_seconds += seconds
        self._idle_seconds = 0 if any(rank.work for rank in running) else self._idle_seconds + seconds
        is_idle = self._idle_seconds >= self.timeout and all(rank.work == "" for rank in running)
        if is_idle and not self.ranks.unseen():
            if not self.is_hung:
                self.is_hung = True
                yield from () if gone else [self._hang(self._evidence(), self.timeout)]
        elif (is_idle or self.stalled_seconds >= _TIMEOUTS_AT_WORK * self.timeout) and not self._has_warned:
            self._has_warned = True
            yield self._no_progress(running)

    def conclude(self) -> Judgement:
        return passed(f"{wording.count(self.ranks.world_size, 'rank')} ran to the end")

    def _has_failed(self, rank: Rank) -> bool:
        """A rank that vanished may have called os._exit(0), so it has failed only if something else has."""
        if rank.exit_code is not None:
            return rank.exit_code != 0
        if rank.ended:
            return rank.ended.is_failure
        return rank.has_exited and (
            self.has_command_failed or any(one.ended and one.ended.is_failure for one in self.ranks.values())
        )

    def _failure(self) -> Iterator[Finding]:
        """Yields a finding on the rank that failed first, by itself.

        A rank only follows if it lost its connection to another, or if the launcher then stopped it. One that the
        backend ended for waiting too long, or for a call that did not match, is a witness and no culprit.
        """
        ranks = self._evidence()
        failed = sorted(filter(blame.has_failed, ranks), key=lambda rank: rank.left_at or 0)
        lost = [rank for rank in failed if blame.lost_a_peer(rank)]
        stopped = [rank for rank in failed if _was_stopped(rank)]
        if not failed or len(stopped) == len(failed):
            return
        first = failed[0]
        is_aborted = bool(first.exited and first.exited.code == -signal.SIGABRT)
        timed_out = bool(first.ended and torch_messages.BACKEND_TIMED_OUT.occur_in(first.ended.message))
        if (is_aborted or timed_out) and first.snapshot and first.snapshot.can_wait and not self.ranks.unseen():
            for rank in failed:
                rank.ended = rank.exited = None
            yield self._hang(ranks, None)
            return
        witnesses = [] if first in stopped and lost and len(stopped) + len(lost) == len(failed) else stopped
        aborted = [rank for rank in failed if rank.exited and rank.exited.code == -signal.SIGABRT]
        calls = {(call.activity, call.location) for rank in failed if (call := blame.position_of(rank)).activity}
        if len(calls) > 1 and len(aborted) + len(lost) + len(stopped) == len(failed):
            witnesses = [*stopped, *aborted] if aborted and first not in stopped else witnesses
        for rank in witnesses:
            position = blame.position_of(rank)
            rank.snapshot = Snapshot(progress=0, cpu_seconds=0, position=position, can_wait=bool(position.activity))
            rank.ended = rank.exited = None
        run = self._run(ranks, "crashed")
        if len(witnesses) + len(lost) == len(failed) and not aborted and self.ranks.unseen():
            run.lost_nodes = {rank.node: "was lost" for rank in self.ranks.values() if rank.is_unseen and rank.node}
            if not (run.lost_nodes or any(map(blame.has_left, ranks))):
                return  # the cause lies in a rank that was never seen
        yield blame.blame(run, name_the_run=False)[0]

    def _hang(self, ranks: list[RankEvidence], seconds: float | None) -> Finding:
        on_gpus = any("nccl" in rank.facts.backend for rank in self.ranks.values())
        advice = "If it is meant to wait this long, raise --timeout, or else the timeout of init_process_group."
        return blame_hang(self._run(ranks, "timed_out"), seconds, advice, can_still_match(ranks, on_gpus))

    def _no_progress(self, running: list[Rank]) -> Finding:
        ranks, unseen = self._evidence(), self.ranks.unseen()
        odd = [one for one in running if one.work] or [
            one for one in running if not (one.snapshot and one.snapshot.can_wait)
        ]
        first = (odd or running)[0]
        why = f"{wording.ranks(unseen)} could not be watched" if unseen else f"it is still {first.work or 'at work'}"
        position = blame.position_of(ranks[first.number])
        return Finding(
            code="no_progress",
            severity="warning",
            message=f"after step {self.ranks.steps()}, no rank made progress for {self.stalled_seconds:.0f} s: "
            f"{blame.doing([ranks[first.number]])}, and {why}",
            rank=first.number if odd else None,
            step=self.ranks.steps() + 1,
            location=position.location,
            stack=position.stack or None,
            hint="That does not prove a hang, so the monitor never ends the job for it.",
        )

    def _evidence(self) -> list[RankEvidence]:
        evidence = [RankEvidence(number, node=-1) for number in range(self.ranks.world_size)]
        for number, rank in self.ranks.items():
            own = evidence[number]
            own.node, own.environment, own.left_at = rank.node, {"host": rank.hello.host}, rank.left_at
            own.steps = cast(Any, range(rank.steps))  # only their number is known, and `blame` needs no more
            own.snapshot, own.frozen = rank.snapshot, rank.is_silent and not (rank.ended or rank.has_exited)
            own.ended = None if rank.exit_code == 0 else rank.ended
            if rank.has_exited:
                code = rank.exit_code
                if code is None:
                    code = blame.UNKNOWN_EXIT_CODE if self._has_failed(rank) else 0
                own.exited = Exited(code=code, position=rank.last_call)
                if code and own.ended and not own.ended.is_failure:
                    own.ended = None  # Python tells no exit handler of sys.exit(1)
        return evidence

    def _run(self, ranks: list[RankEvidence], outcome: Outcome) -> Run:
        return Run(RunSpec(name="job", world_size=len(ranks), program=Training(steps=0)), ranks, outcome)


def blame_hang(run: Run, seconds: float | None, advice: str, may_match: bool) -> Finding:
    """It is a deadlock if every rank waits in a call that cannot match. Without `seconds`, the backend timed out."""
    present = [rank for rank in run.ranks if not rank.gone]
    all_wait = bool(present) and all(rank.snapshot and rank.snapshot.can_wait and not rank.frozen for rank in present)
    is_deadlock = all_wait and (not may_match or len(present) < len(run.ranks))
    run.outcome, run.timeout = "deadlocked" if is_deadlock else "timed_out", seconds or 0
    finding = blame.blame(run, name_the_run=False)[0]
    if seconds is None:
        finding.message = finding.message.replace("no rank made progress for 0 s", "the backend timed out")
    if "--set timeout" in (finding.hint or ""):
        finding.hint = advice
    return finding


def _first(ranks: list[Rank]) -> float:
    return min(rank.left_at or 0 for rank in ranks)


def _was_stopped(rank: RankEvidence) -> bool:
    if rank.ended:
        return rank.ended.message == "KeyboardInterrupt"
    return bool(rank.exited and rank.exited.code in _STOPPING)
