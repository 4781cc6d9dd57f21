"""Standard output that a closed pipe or a poor encoding cannot break."""

import contextlib
import errno
import io
import os
import sys

from harness.errors import HarnessError


class Stdout(io.TextIOBase):
    """Survives a closed pipe, and spells out what the terminal's encoding lacks. A full disk is a HarnessError."""

    def __init__(self, *, stderr: bool = False) -> None:
        self._stream = sys.stderr if stderr else sys.stdout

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
            except (OSError, ValueError) as error:
                self._discard_the_rest()
                if isinstance(error, OSError) and error.errno not in (errno.EPIPE, errno.EIO):  # EIO: a hang-up
                    raise HarnessError(f"cannot write the output: {error.strerror}") from None
        return len(text)

    def _discard_the_rest(self) -> None:
        """Python flushes once more at exit, and a failure then would replace the exit code with 120."""
        with contextlib.suppress(OSError, ValueError), open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), self._stream.fileno())
