"""Says in words what became of a rank."""

import re
import signal

from harness import wording
from harness.evidence.position import Position
from harness.evidence.run import RankEvidence

_LOST_PEER = re.compile(
    r"Connection (closed|reset) by|Broken pipe|Read error|Socket (unexpectedly )?closed|Timed out waiting"
    r"|remote process exited|communicator was aborted|ncclRemoteError|Application timeout caused pair closure",
    re.IGNORECASE,
)
_MISMATCH = re.compile(r"gloo::EnforceNotMet|Watchdog caught collective operation timeout")


def position(rank: RankEvidence) -> Position:
    records = (rank.ended, rank.exited, rank.snapshot if not rank.gone else None)
    return next((record.position for record in records if record and record.position), Position())


def lost_a_peer(rank: RankEvidence) -> bool:
    """It failed only because another rank had gone."""
    if rank.ended is None:
        return bool(rank.exited and rank.exited.code and _LOST_PEER.search(rank.exited.last_output))
    return (
        rank.ended.how == "raised"
        and position(rank).activity not in (None, "the data loader")
        and bool(_LOST_PEER.search(rank.ended.message))
    )


def aborted_by_backend(rank: RankEvidence) -> bool:
    """The backend aborts whichever rank notices a mismatch, which need not be the one at fault."""
    return bool(rank.exited and rank.exited.code == -signal.SIGABRT and _MISMATCH.search(rank.exited.last_output))


def has_failed(rank: RankEvidence) -> bool:
    died = rank.exited is not None and rank.exited.code != 0
    return not rank.frozen and (died or (rank.ended is not None and not rank.done))


def has_left(rank: RankEvidence) -> bool:
    return rank.done and not has_failed(rank) and not is_parked(rank)


def is_parked(rank: RankEvidence) -> bool:
    return rank.ended is not None and rank.ended.how == "parked"


def at(rank: RankEvidence) -> str:
    location = position(rank).location
    return f" at {location}" if location else ""


def doing(ranks: list[RankEvidence]) -> str:
    """'rank 0 called all_reduce at train.py:12', for ranks that are in the same place."""
    first, who = ranks[0], wording.ranks(rank.rank for rank in ranks)
    place = position(first)
    was = "was" if len(ranks) == 1 else "were"
    if has_left(first):
        return f"{who} had ended"
    if is_parked(first):
        return f"{who} had reached the step limit"
    if place.in_collective:
        return f"{who} called {place.activity}{at(first)}"
    if place.activity:
        pending = first.snapshot.pending if first.snapshot and not first.gone else []
        waiting = f", waiting for {pending[0].name}," if pending and at(first) else ""
        return f"{who} {was} in {place.activity}{waiting}{at(first)}"
    if not first.environment:
        return f"{who} had not started"
    return f"{who} {was}{at(first) or ' outside any collective'}"


def failure(rank: RankEvidence) -> tuple[str, str]:
    """A finding's code, and the rest of a sentence that begins with the rank."""
    if rank.ended and rank.ended.how == "raised":
        return "rank_raised", f"raised{at(rank)}: {rank.ended.message}"
    if rank.ended and rank.ended.how == "exited":
        return "rank_exited", f"called {rank.ended.message}{at(rank)}"
    code = rank.exited.code if rank.exited else 0
    if code >= 0:
        return "rank_exited", f"exited with code {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    return "rank_killed", f"was killed by {name}{at(rank)}"
