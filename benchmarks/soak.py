"""Seeded random faults, each of which must be caught and blamed on the right rank."""

import random
import secrets
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import yaml

from benchmarks.measuring import VARIABLES, Row, harness
from harness.results.folder import ResultsFolder

FAULTS, SEED, STEPS = 200, 0, 8
_CAUGHT_BY = {"kill": "liveness", "hang": "liveness", "slow": "throughput", "bitflip": "replicas", "nan": "finite"}


def soak(rounds: int) -> Iterator[Row]:
    generator = random.Random(SEED)
    scenarios = [_scenario(f"fault-{number}", generator) for number in range(FAULTS)]
    Path("soak.yaml").write_text(yaml.safe_dump_all(scenarios))
    mark = secrets.token_hex(8)  # every process of the run inherits it, orphans too
    subprocess.run(harness("soak.yaml", "--out", "out"), env=VARIABLES | {"SOAK": mark}, stdout=subprocess.DEVNULL)

    caught = blamed = lost = 0
    for scenario, job in zip(scenarios, ResultsFolder(Path("out")).read_summary().jobs, strict=True):
        (fault,) = scenario["faults"]
        check = job.check(_CAUGHT_BY[fault["kind"]])
        first = check.findings[0] if check.status == "fail" else None
        is_right = first is not None and (first.rank, first.step) == (fault["rank"], fault["step"])
        caught, blamed = caught + (first is not None), blamed + is_right
        lost += sum(not Path("out", job.name, f"rank-{rank}.json").exists() for rank in range(job.world_size))
        if not is_right:
            print(f"{job.name}: {fault} gave {check.status}: {check.message}", file=sys.stderr)
    left = _processes_with(mark)
    yield Row(
        f"{FAULTS} random faults (kind, rank, step) at 3 and 4 ranks",
        f"{caught} caught, {blamed} at the right rank and step; {lost} verdicts lost, {left} processes left",
        "all; none",
        (caught, blamed, lost, left) == (FAULTS, FAULTS, 0, 0),
    )


def _scenario(name: str, generator: random.Random) -> dict[str, Any]:
    """Two ranks can tell that they differ, but not which of them is wrong."""
    world_size, kind = generator.choice([3, 4]), generator.choice(list(_CAUGHT_BY))
    fault = {"kind": kind, "rank": generator.randrange(world_size), "step": generator.randint(1, STEPS)}
    return {
        "name": name,
        "world_size": world_size,
        "workload": {"steps": STEPS},
        "timeout": 3,
        "faults": [fault],
        "checks": [_CAUGHT_BY[kind]],
    }


def _processes_with(mark: str) -> int:
    count = 0
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            count += process.environ().get("SOAK") == mark
    return count
