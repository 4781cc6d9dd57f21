"""The cost of the default checks on models of a real size. The baseline is the same 20 steps under torchrun."""

import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from benchmarks.measuring import PROGRAMS, VARIABLES, Benchmark, Row, alternate, harness, seconds, torchrun
from harness import wording

MANY_TENSORS = ["16", "1000", "4096", "0", "20"]
LARGE = ["2048", "12", "4096", "0", "20"]
_FAULT = "; loss.backward()", "; (loss / dist.get_world_size()).backward()"


def many_tensors(rounds: int) -> Iterator[Row]:
    yield from _cost("2,004 tensors", MANY_TENSORS, rounds)


def large_model(rounds: int) -> Iterator[Row]:
    yield from _cost("50M parameters", LARGE, rounds)


def first_failure(rounds: int) -> Iterator[Row]:
    Path("faulty.py").write_text((PROGRAMS / "sized.py").read_text().replace(*_FAULT))

    def until_printed() -> float:
        started, command = time.perf_counter(), harness("check", "--out", "out", "faulty.py", *LARGE)
        with subprocess.Popen(command, env=VARIABLES, stdout=subprocess.PIPE, text=True) as process:
            if not any("parity fails" in line for line in process.stdout or ()):
                raise SystemExit(f"{command} did not find the fault")
            taken = time.perf_counter() - started
            process.terminate()
            process.communicate()
        return taken

    pair = alternate(until_printed, lambda: seconds(torchrun(2, "faulty.py", *LARGE)), rounds)
    measured = f"{pair.ratio:.1f} times: {pair.ours:.0f} against {pair.baseline:.0f} s"
    yield Row("A halved loss in 50M parameters, until it is printed", measured, "1 time", pair.ratio <= 1)


def _cost(name: str, arguments: list[str], rounds: int) -> Iterator[Row]:
    script, scratch, peaks = shutil.copy(PROGRAMS / "sized.py", "."), Path("scratch").resolve(), [0]
    scratch.mkdir()

    def check() -> float:
        started, command = time.perf_counter(), harness("check", "--out", "out", script, *arguments)
        with subprocess.Popen(command, env=VARIABLES | {"TMPDIR": str(scratch)}, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                peaks.append(_bytes_in(scratch))
                time.sleep(0.25)
        if process.returncode:
            raise SystemExit(f"{command} exited with {process.returncode}")
        return time.perf_counter() - started

    pair = alternate(check, lambda: seconds(torchrun(2, script, *arguments)), rounds)
    measured = f"{pair.ratio:.1f} times: {pair.ours:.0f} against {pair.baseline:.0f} s"
    yield Row(f"`harness check` on {name}", measured, "3 times", pair.ratio <= 3)
    yield Row("The peak of its scratch space", wording.size(max(peaks)), "1 GiB", max(peaks) <= 1 << 30)


def _bytes_in(folder: Path) -> int:
    sizes: dict[int, int] = {}  # by inode, since hard links take their room once
    for parent, _, files in os.walk(folder):
        for file in files:
            with suppress(OSError):
                found = os.lstat(os.path.join(parent, file))
                sizes[found.st_ino] = found.st_size
    return sum(sizes.values())


BENCHMARKS: dict[str, Benchmark] = {one.__name__: one for one in (many_tensors, large_model, first_failure)}
