"""The harness beside what people would otherwise run."""

import shutil
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.measuring import (
    PROGRAMS,
    ROOT,
    VARIABLES,
    Benchmark,
    Command,
    Pair,
    Row,
    alternate,
    harness,
    metric,
    output,
    scenario,
    seconds,
    torchrun,
)

_PLAIN = PROGRAMS / "plain_checks.py"
_CHECKS = ["all_reduce", "replicas"]
_WORLD_SIZES = [1, 2, 3, 4, 6, 8]
_SCRIPTS = {
    "examples/train.py": 1.2,
    "tests/frameworks/hf_trainer.py": 1.2,
    "tests/frameworks/lightning_trainer.py": 1.2,
}


def eight_ranks(rounds: int) -> Iterator[Row]:
    ours = _timed(scenario(world_size=8, checks=_CHECKS))
    pair = alternate(ours, _timed([sys.executable, _PLAIN, "8"]), rounds)
    yield _faster("`all_reduce` and `replicas` at 8 ranks, against an `mp.spawn` script", pair, 5)


def six_sizes(rounds: int) -> Iterator[Row]:
    ours = _timed(scenario(world_size=_WORLD_SIZES, checks=_CHECKS))
    pair = alternate(ours, lambda: sum(seconds(torchrun(size, _PLAIN)) for size in _WORLD_SIZES), rounds)
    yield _faster("The same at 1, 2, 3, 4, 6 and 8 ranks, against one torchrun each", pair, 10)


def check_a_script(rounds: int) -> Iterator[Row]:
    for source, target in _SCRIPTS.items():
        script = shutil.copy(ROOT / source, ".")
        pair = alternate(_timed(harness("check", "--out", "out", script)), _timed(torchrun(2, script)), rounds)
        yield _faster(f"`harness check {source}`, against one run under torchrun", pair, target)


def diff(rounds: int) -> Iterator[Row]:
    script = Path(shutil.copy(ROOT / "examples/train.py", "."))
    source = script.read_text()
    for command in ("init", "add .", "-c user.name=b -c user.email=b@example.invalid commit --message base"):
        subprocess.run(["git", *command.split()], check=True, capture_output=True)
    edits = {"identical": "lr=1e-2", "equal up to rounding": "lr=1e-2, fused=True"}
    for outcome, text in edits.items():
        script.write_text(source.replace("lr=1e-2", text))
        ours, checking = (_timed(harness(command, "--out", "out", script)) for command in ("diff", "check"))
        pair = alternate(ours, checking, rounds)
        measured = f"{pair.ratio:.2f}x as long: {pair.ours:.1f} against {pair.baseline:.1f} s"
        yield Row(
            f"`harness diff` that answers {outcome}, against `harness check`", measured, "1.5x", pair.ratio <= 1.5
        )


def watch(rounds: int) -> Iterator[Row]:
    """The baseline runs in another folder, since the files that it writes would start a check."""
    for source in _SCRIPTS:
        folder = Path(Path(source).stem).resolve()
        folder.mkdir()
        with _watching(Path(shutil.copy(ROOT / source, folder))) as check_again:
            pair = alternate(check_again, _timed(torchrun(2, shutil.copy(ROOT / source, "."))), rounds)
        yield _faster(
            f"From an edit of `{source}` to the verdict of `--watch`, against one run under torchrun", pair, 3
        )


def overhead(rounds: int) -> Iterator[Row]:
    script = PROGRAMS / "timed_training.py"
    for batch in ("16", "192"):
        # `throughput` judges the same run, and reports the time inside the hooks.
        workload = {"script": script, "args": [batch]}
        observed = scenario(workload=workload, checks=["replicas", "finite", "throughput"])
        pair = alternate(_under_harness(observed), _under_torchrun(script, batch), rounds)
        hooks = metric("throughput", "device/observer_seconds_median")
        measured = f"{pair.ratio - 1:+.1%}: {1000 * pair.ours:.0f} against {1000 * pair.baseline:.0f} ms"
        yield Row(
            f"A step of 10.5M parameters and {batch} samples under `replicas` and `finite`, against unobserved",
            f"{1000 * hooks:.0f} ms in the hooks, or {hooks / pair.baseline:.1%} of the step; in all {measured}",
            "4% in the hooks",
            hooks <= 0.04 * pair.baseline,
        )


def bandwidth(rounds: int) -> Iterator[Row]:
    command = scenario(checks=[{"bandwidth": {"calls": "all_reduce", "sizes": "16MiB", "iterations": 100}}])

    def reported() -> float:
        seconds(command)
        return metric("bandwidth", "all_reduce/16MiB/bus_gb_per_sec")

    pair = alternate(reported, _under_torchrun(PROGRAMS / "bare_bandwidth.py"), rounds)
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


@contextmanager
def _watching(script: Path) -> Iterator[Callable[[], float]]:
    """Gives a function that edits the script, and returns the seconds until its new verdict."""
    command = harness("check", "--watch", script.name)
    with subprocess.Popen(command, cwd=script.parent, env=VARIABLES, stdout=subprocess.PIPE, text=True) as process:

        def wait_for(start: str) -> None:
            if not any(line.startswith(start) for line in process.stdout or ()):
                raise SystemExit(f"{command} ended with {process.wait()}")

        def check_again() -> float:
            started = time.perf_counter()
            script.write_text(f"{script.read_text()}# edited\n")
            wait_for("PASS")
            taken = time.perf_counter() - started
            wait_for("Waiting")
            return taken

        try:
            wait_for("Waiting")
            yield check_again
        finally:
            process.send_signal(signal.SIGINT)


def _timed(command: Command) -> Callable[[], float]:
    return lambda: seconds(command)


def _under_torchrun(*arguments: str | Path) -> Callable[[], float]:
    return lambda: _measured_in(output(torchrun(2, *arguments)))


def _under_harness(command: Command) -> Callable[[], float]:
    def run() -> float:
        output(command)
        return _measured_in(next(Path("out").glob("*/logs/rank-0.log")).read_text())

    return run


def _measured_in(printed: str) -> float:
    """The number that a program has measured itself."""
    return float(printed.partition("measured:")[2].split()[0])


def _faster(work: str, pair: Pair, target: float) -> Row:
    measured = f"{1 / pair.ratio:.2f}x as fast: {pair.ours:.1f} against {pair.baseline:.1f} s"
    return Row(work, measured, f"{target}x", 1 / pair.ratio >= target)


BENCHMARKS: dict[str, Benchmark] = {
    benchmark.__name__: benchmark
    for benchmark in (eight_ranks, six_sizes, check_a_script, diff, watch, overhead, bandwidth, pytest_ranks, answers)
}
