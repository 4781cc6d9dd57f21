"""The harness beside what people would otherwise run."""

import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.measuring import (
    PROGRAMS,
    ROOT,
    Benchmark,
    Command,
    Pair,
    Row,
    alternate,
    harness,
    metric,
    scenario,
    seconds,
    torchrun,
)

_PLAIN = PROGRAMS / "plain_checks.py"
_CHECKS = ["all_reduce", "replicas"]
_WORLD_SIZES = [1, 2, 3, 4, 6, 8]


def eight_ranks(rounds: int) -> Iterator[Row]:
    ours = _timed(scenario(world_size=8, checks=_CHECKS))
    pair = alternate(ours, _timed([sys.executable, _PLAIN, "8"]), rounds)
    yield _faster("`all_reduce` and `replicas` at 8 ranks, against an `mp.spawn` script", pair, 4)


def six_sizes(rounds: int) -> Iterator[Row]:
    ours = _timed(scenario(world_size=_WORLD_SIZES, checks=_CHECKS))
    pair = alternate(ours, lambda: sum(seconds(torchrun(size, _PLAIN)) for size in _WORLD_SIZES), rounds)
    yield _faster("The same at 1, 2, 3, 4, 6 and 8 ranks, against one torchrun each", pair, 8)


def check_a_script(rounds: int) -> Iterator[Row]:
    script = ROOT / "examples" / "train.py"
    pair = alternate(_timed(harness("check", "--out", "out", script)), _timed(torchrun(2, script)), rounds)
    yield _faster("`harness check examples/train.py`, against one run under torchrun", pair, 1)


def overhead(rounds: int) -> Iterator[Row]:
    script, figure = PROGRAMS / "timed_training.py", Path("seconds.txt").resolve()
    for batch in ("16", "192"):
        # `throughput` judges the same run, and reports the time inside the hooks.
        workload = {"script": script, "args": [figure, batch]}
        observed = scenario(workload=workload, checks=["replicas", "finite", "throughput"])
        pair = alternate(_reported(observed, figure), _reported(torchrun(2, script, figure, batch), figure), rounds)
        hooks = metric("throughput", "device/observer_seconds_median")
        measured = f"{pair.ratio - 1:+.1%}: {1000 * pair.ours:.0f} against {1000 * pair.baseline:.0f} ms"
        yield Row(
            f"A step of 10.5M parameters and {batch} samples under `replicas` and `finite`, against unobserved",
            f"{measured}; {1000 * hooks:.0f} ms in the hooks",
            "+5% at most",
            pair.ratio <= 1.05,
        )


def bandwidth(rounds: int) -> Iterator[Row]:
    command = scenario(checks=[{"bandwidth": {"calls": "all_reduce", "sizes": "16MiB", "iterations": 100}}])

    def reported() -> float:
        seconds(command)
        return metric("bandwidth", "all_reduce/16MiB/bus_gb_per_sec")

    figure = Path("rate.txt").resolve()
    pair = alternate(reported, _reported(torchrun(2, PROGRAMS / "bare_bandwidth.py", figure), figure), rounds)
    measured = f"{pair.ratio - 1:+.1%}: {pair.ours:.2f} against {pair.baseline:.2f} GB/s"
    yield Row("Bus bandwidth at 16 MiB, against a bare loop", measured, "within 10%", abs(pair.ratio - 1) <= 0.1)


def pytest_ranks(rounds: int) -> Iterator[Row]:
    def tests(name: str) -> Callable[[], float]:
        return _timed(
            [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--import-mode=prepend", PROGRAMS / name]
        )

    pair = alternate(tests("marked_tests.py"), tests("multi_process_tests.py"), rounds)
    yield _faster("20 tests with `ranks(2)`, against torch's `MultiProcessTestCase`", pair, 8)


def answers(rounds: int) -> Iterator[Row]:
    Path("wrong.yaml").write_text("worldsize: 2")
    commands = [(harness("--help"), 0), (harness("list", ROOT / "scenarios/smoke.yaml"), 0), (harness("wrong.yaml"), 2)]
    times = [statistics.median(seconds(*command) for _ in range(rounds)) for command in commands]
    measured = ", ".join(f"{time:.2f}" for time in times) + " s"
    yield Row("`--help`, `list`, and a scenario error", measured, "about 0.5 s", max(times) < 0.6)


def _timed(command: Command) -> Callable[[], float]:
    return lambda: seconds(command)


def _reported(command: Command, figure: Path) -> Callable[[], float]:
    """The number that the command's program measures itself, and writes to a file."""

    def run() -> float:
        figure.unlink(missing_ok=True)
        seconds(command)
        return float(figure.read_text())

    return run


def _faster(work: str, pair: Pair, target: float) -> Row:
    measured = f"{1 / pair.ratio:.2f}x as fast: {pair.ours:.1f} against {pair.baseline:.1f} s"
    return Row(work, measured, f"{target}x", 1 / pair.ratio >= target)


BENCHMARKS: dict[str, Benchmark] = {
    benchmark.__name__: benchmark
    for benchmark in (eight_ranks, six_sizes, check_a_script, overhead, bandwidth, pytest_ranks, answers)
}
