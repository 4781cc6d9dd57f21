"""A job's `logs/rank-N.log` files."""

from pathlib import Path

from harness.results import files
from harness.scenario.secrets import Secrets


class Logs:
    def __init__(self, folder: Path, secrets: Secrets | None = None) -> None:
        self._folder, self._secrets = folder, secrets or Secrets()
        self._runs: dict[int, str] = {}  # rank -> the run that it last printed in
        self._held: dict[int, bytes] = {}  # what may be the start of a secret

    def write(self, run: str, rank: int, output: bytes) -> None:
        if not output:
            return
        if self._runs.get(rank) != run:
            gap = "\n" if rank in self._runs else ""
            output = f"{gap}[harness: run '{run}']\n".encode() + output
            self._runs[rank] = run
        output, self._held[rank] = self._secrets.mask_stream(self._held.get(rank, b"") + output)
        self._append(rank, output)

    def flush(self) -> None:
        """Once the ranks have ended."""
        while self._held:
            self._append(*self._held.popitem())

    def clear(self) -> None:
        """A job that repeats its checks keeps the last round's output."""
        for path in files.by_rank(self._folder, files.RANK_LOG).values():
            with files.writing(path):
                path.unlink()
        self._runs.clear()

    def path_of(self, rank: int) -> str:
        """For a message. It is relative to the results, which may be moved."""
        return str(self._path(rank).relative_to(self._folder.parents[1]))

    def _path(self, rank: int) -> Path:
        return self._folder / f"rank-{rank}.log"

    def _append(self, rank: int, output: bytes) -> None:
        path = self._path(rank)
        with files.writing(path), path.open("ab") as log:
            log.write(output)
