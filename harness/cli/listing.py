"""`harness list`."""

import io
import json
import sys
from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from harness.errors import UsageError
from harness.report.text import printable
from harness.scenario.job import BuiltIn, Job
from harness.wording import listing

GITHUB_MATRIX_LIMIT = 256


def on_backends(jobs: Sequence[Job], backends: Sequence[str]) -> list[Job]:
    chosen = [job for job in jobs if job.backend in backends]
    if not chosen:
        raise UsageError(
            f"--backend: no job uses {' or '.join(backends)}, so the matrix is empty; "
            f"these scenarios use {listing(sorted({job.backend for job in jobs}))}"
        )
    return chosen


def github_matrix(jobs: Sequence[Job]) -> str:
    """On one line, as $GITHUB_OUTPUT needs it."""
    if len(jobs) > GITHUB_MATRIX_LIMIT:
        raise UsageError(
            f"{len(jobs):,} jobs are past GitHub's limit of {GITHUB_MATRIX_LIMIT} in a matrix; "
            "list fewer scenarios, filter with --backend, or leave jobs out with the key `exclude`"
        )
    entries = [{"scenario": str(job.source or "-"), "job": job.name, "backend": job.backend} for job in jobs]
    return json.dumps({"include": entries})


def table(jobs: Sequence[Job]) -> str:
    rows = Table("JOB", "RANKS", "BACKEND", "WORKLOAD", "CHECKS", box=None, pad_edge=False)
    for job in jobs:
        rows.add_row(*map(Text, _row(job)))
    output = io.StringIO()
    # One line for each job, however narrow the terminal is, so that grep finds whole jobs.
    Console(file=output, width=sys.maxsize, color_system=None, force_jupyter=False).print(rows)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def _row(job: Job) -> tuple[str, str, str, str, str]:
    ranks = f"{job.world_size} on {job.nodes} nodes" if job.nodes > 1 else str(job.world_size)
    if job.is_auto_sized and not (job.ranks_per_node and job.states_nodes):
        ranks = f"{job.ranks_per_node} a node" if job.ranks_per_node else "auto"
    workload = job.workload
    trains = f"{workload} {workload.strategy} {workload.precision}" if isinstance(workload, BuiltIn) else str(workload)
    return job.name, ranks, job.backend, printable(trains).replace("\n", "\\n"), ", ".join(job.checks)
