"""A job's `logs/rank-N.log` files."""

from pathlib import Path

from harness.results import files


class Logs:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._runs: dict[int, str] = {}  # rank -> the run that it last printed in

    def write(self, run: str, rank: int, output: bytes) -> None:
        if not output:
            return
        if self._runs.get(rank) != run:
            gap = "\n" if rank in self._runs else ""
            output = f"{gap}[harness: run '{run}']\n".encode() + output
            self._runs[rank] = run
        path = self._folder / f"rank-{rank}.log"
        with files.writing(path), path.open("ab") as log:
            log.write(output)
