"""The agent of a container. Its connection is its standard input and output, so it ends when the judge does."""

import os
import socket
import threading
from contextlib import suppress

from harness.launch.remote.agent import serve

_CHUNK = 1 << 20


def main() -> None:
    output = os.dup(1)
    os.dup2(2, 1)  # nothing else may print into the connection
    ours, agents = socket.socketpair()

    def inward() -> None:
        with suppress(OSError):
            while chunk := os.read(0, _CHUNK):
                ours.sendall(chunk)
            ours.shutdown(socket.SHUT_WR)

    def outward() -> None:
        with suppress(OSError), open(output, "wb") as stream:
            while chunk := ours.recv(_CHUNK):
                stream.write(chunk)
                stream.flush()

    for copy in (inward, outward):
        threading.Thread(target=copy, daemon=True).start()
    serve(agents)
