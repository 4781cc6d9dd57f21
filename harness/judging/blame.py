"""Finds the rank that broke a run by dying, leaving or making another call, and not those that waited for it."""

import signal

from harness import torch_messages, wording
from harness.evidence.position import Position
from harness.evidence.run import RankEvidence, Run
from harness.evidence.spec import Training
from harness.judging.ranks import group_ranks_by, minority
from harness.judging.training import MAIN
from harness.results.verdict import Finding

UNKNOWN_EXIT_CODE = 256  # of a rank that is another program's child, and was reaped before the harness could look
_PLACES_TOLD = 3
_ONLY_ONCE = (
    "A second run got further. Look for a race between the ranks, or for a file that the first run left behind."
)


def blame(run: Run, *, name_the_run: bool = True) -> list[Finding]:
    """Returns findings on why a run did not complete, with the cause first.

    A lost node comes first. Next come ranks that failed by themselves, in the order in which they left: if rank 2
    raises and the others then lose their connection to it, only rank 2 is named. Next comes a timeout, which is blamed
    on the ranks that were not waiting. Anything else is a mismatch between the ranks' collectives.
    """
    failed = [rank for rank in run.ranks if has_failed(rank) and not lost_a_peer(rank) and not aborted_by_backend(rank)]
    if run.lost_nodes:
        findings = [_lost_node(run, node, fate) for node, fate in run.lost_nodes.items()]
    elif failed and run.outcome == "crashed":
        findings = _failures(run, sorted(failed, key=lambda rank: rank.left_at or 0))
    elif run.outcome == "timed_out" or _holding_up(run):
        findings = [_timeout(run)]
    else:
        findings = [_mismatch(run)]
    if not name_the_run or (isinstance(run.spec.program, Training) and run.spec.name == MAIN):
        return findings
    which = f"in the run '{run.spec.name}', "
    return [finding.model_copy(update={"message": which + finding.message}) for finding in findings]


def _finding(run: Run, code: str, message: str, culprits: list[RankEvidence], hint: str | None) -> Finding:
    """Returns a finding about the culprits, or about all ranks if there are none."""
    involved = culprits or run.ranks
    place = next((place for rank in (*involved, *run.ranks) if (place := position_of(rank)).stack), None)
    is_own = place is position_of(involved[0])
    is_training = isinstance(run.spec.program, Training)
    return Finding(
        code=code,
        message=message,
        rank=involved[0].rank if len(involved) < len(run.ranks) or len(run.ranks) == 1 else None,
        ranks=[rank.rank for rank in involved],
        step=min(len(rank.steps) for rank in involved) + 1 if is_training else None,
        location=place.location if place and (is_own or has_left(involved[0])) else None,
        stack=place.stack if place and is_own else None,
        hint=hint,
    )


def _after(run: Run, rank: RankEvidence) -> str:
    if not isinstance(run.spec.program, Training):
        return ""
    return f"after step {len(rank.steps)}, " if rank.steps else "before the first step, "


def _lost_node(run: Run, node: int, fate: str) -> Finding:
    ranks = [rank for rank in run.ranks if rank.node == node] or run.ranks
    message = f"{_after(run, ranks[0])}node {node}, with {wording.ranks(rank.rank for rank in ranks)}, {fate}"
    hint = "Read that node's own output, and check its memory and its network."
    return _finding(run, "node_lost", message, ranks, hint).model_copy(update={"rank": ranks[0].rank})


def _failures(run: Run, failed: list[RankEvidence]) -> list[Finding]:
    alike: dict[tuple[str, str], list[RankEvidence]] = {}
    for rank in failed:
        alike.setdefault(failure(rank), []).append(rank)
    findings = []
    for (code, fate), ranks in alike.items():
        first = ranks[0]
        everyone = len(ranks) == len(run.ranks) > 1
        who = "every rank" if everyone else wording.ranks(rank.rank for rank in ranks)
        fate = fate.replace("was killed", "were killed") if len(ranks) > 1 and not everyone else fate
        hint = _ONLY_ONCE if run.crashed_only_once else _failure_hint(first)
        findings.append(_finding(run, code, f"{_after(run, first)}{who} {fate}", ranks, hint))
    return findings


def _failure_hint(rank: RankEvidence) -> str | None:
    said = f"{rank.ended.message if rank.ended else ''}\n{rank.exited.last_output if rank.exited else ''}"
    if any(fault.kind == "kill" for fault in rank.injected):
        return "The scenario's `faults` asked for this."
    if rank.exited and rank.exited.code == -signal.SIGKILL:
        return "Something outside Python ended it, most often the kernel when memory runs out."
    if "shared memory" in said or "/torch_" in said or "Bus error" in said:
        return "Shared memory ran out. Give the container more, with --shm-size or shm_size, or use fewer workers."
    if "ModuleNotFoundError" in said and rank.environment.get("in_harness_image"):
        return (
            "The harness's image has torch, but not your project's packages. Build it on your own image with "
            "BASE_IMAGE,\nor add your requirements as examples/own-project does."
        )
    if "Too many open files" in said:
        return "Raise the limit on open files, for example with `ulimit -n 4096`."
    if rank.exited and rank.exited.last_output and not (rank.ended and rank.ended.how == "raised"):
        return f"Its last output:\n{rank.exited.last_output}"
    return None


def _is_waiting(rank: RankEvidence) -> bool:
    """Whether the rank has gone or may be waiting for others, so that it is not the one that holds them up."""
    if rank.gone or rank.frozen or rank.snapshot is None:
        return rank.gone and not rank.frozen
    return rank.snapshot.can_wait or rank.snapshot.position.in_collective


def _holding_up(run: Run) -> list[RankEvidence]:
    """Returns the ranks that were busy or asleep when the backend's own timeout ended the others.

    It returns none if one of them is in a backward pass, where it may itself be waiting for a collective.
    """
    timed_out = any(rank.ended and torch_messages.BACKEND_TIMED_OUT.occur_in(rank.ended.message) for rank in run.ranks)
    busy = [rank for rank in run.ranks if not _is_waiting(rank)]
    return busy if timed_out and not any(position_of(rank).activity == "backward" for rank in busy) else []


def _timeout(run: Run) -> Finding:
    busy = [rank for rank in run.ranks if not _is_waiting(rank)]
    lingering = [rank for rank in run.ranks if has_left(rank) and rank.exited is None]
    silence = f"no rank made progress for {run.timeout:g} s" if run.outcome == "timed_out" else "the backend timed out"
    hint = f"If it is meant to take this long, raise the timeout, as in --set timeout={4 * run.timeout:g}."
    if lingering and not busy:
        who = wording.ranks(rank.rank for rank in lingering)
        hint = "Look for a thread, a child process or an atexit handler that never ends."
        return _finding(run, "timeout", f"{who} reached the end of the program, but did not exit", lingering, hint)
    if any(fault.kind == "hang" for rank in busy for fault in rank.injected):
        hint = "The scenario's `faults` asked for this."
    elif frozen := [rank.rank for rank in busy if rank.frozen]:
        hint = f"{wording.ranks(frozen).capitalize()} did not respond, as when stopped or stuck in native code."
    places = _places(run, busy)
    return _finding(run, "timeout", f"{_after(run, (busy or run.ranks)[0])}{silence}: {places}", busy, hint)


def _mismatch(run: Run) -> Finding:
    """Returns the finding for ranks whose collectives do not match, with the most likely culprits.

    If at most half of the ranks ended early, they are to blame. Otherwise the minority is, by where each rank stands:
    if three are in a backward pass and one is in a barrier, it is that one. A tie goes against the ranks with the
    longest loader, or else those in a collective that the script itself called. If all stand in one place, the minority
    is taken by their pending calls.
    """
    groups = _by_place(run)
    left = [rank for rank in run.ranks if has_left(rank)]
    odd = [run.ranks[rank] for rank in minority(groups)]
    lengths = {rank.rank: length for rank in run.ranks if (length := rank.overview.loader_length)}
    hint = (
        "Every rank must issue the same collectives in the same order. Is one inside a branch that depends on the rank?"
    )
    if len(set(lengths.values())) > 1:
        longest, shortest = max(lengths, key=lengths.__getitem__), min(lengths, key=lengths.__getitem__)
        hint = (
            f"Rank {longest}'s loader has {lengths[longest]} batches and rank {shortest}'s has {lengths[shortest]}.\n"
            "Give every rank equally many with a DistributedSampler, or train inside DistributedDataParallel.join()."
        )
        culprits = odd or [run.ranks[rank] for rank in lengths if lengths[rank] == lengths[longest]]
    else:
        # A backward pass is where training should be, so the script's own call is the one to blame.
        callers = [rank for rank in run.ranks if position_of(rank).in_collective]
        culprits = odd or (callers if len(groups) > 1 else [])
        if left:
            hint = "Does one rank stop on a condition that only it sees? Broadcast the decision, so that all stop."
    if any(map(is_stopped, run.ranks)) and run.outcome == "deadlocked":
        culprits = [rank for rank in run.ranks if not rank.gone]
        hint = "The others trained on without that call. Every rank must call the wrapped model equally often."
    if left and 2 * len(left) <= len(run.ranks):
        rest = _places(run, [], leaving_out=left)
        message = f"{_after(run, left[0])}{wording.ranks(rank.rank for rank in left)} ended while {rest}"
        return _finding(run, "early_exit", message, left, hint)
    if len(groups) == 1:
        hint = _same_place_hint(run)
        sizes = group_ranks_by(
            (rank.rank, str(rank.snapshot.pending[:1] if rank.snapshot else "")) for rank in run.ranks
        )
        culprits = [run.ranks[rank] for rank in minority(sizes)] if run.outcome == "deadlocked" else []
    elif left:
        hint = (
            hint if len(set(lengths.values())) > 1 else "Do only some ranks make a collective call, or an extra step?"
        )
    code = "deadlock" if run.outcome == "deadlocked" else "collective_mismatch"
    ending = "; these calls can never match" if run.outcome == "deadlocked" else ""
    if aborted := [rank.rank for rank in run.ranks if aborted_by_backend(rank)]:
        ending = f"; the backend aborted {wording.ranks(aborted)}"
    elif not left and run.outcome != "deadlocked":
        lost = next((rank.ended.message for rank in run.ranks if rank.ended and lost_a_peer(rank)), "")
        ending = f"; the connection between them failed{f': {lost}' if lost else ''}"
    after = _after(run, min(run.ranks, key=lambda rank: len(rank.steps)))
    return _finding(run, code, f"{after}{_places(run, culprits)}{ending}", culprits, hint)


def _same_place_hint(run: Run) -> str:
    pending = {rank.rank: rank.snapshot.pending[0] for rank in run.ranks if rank.snapshot and rank.snapshot.pending}
    kinds = group_ranks_by((rank, repr(call)) for rank, call in pending.items())
    if len(kinds) > 1:
        waiting = {ranks[0]: pending[ranks[0]] for ranks in kinds[:2]}
        calls = [
            f"rank {rank} waits for {call.name} of {call.sizes} ({wording.listing(dict.fromkeys(call.dtypes))})"
            for rank, call in waiting.items()
        ]
        return f"The calls differ: {', and '.join(calls)}."
    return "Do all ranks pass the same group, shapes and dtypes, and does each receive have a send?"


def _by_place(run: Run) -> list[list[int]]:
    def place(rank: RankEvidence) -> tuple[object, ...]:
        position = position_of(rank)
        return has_left(rank), is_stopped(rank), position.location, position.activity

    return group_ranks_by((rank.rank, place(rank)) for rank in run.ranks)


def _places(run: Run, first: list[RankEvidence], leaving_out: list[RankEvidence] | None = None) -> str:
    """Where each group of ranks was, starting with those in `first`."""
    leading, omitted = ({rank.rank for rank in ranks} for ranks in (first, leaving_out or []))
    groups = [[rank for rank in group if rank not in omitted] for group in _by_place(run)]
    parts = [
        part
        for group in groups
        for part in ([r for r in group if r in leading], [r for r in group if r not in leading])
    ]
    ordered = sorted(filter(None, parts), key=lambda group: (group[0] not in leading, group[0]))
    told = [doing([run.ranks[rank] for rank in group]) for group in ordered[:_PLACES_TOLD]]
    rest = ", and others elsewhere" if len(ordered) > _PLACES_TOLD else ""
    return " while ".join(filter(None, [told[0], " and ".join(told[1:])])) + rest


def position_of(rank: RankEvidence) -> Position:
    records = (rank.ended, rank.exited, rank.snapshot if not rank.gone else None)
    return next((record.position for record in records if record and record.position), Position())


def lost_a_peer(rank: RankEvidence) -> bool:
    """Whether the rank failed only because another had gone, as with "Connection closed by peer" in a collective.

    The same words from a data loader, or from the script's own code, are the rank's own failure.
    """
    if rank.ended is None:
        return bool(rank.exited and rank.exited.code and torch_messages.LOST_PEER.occur_in(rank.exited.last_output))
    return (
        rank.ended.how == "raised"
        and position_of(rank).activity not in (None, "the data loader")
        and torch_messages.LOST_PEER.occur_in(rank.ended.message)
    )


def aborted_by_backend(rank: RankEvidence) -> bool:
    """Whether the backend aborted the rank over mismatched calls. It aborts whichever notices, at fault or not."""
    return bool(
        rank.exited
        and rank.exited.code == -signal.SIGABRT
        and torch_messages.CALLS_DO_NOT_MATCH.occur_in(rank.exited.last_output)
    )


def has_failed(rank: RankEvidence) -> bool:
    died = rank.exited is not None and rank.exited.code != 0
    return not rank.frozen and (died or (rank.ended is not None and not rank.done))


def has_left(rank: RankEvidence) -> bool:
    """Whether the rank reached the end of its program by itself, without failing or being stopped."""
    return rank.done and not has_failed(rank) and not is_stopped(rank)


def is_stopped(rank: RankEvidence) -> bool:
    return rank.ended is not None and rank.ended.how == "stopped"


def _at(rank: RankEvidence) -> str:
    location = position_of(rank).location
    return f" at {location}" if location else ""


def doing(ranks: list[RankEvidence]) -> str:
    """'rank 0 called all_reduce at train.py:12', for ranks that are in the same place."""
    first, who = ranks[0], wording.ranks(rank.rank for rank in ranks)
    place = position_of(first)
    was = "was" if len(ranks) == 1 else "were"
    if has_left(first):
        return f"{who} had ended"
    if is_stopped(first):
        return f"{who} had reached the step limit"
    if place.in_collective:
        return f"{who} called {place.activity}{_at(first)}"
    if place.activity:
        pending = first.snapshot.pending if first.snapshot and not first.gone else []
        waiting = f", waiting for {pending[0].name}," if pending and _at(first) else ""
        return f"{who} {was} in {place.activity}{waiting}{_at(first)}"
    if not first.environment:
        return f"{who} had not started"
    return f"{who} {was}{_at(first) or ' outside any collective'}"


def failure(rank: RankEvidence, plural: bool = False) -> tuple[str, str]:
    """A finding's code, and the rest of a sentence that begins with the rank."""
    if rank.ended and rank.ended.how == "raised":
        return "rank_raised", f"raised{_at(rank)}: {rank.ended.message}"
    if rank.ended and rank.ended.how == "exited":
        return "rank_exited", f"called {rank.ended.message}{_at(rank)}"
    code = rank.exited.code if rank.exited else 0
    if code == UNKNOWN_EXIT_CODE:
        return "rank_exited", f"died without a Python exception{_at(rank)}"
    if code >= 0:
        return "rank_exited", f"exited with code {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    return "rank_killed", f"{'were' if plural else 'was'} killed by {name}{_at(rank)}"
