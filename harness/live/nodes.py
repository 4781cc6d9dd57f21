"""How the monitors of one job's nodes meet. The one beside rank 0 judges, and the others send it their ranks' events.

That one listens only if the job has ranks elsewhere, and only until all of them have called or are overdue. Rank 0
posts its port and a random token in the job's own store, so that whoever may call could have joined the job itself.
"""

import json
import secrets
import socket
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from harness.launch.cluster import rendezvous
from harness.launch.remote.connection import Frame, NodeConnection

RankEvent = tuple[int, str, dict[str, Any]]

_STRANGER_SECONDS = 10
_MOST_UNSENT = 16 << 20


class Followers:
    """On the judging node."""

    def __init__(self) -> None:
        self.listener: socket.socket | None = None
        self.connections: dict[int, NodeConnection] = {}  # by node, counted from 1
        self._strangers: list[NodeConnection] = []
        self._token, self._nodes = secrets.token_hex(16), 0

    def listen(self, master_addr: str) -> str:
        """Returns the address to post."""
        self.listener = rendezvous.listen_for(master_addr, 0)
        self.listener.setblocking(False)
        return json.dumps([socket.gethostname(), self.listener.getsockname()[1], self._token])

    def stop_listening(self) -> None:
        if self.listener:
            self.listener.close()
        for stranger in self._strangers:
            stranger.close()
        self.listener, self._strangers = None, []

    def add(self, connection: NodeConnection) -> None:
        self._nodes += 1
        self.connections[self._nodes] = connection

    def all_connections(self) -> list[NodeConnection]:
        return [*self.connections.values(), *self._strangers]

    def receive(self, now: float) -> Iterator[tuple[int, Frame | None]]:
        """Yields each node's frames, and None once it has gone."""
        with suppress(OSError):
            while self.listener:
                self._strangers.append(rendezvous.keep_alive_over(self.listener.accept()[0]))
                self._strangers[-1].heard_at = now
        for stranger in list(self._strangers):
            frame = None if not stranger.open else stranger.receive()
            if frame or not stranger.open or now - stranger.heard_at > _STRANGER_SECONDS:
                self._strangers.remove(stranger)
                if frame and secrets.compare_digest(ascii(frame.fields.get("token")), ascii(self._token)):
                    stranger.send("welcome")
                    self.add(stranger)
                else:
                    stranger.close()
        for node, connection in list(self.connections.items()):
            while frame := connection.receive():
                yield node, frame
            if not connection.open:
                del self.connections[node]
                yield node, None

    def tell(self, kind: str) -> None:
        for connection in self.connections.values():
            connection.send(kind)

    def close(self) -> None:
        self.stop_listening()
        self.tell("bye")
        for connection in self.connections.values():
            connection.close()
        self.connections = {}


class JudgingNode:
    """On every other node: its connection to the one that judges."""

    def __init__(self) -> None:
        self.connection: NodeConnection | None = None
        self.host = ""
        self._caller: threading.Thread | None = None
        self._unsent: list[RankEvent] = []

    @property
    def is_calling(self) -> bool:
        return bool((self._caller and self._caller.is_alive()) or (self.connection and self.connection.open))

    def call(self, address: str, master_addr: str) -> None:
        """In a thread, since a name server or a firewall may take long to answer."""
        self.host, port, token = json.loads(address)

        def connect() -> None:
            for host in filter(None, dict.fromkeys([master_addr, self.host])):
                with suppress(OSError):
                    connection = rendezvous.keep_alive_over(socket.create_connection((host, port), timeout=5))
                    connection.send("hello", token=token)
                    self.connection = connection
                    return

        self._caller = threading.Thread(target=connect, daemon=True)
        self._caller.start()

    def send(self, event: RankEvent) -> None:
        """Reports travel together. An ending leaves at once, because the order of their arrival tells who was first."""
        self._unsent.append(event)
        if event[1] in ("ended", "exited"):
            self.flush()

    def flush(self) -> None:
        events, self._unsent = self._unsent, []
        if events and self.connection:
            self.connection.send("events", events=events)
            if self.connection.unsent > _MOST_UNSENT:  # it has stopped reading
                self.connection.close()

    def close(self) -> None:
        self.flush()
        if self.connection:
            self.connection.close()
