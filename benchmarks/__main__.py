"""Runs the benchmarks that are named, or all, and prints a Markdown row for each figure."""

import argparse
import compileall
import os
import platform
import tempfile
from importlib.metadata import version

from benchmarks import live, many_cores, real_sizes, scale, soak, speed
from benchmarks.measuring import ROOT, Benchmark

BENCHMARKS: dict[str, Benchmark] = (
    speed.BENCHMARKS
    | real_sizes.BENCHMARKS
    | many_cores.BENCHMARKS
    | scale.BENCHMARKS
    | live.BENCHMARKS
    | {"soak": soak.soak, "healthy_under_load": soak.healthy_under_load}
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument("--rounds", type=int, default=3, help="how often a row and its baseline alternate")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark {unknown[0]}; choose from {', '.join(BENCHMARKS)}")

    compileall.compile_dir(ROOT / "harness", quiet=1)  # as pip does when it installs a package
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}, torch {version('torch')}\n")
    print("| Name | Work | Measured | Target | Met |\n|---|---|---|---|---|", flush=True)
    for name in options.names or BENCHMARKS:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            for row in BENCHMARKS[name](options.rounds):
                print(
                    f"| `{name}` | {row.work} | {row.measured} | {row.target} | {'yes' if row.met else 'NO'} |",
                    flush=True,
                )
            os.chdir("/")


if __name__ == "__main__":
    main()
