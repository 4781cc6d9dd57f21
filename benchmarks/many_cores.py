"""What a check would take on 16 cores, simulated from its runs on this machine.

The runs go one at a time, so each rank has a core as it would there. The runner still says which runs it would start
early, and the simulation lets those overlap. It leaves out that they would share the memory's bandwidth.
"""

import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.measuring import PROGRAMS, ROOT, VARIABLES, Benchmark, Row
from benchmarks.real_sizes import LARGE, MANY_TENSORS
from harness import cli
from harness.evidence.run import Run
from harness.evidence.spec import RunSpec
from harness.launch.supervisor import Supervisor
from harness.runner import runs
from harness.runner.parallel import ParallelRuns

_RUNS_AT_ONCE = 8  # of 2 ranks each
_SCRIPTS = {
    "2,004 tensors": (PROGRAMS / "sized.py", MANY_TENSORS),
    "50M parameters": (PROGRAMS / "sized.py", LARGE),
    "`examples/train.py`": (ROOT / "examples/train.py", []),
}


@dataclass(frozen=True)
class _Event:
    """One run, or the moment at which these runs would be started early."""

    names: list[str]
    start: float
    end: float
    is_early_start: bool = False


def sixteen_cores(rounds: int) -> Iterator[Row]:
    for name, (script, arguments) in _SCRIPTS.items():
        events, measured = _observe(shutil.copy(script, "."), arguments)
        simulated, chain = _simulate(events, measured)
        figure = f"{simulated:.1f} s, against {measured:.1f} s one run at a time. Longest chain: {' → '.join(chain)}"
        yield Row(f"`harness check` on {name}, simulated on 16 cores", figure, "None", True)


def _observe(script: str | Path, arguments: list[str]) -> tuple[list[_Event], float]:
    events, run_ranks, began = list[_Event](), Supervisor.run, time.perf_counter()

    def timed_run(supervisor: Supervisor, *args: Any) -> Run:
        start, run = time.perf_counter() - began, run_ranks(supervisor, *args)
        events.append(_Event([run.spec.name], start, time.perf_counter() - began))
        return run

    def note_early_start(parallel: ParallelRuns, specs: Sequence[RunSpec], at_once: int) -> None:
        assert len(specs) <= at_once
        now = time.perf_counter() - began
        events.append(_Event([spec.name for spec in specs], now, now, is_early_start=True))

    with (
        mock.patch.dict(os.environ, VARIABLES),
        mock.patch.object(Supervisor, "run", timed_run),
        mock.patch.object(ParallelRuns, "start", note_early_start),
        mock.patch.object(runs, "runs_at_once", return_value=_RUNS_AT_ONCE),
        redirect_stdout(StringIO()) as printed,
    ):
        if cli.main(["check", "--out", "out", str(script), *arguments]):
            raise SystemExit(printed.getvalue())
    return events, time.perf_counter() - began


def _simulate(events: list[_Event], total: float) -> tuple[float, list[str]]:
    """Returns the seconds, and the runs that they were spent waiting for. The time between runs stays as it was."""
    durations = {event.names[0]: event.end - event.start for event in events if not event.is_early_start}
    now, chain, last_end = 0.0, list[str](), 0.0
    early: dict[str, tuple[float, list[str]]] = {}  # when each ends, and the chain that leads there
    for event in events:
        now, last_end, name = now + event.start - last_end, event.end, event.names[0]
        if not event.is_early_start and name in early:
            now, chain = max((now, chain), early[name])
            continue
        now, chain = max([(now, chain), *early.values()])  # anything else waits until those have ended
        if event.is_early_start:
            early |= {one: (now + durations.get(one, 0), [*chain, one]) for one in event.names}
        else:
            now, chain = now + durations[name], [*chain, name]
    return now + total - last_end, chain


BENCHMARKS: dict[str, Benchmark] = {"sixteen_cores": sixteen_cores}
