"""A host's two pipes to one rank: its events and its output."""

import os
import socket
from contextlib import suppress
from functools import cache
from pathlib import Path

from pydantic import TypeAdapter

from harness.evidence.assignment import Assignment
from harness.evidence.run import Event, Exited
from harness.launch.node_group import Message
from harness.launch.output import OutputBuffer

_CHUNK = 1 << 16
_MAX_DRAINED_CHUNKS = 256  # a process that escaped may never stop printing


@cache
def event_reader() -> TypeAdapter[Event]:
    return TypeAdapter(Event)


class RankPipes:
    def __init__(self, assignment: Assignment) -> None:
        self.assignment = assignment
        ours, theirs = socket.socketpair()
        self.events = ours.detach()
        self.output, their_output = os.pipe()
        self.their_ends = [theirs.detach(), their_output]
        self.open = {self.events, self.output}
        self._partial = bytearray()
        self._kept = OutputBuffer()
        for descriptor in self.open:
            os.set_blocking(descriptor, False)

    def close_their_ends(self) -> None:
        while self.their_ends:
            os.close(self.their_ends.pop())

    def write_output(self, line: str) -> None:
        """As if the rank had printed it, before it starts."""
        os.write(self.their_ends[1], f"{line}\n".encode(errors="replace"))

    def ask_for_snapshot(self) -> None:
        with suppress(OSError):
            os.write(self.events, b"?")

    def read(self, descriptor: int, chunks: int = 1) -> list[Message]:
        contents: list[Event | bytes] = []
        for _ in range(chunks):
            try:
                chunk = os.read(descriptor, _CHUNK)
            except BlockingIOError:
                break
            except ConnectionResetError:
                chunk = b""
            if not chunk:
                self.open.discard(descriptor)
                break
            contents += self._events_in(chunk) if descriptor == self.events else filter(None, [self._kept.take(chunk)])
        return [Message(self.assignment.rank, content) for content in contents]

    def drain(self) -> list[Message]:
        return self.read(self.events, _MAX_DRAINED_CHUNKS) + self.read(self.output, _MAX_DRAINED_CHUNKS)

    def exited(self, code: int) -> list[Message]:
        """All that the rank said before it went, and then its exit."""
        messages = self.drain()
        dump = ""
        with suppress(OSError):
            dump = Path(self.assignment.dump_file).read_text(errors="replace")
        position = self.assignment.locator.locate_in_dump(dump)
        last = Exited(code=code, position=position, last_output=self._kept.last_lines())
        if dump:
            messages.append(Message(self.assignment.rank, self._kept.take(dump.encode())))
        return [*messages, Message(self.assignment.rank, last)]

    def close(self) -> list[Message]:
        messages = [*self.drain(), Message(self.assignment.rank, self._kept.rest())]
        self.close_their_ends()
        os.close(self.events)
        os.close(self.output)
        return messages

    def _events_in(self, chunk: bytes) -> list[Event]:
        self._partial += chunk
        if b"\n" not in chunk:
            return []
        *lines, self._partial = self._partial.split(b"\n")
        return [event_reader().validate_json(line) for line in lines]
