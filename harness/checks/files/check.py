"""`files`: no two ranks write one file, or read one that is being written, and a checkpoint holds one step."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations

from harness import wording
from harness.checks.files.records import DelayBackgroundSaves, TornSave
from harness.evidence.run import RankEvidence, Run
from harness.instruments.file_accesses import FileAccess, RecordFiles
from harness.judging.base import (
    RUN_INCOMPLETE,
    Definition,
    Judging,
    Runs,
    failed,
    nothing_to_judge,
    passed,
    records,
    skipped,
)
from harness.results.verdict import Finding
from harness.scenario.job import Job
from harness.scenario.options import Options

_WRITES = ("overwrite", "rename")
_RANKS_COMPARED = 8  # for each file, writers first
_PATHS_SHOWN = 3


class FilesOptions(Options):
    pass


def judge(job: Job, options: FilesOptions, runs: Runs) -> Judging:
    run = runs.get(runs.main)
    if torn := next(_torn_saves(run), None):
        yield failed([torn])
    if job.world_size == 1:
        return skipped("one_rank", "a single rank cannot race with another for a file")
    races = sorted(_races(run), key=lambda finding: finding.step or 0)
    for code in dict.fromkeys(race.code for race in races):
        yield failed([race for race in races if race.code == code][:_PATHS_SHOWN])
    accesses = [access for rank in run.ranks for access in rank.all(FileAccess)]
    if not run.complete:
        return nothing_to_judge(job, "run_incomplete", RUN_INCOMPLETE)
    if written := {access.path for access in accesses if access.how in _WRITES}:
        assumed = "The ranks use send and recv, and the check assumes that those order their accesses."
        headline = f"the ranks wrote {wording.count(len(written), 'file')} without a race"
        uses_send = any(one.has_sent for one in accesses)
        return passed(headline, assumed if uses_send else "", metrics={"files": len(written)})
    if any(rank.ended and rank.ended.how == "stopped" for rank in run.ranks):
        hint = "Raise --steps, or give the script arguments that make it save sooner."
        return nothing_to_judge(job, "no_files", "no rank wrote a file in the steps that ran", hint)
    return skipped("no_files", "no rank wrote a file")


def _torn_saves(run: Run) -> Iterator[Finding]:
    for rank in run.ranks:
        for save in rank.all(TornSave):
            yield Finding(
                code="saved_while_training",
                message=f"after step {save.step}, a background thread of rank {rank.rank} saves tensors that training "
                f"goes on changing: {save.changed} of {save.tensors} changed during the save",
                rank=rank.rank,
                step=save.step,
                location=save.location,
                hint="Such a checkpoint mixes several steps. Copy the tensors before you hand them to the thread.",
            )


def _races(run: Run) -> Iterator[Finding]:
    """Yields the first race for each file, among the ranks of one node. Another node may have a disk of its own."""
    by_file: dict[tuple[int, str], dict[int, list[FileAccess]]] = defaultdict(lambda: defaultdict(list))
    for rank in run.ranks:
        for access in rank.all(FileAccess):
            by_file[rank.node, access.path][rank.rank].append(access)
    for of_ranks in by_file.values():
        writers = [rank for rank, own in of_ranks.items() if any(access.how in _WRITES for access in own)]
        ranks = list(dict.fromkeys([*writers, *of_ranks]))[:_RANKS_COMPARED] if writers else []
        found = (
            _race(run.ranks[writer], write, run.ranks[other], access, of_ranks[other])
            for pair in combinations(ranks, 2)
            for writer, other in (pair, pair[::-1])
            for write in of_ranks[writer]
            if write.how in _WRITES
            for access in of_ranks[other]
        )
        yield from filter(None, [next(filter(None, found), None)])


def _race(
    writer: RankEvidence, write: FileAccess, other: RankEvidence, access: FileAccess, own: list[FileAccess]
) -> Finding | None:
    """Returns a finding if the two accesses conflict and nothing orders them.

    They conflict if both overwrite the file, or if one reads it. For example, rank 0 saves a checkpoint and rank 1
    loads it, with no barrier in between. `own` has all of the other rank's accesses to the file.
    """
    is_overwritten = write.how == access.how == "overwrite"
    # A rename is atomic, so a reader is safe if it also checks that the file exists, or writes the file itself.
    is_read = access.how == "read" and (write.how == "overwrite" or all(one.how == "read" for one in own))
    if not (is_overwritten or is_read) or _precedes(write, access) or _precedes(access, write):
        return None
    if _saw_marker(writer, write, other, access) or _saw_marker(other, access, writer, write):
        return None
    when = f"after step {write.step}" if write.step else "before the first step"
    writes, does = (
        f"rank {rank.rank} at {one.location}" if one.location else f"rank {rank.rank}"
        for rank, one in ((writer, write), (other, access))
    )
    if is_overwritten:
        code, message = "overwritten", f"{writes} and {does} both overwrite {write.path}"
        hint = "Their writes can mix into a corrupt file. Write it on one rank, or put the rank into its name."
    else:
        code, message = "read_while_written", f"{does} reads {write.path}, which {writes} writes"
        hint = "It may get an old file, half a file or none. Call dist.barrier() between the write and the read."
    return Finding(
        code=code,
        message=f"{when}, {message}, with no collective to order them",
        ranks=sorted([writer.rank, other.rank]),
        step=write.step,
        location=access.location,
        hint=hint,
    )


def _precedes(first: FileAccess, second: FileAccess) -> bool:
    """Whether the first access is known to come before the second, which is on another rank.

    It is if the second rank had taken part in a collective that the first issued only after its access: a write after 3
    collectives of a group precedes a read after 4. The order is also assumed if the second rank had waited, had used
    send or recv, or was at least two steps further on.
    """
    if second.has_waited or second.has_sent or second.step > first.step + 1:
        return True
    has_joined = bool(first.collectives)
    return any(
        count > first.collectives.get(group, count if has_joined else -1) for group, count in second.collectives.items()
    )


def _saw_marker(one: RankEvidence, first: FileAccess, other: RankEvidence, second: FileAccess) -> bool:
    """Whether the second rank had seen a marker, such as a `done` file, that the first wrote after its own access."""
    later = one.all(FileAccess)[one.all(FileAccess).index(first) + 1 :]
    markers = {access.path for access in later if access.how in _WRITES} - {first.path}
    earlier = other.all(FileAccess)[: other.all(FileAccess).index(second)]
    return any(access.how == "exists" and access.path in markers for access in earlier)


CHECK = Definition(
    "files",
    FilesOptions,
    judge,
    records(RecordFiles(), DelayBackgroundSaves()),
    claim="nothing races for a file, or for a checkpoint's tensors",
    position=140,
    default_for=("script",),
    also_judges=("short epochs", "whole run"),
)
