"""Keeps the start and the end of a rank's output, however much it prints."""

from harness import wording

KEPT_AT_EACH_END = 1 << 20


class Output:
    def __init__(self) -> None:
        self._length = 0
        self._tail = bytearray()

    def take(self, chunk: bytes) -> bytes:
        """The part of `chunk` that goes into the log at once."""
        head = chunk[: max(0, KEPT_AT_EACH_END - self._length)]
        self._length += len(chunk)
        self._tail += chunk
        del self._tail[:-KEPT_AT_EACH_END]
        return head

    def rest(self) -> bytes:
        """What was held back."""
        held = self._length - KEPT_AT_EACH_END
        if held <= 0:
            return b""
        cut = held - KEPT_AT_EACH_END
        notice = f"\n[harness: {wording.size(cut)} of output cut here]\n" if cut > 0 else ""
        return notice.encode() + self._tail[-held:]

    def last_lines(self) -> str:
        return "\n".join(self._tail[-2000:].decode(errors="replace").strip().splitlines()[-8:])
