"""One node's container: the connection through its standard streams, and what the engine says has become of it."""

import socket
import threading
import time
from contextlib import suppress
from typing import Any

from docker.errors import NotFound
from docker.models.containers import Container
from docker.utils.socket import STDOUT, frames_iter

from harness.launch.docker.engine import ENGINE_ERRORS
from harness.launch.remote.connection import NodeConnection
from harness.launch.remote.peer import Peer

_EXAMINE_EVERY = 0.5  # seconds
_SECONDS_TO_EXIT = 30
_CHUNK = 1 << 20
_KEPT_OF_STDERR = 4000


class ContainerPeer(Peer):
    def __init__(self, node: int, container: Container, network: str) -> None:
        """Starts the container. The connection is not on its network, so a node that is cut off is still reached."""
        self.container, self._network = container, network
        self._stderr = bytearray()
        self._examined_at = 0.0
        stream: Any = container.attach_socket(params={"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1})
        attached = getattr(stream, "_sock", stream)
        attached.settimeout(None)
        try:
            container.start()
        except BaseException:
            _close(stream, attached)
            raise
        ours, bridge = socket.socketpair()
        super().__init__(node, NodeConnection(ours))
        threading.Thread(target=self._bridge, args=(bridge, stream, attached), daemon=True).start()

    @property
    def address(self) -> str:
        self.container.reload()
        return str(self.container.attrs["NetworkSettings"]["Networks"][self._network]["IPAddress"])

    @property
    def last_error(self) -> str:
        return self._stderr.decode(errors="replace").strip().rpartition("\n")[2]

    def examine(self, at_once: bool = False) -> str | None:
        if self.connection.open and not at_once and time.monotonic() < self._examined_at + _EXAMINE_EVERY:
            return None
        try:
            if not self.connection.open:
                self.container.wait(timeout=_SECONDS_TO_EXIT)
            self.container.reload()
        except NotFound:
            return "was removed"
        except ENGINE_ERRORS:
            return (
                None
                if self.connection.open
                else "lost its connection to the harness; the Docker engine may have stopped"
            )
        finally:
            self._examined_at = time.monotonic()
        return self._fate_in(self.container.attrs)

    def _fate_in(self, facts: dict[str, Any]) -> str | None:
        state = facts["State"]
        if state["Paused"]:
            return "was paused"
        if state["Running"]:
            return None if self._network in facts["NetworkSettings"]["Networks"] else "was cut off from the network"
        if state["OOMKilled"]:
            return "ran out of memory"
        said = f": {self.last_error}" if self.last_error else ""
        return {137: "was killed", 143: "was stopped"}.get(
            state["ExitCode"], f"exited with code {state['ExitCode']}{said}"
        )

    def _bridge(self, bridge: socket.socket, stream: Any, attached: socket.socket) -> None:
        """The engine mixes standard output and error into one stream, and a connection must have only the first."""
        feeder = threading.Thread(target=_feed, args=(bridge, attached), daemon=True)
        feeder.start()
        with bridge:
            with suppress(OSError):
                for number, chunk in frames_iter(attached, tty=False):  # type: ignore[no-untyped-call]
                    if number == STDOUT:
                        bridge.sendall(chunk)
                    else:
                        self._stderr = (self._stderr + chunk)[-_KEPT_OF_STDERR:]
            with suppress(OSError):
                bridge.shutdown(socket.SHUT_RDWR)
            feeder.join()
        _close(stream, attached)


def _feed(bridge: socket.socket, attached: socket.socket) -> None:
    with suppress(OSError):
        while chunk := bridge.recv(_CHUNK):
            attached.sendall(chunk)
        attached.shutdown(socket.SHUT_WR)


def _close(stream: Any, attached: socket.socket) -> None:
    # The response first: when it is collected it flushes its stream, which must then still be open.
    if (response := getattr(stream, "_response", None)) is not None:
        response.close()
    attached.close()
