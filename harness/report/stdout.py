"""Standard output that never ends a run."""

import contextlib
import io
import os
import sys


class Stdout(io.TextIOBase):
    """Survives a closed pipe, and spells out what the terminal's encoding lacks."""

    def __init__(self) -> None:
        self._stream = sys.stdout

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return getattr(self._stream, "encoding", None) or "utf-8"

    def isatty(self) -> bool:
        return self._stream is not None and not self._stream.closed and self._stream.isatty()

    def write(self, text: str) -> int:
        if self._stream is not None:
            try:
                self._stream.write(text.encode(self.encoding, "backslashreplace").decode(self.encoding))
                self._stream.flush()
            except (OSError, ValueError):
                self._discard_the_rest()
        return len(text)

    def _discard_the_rest(self) -> None:
        """Python flushes once more at exit, and a failure then would replace the exit code with 120."""
        with contextlib.suppress(OSError, ValueError), open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), self._stream.fileno())
