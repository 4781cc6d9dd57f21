"""Many ranks, steps, jobs and parameters. Each is measured once, whatever the rounds."""

import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks import synthetic
from benchmarks.measuring import PROGRAMS, VARIABLES, Benchmark, Row, metric, scenario, seconds
from harness import wording


def many_ranks(rounds: int) -> Iterator[Row]:
    started, peak = time.perf_counter(), 0
    command = scenario(world_size=64, checks=["all_reduce", "replicas"])
    with subprocess.Popen(command, env=VARIABLES, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, _proportional_set_size(process.pid))
            time.sleep(0.25)
    measured = f"exit {process.returncode}, {wording.size(peak)}, {time.perf_counter() - started:.0f} s"
    met = process.returncode == 0 and peak <= 1.4 * 2**30
    yield Row("`all_reduce` and `replicas` at 64 ranks; the peak of all processes' PSS", measured, "1.4 GiB", met)


def tenfold(rounds: int) -> Iterator[Row]:
    for name, small, large in (
        ("steps: 2,000 against 200", {"workload": {"steps": 200}}, {"workload": {"steps": 2000}}),
        ("jobs: 20 against 2", {"seed": [0, 1]}, {"seed": list(range(20))}),
        ("parameters: width 1,012 against 320", {"workload": {"width": 320}}, {"workload": {"width": 1012}}),
        ("dataset of a script: 1,000,000 rows against 100,000", _with_rows(100_000), _with_rows(1_000_000)),
    ):
        (time_before, memory_before), (time_after, memory_after) = _cost(small), _cost(large)
        slower, larger = time_after / time_before, memory_after / memory_before
        may_grow = name.startswith(("parameters", "dataset"))
        yield Row(
            f"Ten times the {name}, with the default checks",
            f"{slower:.1f}x the time, {larger:.2f}x a rank's memory",
            "10x the time" + ("" if may_grow else ", the same memory"),
            slower <= 10 and (may_grow or larger < 1.05),
        )


def gpt2(rounds: int) -> Iterator[Row]:
    taken = seconds(scenario(workload={"script": PROGRAMS / "gpt2.py", "steps": 5}, checks=["parity"]))
    error, limit = metric("parity", "max_error"), metric("parity", "limit")
    scratch = wording.size(int(metric("parity", "scratch_bytes")))
    measured = f"error {error:.1e}, limit {limit:.0e}, {taken:.0f} s, {scratch} of scratch space"
    yield Row("`parity` on GPT-2 small at 2 ranks, 5 steps", measured, "passes", error <= limit)


def judging(rounds: int) -> Iterator[Row]:
    sizes = {}
    for ranks in (2048, 4096):
        taken, culprit = synthetic.judge_and_report(ranks, faulty_rank=1234)
        sizes[ranks] = sum(file.stat().st_size for file in Path("out").rglob("*"))
    work = "Judging and reporting made-up evidence of 4,096 ranks and 20 steps, with a fault in rank 1234"
    yield Row(work, f"{taken:.1f} s, rank {culprit} named", "seconds", taken < 20 and culprit == 1234)
    growth = sizes[4096] / sizes[2048]
    measured = f"{growth:.2f}x: {wording.size(sizes[4096])} against {wording.size(sizes[2048])}"
    yield Row("The size of those results, against that at 2,048 ranks", measured, "2x", growth < 2.05)


def _with_rows(rows: int) -> dict[str, Any]:
    return {"workload": {"script": PROGRAMS / "large_dataset.py", "args": [str(rows)]}}


def _cost(keys: dict[str, Any]) -> tuple[float, float]:
    return seconds(scenario(**keys)), metric("throughput", "peak_memory_bytes")


def _proportional_set_size(pid: int) -> int:
    total = 0
    with suppress(psutil.Error):
        for process in (parent := psutil.Process(pid), *parent.children(recursive=True)):
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total


BENCHMARKS: dict[str, Benchmark] = {benchmark.__name__: benchmark for benchmark in (many_ranks, tenfold, gpt2, judging)}
