"""Standard output and error that cannot change a verdict."""

import contextlib
import errno
import io
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from harness.errors import HarnessError


def plain(text: str) -> str:
    """Spells out control characters, so that users' text cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)


def complain(message: str, label: str = "error") -> None:
    # GitHub's runner takes `::` at the start of a line, and `##[` anywhere, for a command.
    lines = plain(message.rstrip()).replace("##[", "## [").split("\n")
    lines = [line.replace("::", "\\::", 1) if line.lstrip().startswith("::") else line for line in lines]
    with contextlib.suppress(HarnessError):
        print(f"{label}: " + f"\n{' ' * (len(label) + 2)}".join(lines), file=sys.stderr, flush=True)


class _Guarded:
    """Once the reader has gone, as after `| head`, output is dropped and the run goes on to its exit code."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(lambda: self._stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, action: Callable[[], object]) -> None:
        try:
            action()
        except OSError as error:
            # Also takes what is still buffered, which would fail again when Python exits.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
            if error.errno not in (errno.EPIPE, errno.EIO):  # EIO: the terminal hung up
                raise HarnessError(f"cannot write the output: {error.strerror}") from None


@contextlib.contextmanager
def guarded_streams() -> Iterator[None]:
    streams = sys.stdout, sys.stderr
    for stream in streams:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    sys.stdout, sys.stderr = (_Guarded(stream or io.StringIO()) for stream in streams)
    try:
        yield
    finally:
        sys.stdout, sys.stderr = streams
