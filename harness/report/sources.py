"""What `harness report` reads: the results below some folders, and the jobs that should be among them."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from harness.errors import HarnessError, UsageError
from harness.report import outline
from harness.results import files
from harness.results.verdict import Summary


@dataclass(frozen=True)
class Source:
    """The results of one earlier run."""

    folder: Path
    summary: Summary | None
    flaw: str | None  # Why they cannot count as whole.


class Expected(BaseModel):
    """An entry of the matrix that `harness list --json` prints."""

    model_config = ConfigDict(defer_build=True)

    job: str
    scenario: str | None = None
    backend: str = ""


def find_sources(roots: Iterable[Path]) -> list[Source]:
    """At any depth, since download-artifact gives each artifact a folder only when there are several."""
    sources: dict[Path, Source] = {}

    def unreadable(error: OSError) -> None:
        folder = Path(error.filename)
        sources[folder.resolve()] = Source(folder, None, f"cannot read {folder}: {error.strerror}")

    for root in roots:
        for name, subfolders, file_names in os.walk(root, onerror=unreadable):
            subfolders.sort()
            folder = Path(name)
            if files.UNFINISHED in file_names or (files.SUMMARY in file_names and not _is_foreign(folder)):
                sources.setdefault(folder.resolve(), _read_source(folder))
    return list(sources.values())


def _is_foreign(folder: Path) -> bool:
    """Other tools write a `summary.json` too. One that cannot be parsed may be ours, cut off."""
    try:
        data = json.loads((folder / files.SUMMARY).read_bytes())
    except (OSError, ValueError, RecursionError):
        return False
    return not (isinstance(data, dict) and "schema_version" in data) and not (folder / files.MARKER).exists()


def _read_source(folder: Path) -> Source:
    unfinished = f"the run in {folder} did not finish" if (folder / files.UNFINISHED).exists() else None
    try:
        summary = files.read_summary(folder)
        for job in summary.jobs:
            files.job_folder(folder, job.name)
    except HarnessError as error:
        return Source(folder, None, unfinished or str(error))
    if reason := outline.early_end(summary):
        return Source(folder, summary, f"the run in {folder} did not finish: {reason}")
    return Source(folder, summary, unfinished)


def read_expected(path: Path) -> list[Expected]:
    remedy = "Make it with: harness list SCENARIO... --json"
    try:
        expected = [Expected.model_validate(entry) for entry in json.loads(path.read_bytes())["include"]]
        for entry in expected:
            files.job_folder(path, entry.job)
    except OSError as error:
        raise UsageError(f"cannot read --expect {path}: {error.strerror}. {remedy}") from error
    except (ValueError, LookupError, TypeError, ValidationError, RecursionError, HarnessError) as error:
        raise UsageError(f'--expect {path} is not a matrix like {{"include": [{{"job": ...}}]}}. {remedy}') from error
    if not expected:
        raise UsageError(f"--expect {path} lists no jobs. {remedy}")
    return expected
