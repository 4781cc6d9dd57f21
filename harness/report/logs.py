"""The ends of the ranks' logs."""

import os
from dataclasses import dataclass
from pathlib import Path

from harness.report.text import printable
from harness.results import files
from harness.results.verdict import JobResult

_TAIL_BYTES = 6000
_TAIL_LINES = 40


@dataclass(frozen=True)
class Tail:
    rank: int
    text: str
    is_whole: bool


def tails(folder: Path, job: JobResult) -> list[Tail]:
    """Of a few ranks that printed something, the culprits first."""
    logs = files.by_rank(files.job_folder(folder, job.name) / files.LOGS, files.RANK_LOG)
    culprits = [finding.rank for check in job.checks for finding in check.findings if finding.rank is not None]
    wanted = 2 if job.status == "pass" else 4
    found: list[Tail] = []
    for rank in dict.fromkeys([*culprits, *logs]):
        if rank in logs and (tail := _tail(rank, logs[rank])):
            found.append(tail)
        if len(found) == wanted:
            break
    return found


def _tail(rank: int, path: Path) -> Tail | None:
    try:
        with path.open("rb") as log:
            start = log.seek(max(0, log.seek(0, os.SEEK_END) - _TAIL_BYTES))
            text = log.read(_TAIL_BYTES).decode(errors="surrogateescape")
    except OSError:
        return None
    # A progress bar redraws its line after a carriage return, and only the last drawing is worth showing.
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in text.rstrip().split("\n")]
    if start and len(lines) > 1:
        del lines[0]
    shown = printable("\n".join(lines[-_TAIL_LINES:]))
    return Tail(rank, shown, not start and len(lines) <= _TAIL_LINES) if shown else None
