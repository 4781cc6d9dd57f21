"""Tells a hang from slow progress by what was seen of the ranks, and names the odd one."""

from collections import defaultdict
from collections.abc import Mapping

from harness import wording
from harness.evidence.run import Exited, RankEvidence, Run, Snapshot
from harness.evidence.spec import Probe, RunSpec
from harness.judging import blame
from harness.judging.base import Judgement, failed, passed, unverified
from harness.judging.ranks import group_ranks_by, minority
from harness.live import usage
from harness.live.diagnose.observing import Sighting
from harness.live.judges.liveness import blame_hang
from harness.results.verdict import Finding

_LOOK_LONGER = "If one step can take longer than this look did, look again with a longer --duration."
_ON_EACH_NODE = "Run `harness diagnose` on every node, and then `harness report` on all of the results."
_PLACES_TOLD = 3
_LONGEST_STEP = 60  # seconds


def judge(seen: Mapping[int, Sighting], world_size: int) -> Judgement:
    """The job hangs if no rank moves or is at work.

    It makes progress if all ranks move and one is seen to train, or if one reads or writes, as for a checkpoint. Other
    computing may be an evaluation or an endless loop, and nothing is decided. Nor is it if all of this node's ranks
    wait, since they may wait for one that is at work on another node, or for a busy GPU.
    """
    if unread := next((one.unread for one in seen.values() if one.unread), None):
        return unverified(*unread)
    ranks = _evidence(seen, world_size)
    seconds = min(one.seconds for one in seen.values())
    active = [rank for rank, one in seen.items() if one.has_moved or one.work]
    waiting = [rank for rank, one in seen.items() if one.may_wait and rank not in active]
    places = _places([ranks[rank] for rank in sorted(seen, key=lambda rank: rank in waiting)])
    if writing := [rank for rank in active if seen[rank].work == usage.MOVING_DATA and waiting]:
        return passed(f"no hang: {wording.ranks(writing)} kept {usage.MOVING_DATA}", wording.sentence(places))
    trains = any(one.has_moved and one.was_training for one in seen.values())
    if trains and len(active) == sum(one.pid > 0 for one in seen.values()):
        return passed(f"no hang: {wording.ranks(active)} kept moving for {seconds:g} s", wording.sentence(places))
    if running := active or (list(seen) if all(one.has_woken for one in seen.values()) else []):
        message = f"{wording.ranks(running)} kept running, but no step was seen in {seconds:g} s: {places}"
        return unverified("undecided", message, f"That may be long work, or a loop that never ends. {_LOOK_LONGER}")
    if len(waiting) == len(seen) and any(one.may_wait_for_gpu for one in seen.values()) and seconds < _LONGEST_STEP:
        message = f"the ranks stood still for {seconds:g} s, but a GPU may be at work: {places}"
        hint = f"To tell a long step from a hang, look again with --duration {_LONGEST_STEP}s."
        return unverified("undecided", message, "\n".join([hint, *_from_dumps(seen)[1], *_from_nccl(seen)]))
    if len(seen) < world_size and len(waiting) == len(seen):
        message = f"the ranks that were seen all wait, perhaps for one on another node: {places}"
        return unverified("undecided", message, "\n".join(filter(None, [_ON_EACH_NODE, *_from_nccl(seen)])))
    return failed([_hang(seen, ranks, seconds)])


def _hang(seen: Mapping[int, Sighting], ranks: list[RankEvidence], seconds: float) -> Finding:
    # `blame` takes its ranks' numbers for their places in the list, so those of other nodes stay in it.
    run = Run(RunSpec(name="job", world_size=len(ranks), program=Probe(function="")), ranks)
    places = {(one.position.location, one.position.activity, repr(one.pending[:1])) for one in seen.values()}
    finding = blame_hang(run, seconds, _LOOK_LONGER, may_match=len(places) == 1 or len(seen) < len(ranks))
    finding.message = finding.message.replace("had not started", "ran on other nodes")
    behind, of_dumps = _from_dumps(seen)
    if finding.rank is None and behind:
        position = seen[behind[0]].position
        finding.rank, finding.ranks = behind[0], behind
        finding.location, finding.stack = position.location, position.stack
    said = [finding.hint, *of_dumps, *_from_nccl(seen), _LOOK_LONGER, _ON_EACH_NODE if len(seen) < len(ranks) else ""]
    finding.hint = "\n".join(dict.fromkeys(filter(None, said)))
    return finding


def _evidence(seen: Mapping[int, Sighting], world_size: int) -> list[RankEvidence]:
    ranks = []
    for rank in range(world_size):
        one = seen.get(rank) or Sighting(pid=-1, may_wait=True)
        snapshot = Snapshot(
            progress=0, cpu_seconds=0, position=one.position, can_wait=one.may_wait, pending=one.pending
        )
        ranks.append(
            RankEvidence(
                rank,
                environment={"pid": one.pid} if rank in seen else {},
                snapshot=snapshot,
                frozen=one.is_stopped,
                exited=None if one.pid else Exited(code=0),
            )
        )
    return ranks


def _places(ranks: list[RankEvidence]) -> str:
    alike = defaultdict(list)
    for rank in ranks:
        alike[blame.position_of(rank).location, blame.position_of(rank).activity].append(rank)
    told = [blame.doing(group) for group in list(alike.values())[:_PLACES_TOLD]]
    return "; ".join(told) + ("; and others elsewhere" if len(alike) > _PLACES_TOLD else "")


def _from_dumps(seen: Mapping[int, Sighting]) -> tuple[list[int], list[str]]:
    """The ranks that have issued fewer collectives on a group than its other ranks, and a sentence on that."""
    dumped = {rank: one.last_collectives for rank, one in seen.items() if one.last_collectives}
    for group in dict.fromkeys(group for own in dumped.values() for group in own):
        counts = {rank: own[group] for rank, own in dumped.items() if group in own}
        if len(sides := group_ranks_by(counts.items())) > 1:
            behind = minority(sides) or min(sides, key=lambda side: counts[side[0]])
            told = wording.listing(f"{counts[side[0]]:,} on {wording.ranks(side)}" for side in sides[::-1])
            return behind, [f"In the flight recorder's dumps, the last collective of group {group} is number {told}."]
    return [], [f"The flight recorder's dumps of {wording.ranks(dumped)} agree in their counts."] if dumped else []


def _from_nccl(seen: Mapping[int, Sighting]) -> list[str]:
    return [f"NCCL's status service says:\n{one.nccl_says}" for one in seen.values() if one.nccl_says][:1]
