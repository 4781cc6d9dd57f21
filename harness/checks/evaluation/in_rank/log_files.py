"""Reads what a script adds to its own text and JSON logs."""

import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

from harness.rank.callers import is_called_by_user, users_location
from harness.rank.hooks.observer import Observer
from harness.rank.patching import Function, Patch

_OPENING = Patch("It finds the script's own log files.", "builtins:open", "io:open")
_LOGS = (".txt", ".log", ".json", ".jsonl", ".csv", ".tsv")
_MOST_FILES = 16
_MOST_BYTES = 1 << 14  # more than this at once are predictions, and no metrics


@dataclass
class _Log:
    file: "weakref.ref[IO[str]]"
    location: str | None
    read_to: int


class LogFiles:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._logs: dict[str, _Log] = {}
        _OPENING.wrap(self._open)

    def new_lines(self) -> Iterator[tuple[str, str | None]]:
        """Yields each line that was added since the last call, with the script's line that opened its file."""
        for path, log in list(self._logs.items()):
            with suppress(OSError, ValueError):
                if (file := log.file()) and not file.closed:
                    file.flush()
                with open(path, "rb") as reading:
                    start, log.read_to = log.read_to, reading.seek(0, os.SEEK_END)
                    reading.seek(start)
                    added = reading.read(_MOST_BYTES) if log.read_to - start <= _MOST_BYTES else b""
                yield from ((line, log.location) for line in added.decode(errors="replace").splitlines())

    def _open(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        file = original(*args, **kwargs)
        name, mode = getattr(file, "name", None), getattr(file, "mode", "")
        if not (isinstance(name, str | os.PathLike) and mode in ("w", "a", "w+", "a+") and str(name).endswith(_LOGS)):
            return file
        path, is_heard = os.path.abspath(name), sys._getframe(2).f_globals.get("__name__") == "logging"
        has_room = path in self._logs or len(self._logs) < _MOST_FILES
        if has_room and self._observer.is_listening and not is_heard and is_called_by_user():
            known = self._logs.get(path)
            read_to = min(known.read_to, file.tell()) if known else file.tell()
            self._logs[path] = _Log(weakref.ref(file), users_location(self._observer.assignment.locator), read_to)
        return file
