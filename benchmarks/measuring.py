"""Runs commands, and holds one measurement against another. Each benchmark starts in an empty folder."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.results.folder import ResultsFolder
from harness.results.verdict import RankVerdict

ROOT = Path(__file__).parents[1]
PROGRAMS = ROOT / "benchmarks" / "programs"
# One thread a rank, as torchrun and the harness both choose.
VARIABLES = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}

Command = list[str | Path]


@dataclass(frozen=True)
class Row:
    work: str
    measured: str
    target: str
    met: bool


Benchmark = Callable[[int], Iterator[Row]]


@dataclass(frozen=True)
class Pair:
    """Medians. `ratio` is that of each round's ours over its baseline."""

    ours: float
    baseline: float
    ratio: float


def alternate(ours: Callable[[], float], baseline: Callable[[], float], rounds: int) -> Pair:
    """In turns, so that a busy spell of the machine strikes both."""
    results = [(ours(), baseline()) for _ in range(rounds)]
    own, other = map(statistics.median, zip(*results, strict=True))
    return Pair(own, other, statistics.median(one / two for one, two in results))


def seconds(command: Command, exit_code: int = 0) -> float:
    started = time.perf_counter()
    output(command, exit_code)
    return time.perf_counter() - started


def output(command: Command, exit_code: int = 0) -> str:
    """A command that ends otherwise has not done the work, so its figures mean nothing."""
    done = subprocess.run(command, env=VARIABLES, capture_output=True, text=True)
    if done.returncode != exit_code:
        raise SystemExit(f"{command} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def harness(*arguments: str | Path) -> Command:
    return [sys.executable, "-m", "harness", *arguments]


def scenario(**keys: Any) -> Command:
    """The command that runs these keys, with its results in `out`."""
    Path("bench.yaml").write_text(json.dumps(keys, default=str))
    return harness("run", "bench.yaml", "--out", "out")


def torchrun(ranks: int, *arguments: str | Path) -> Command:
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", *rendezvous, f"--nproc-per-node={ranks}", *arguments]


def metric(check: str, name: str) -> float:
    """On rank 0, in the last job of the last scenario that ran."""
    return next(float(own.metrics[name]) for own in _last_verdicts()[0].checks if own.name == check)


def _last_verdicts() -> list[RankVerdict]:
    folder = ResultsFolder(Path("out"))
    return folder.read_job(folder.read_summary().jobs[-1].name)
