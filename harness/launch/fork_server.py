"""The handle of a fork server: a process that imports torch once, and forks ranks on request."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from harness.errors import Unverified

# Without the current folder on the path, where a user's `random.py` would break torch's import.
_BOOTSTRAP = """\
import importlib.util, sys
if sys.path[0] == "": del sys.path[0]
spec = importlib.util.spec_from_file_location("harness", sys.argv[1])
sys.modules["harness"] = package = importlib.util.module_from_spec(spec)
spec.loader.exec_module(package)
from harness.launch.fork_server_main import serve
serve(int(sys.argv[2]), sys.argv[3])
"""
_PACKAGE_INIT = Path(__file__).parents[1] / "__init__.py"
_IMPORT_SECONDS = 600
_ANSWER_SECONDS = 30


class ImportRefused(Exception):
    """A fork server could not run one of a script's imports on behalf of the ranks."""

    def __init__(self, statement: int, why: str) -> None:
        self.statement, self.why = statement, why


class ForkServer:
    def __init__(self) -> None:
        self._socket, self._their_socket = socket.socketpair()
        self.connection = Connection(os.dup(self._socket.fileno()))
        self._is_ready = False

    @property
    def alive(self) -> bool:
        try:
            return bool(self._socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
        except OSError as error:
            return isinstance(error, BlockingIOError)

    def wait_until_ready(self) -> None:
        if not self._is_ready:
            self._is_ready = True
            try:
                self._check_start(self._next_reply(_IMPORT_SECONDS))
            except BaseException:
                self._is_ready = False
                self.close()
                raise

    def fork(self, role: str, rank: int | None, payload: str, descriptors: Sequence[int], start: str = "auto") -> None:
        """The exit of a child that has a `rank` is reported."""
        self.wait_until_ready()
        self.send(do="fork", role=role, rank=rank, payload=payload, start=start)
        with suppress(OSError):
            socket.send_fds(self._socket, [b"."], descriptors)

    def fork_server(self, import_plan: str = "") -> "ForkServer":
        """Another server, which starts with all that this one has loaded. This does not wait for its imports."""
        child = ForkServer()
        with child._their_socket:
            self.fork("fork_server", None, import_plan, [child._their_socket.fileno()], "fork")
        return child

    def is_outdated(self) -> bool:
        """Whether a file that it has loaded, or the set of installed packages, has changed since it started."""
        self.wait_until_ready()
        self.send(do="check_files")
        return (self._next_reply(_ANSWER_SECONDS) or {}).get("outdated", True) is True

    def wait_until_stopped(self) -> None:
        """After a request to stop. A server that does not answer is closed."""
        while reply := self._next_reply(_ANSWER_SECONDS):
            if "stopped" in reply:
                return
        self.close()

    def send(self, **request: Any) -> None:
        with suppress(OSError):  # its death shows in `receive`
            self.connection.send_bytes(json.dumps(request).encode())

    def receive(self) -> dict[str, Any] | None:
        """None once it has died."""
        try:
            reply: dict[str, Any] = json.loads(self.connection.recv_bytes())
        except (EOFError, OSError):
            return None
        return reply

    def close(self) -> None:
        """A server that is still importing ends with the one that forked it."""
        if self._is_ready and not self.connection.closed:
            self.send(do="quit")
            while (reply := self._next_reply(10)) and "quit" not in reply:
                pass
        self.connection.close()
        self._socket.close()

    def _next_reply(self, timeout: float) -> dict[str, Any] | None:
        return self.receive() if not self.connection.closed and self.connection.poll(timeout) else None

    def _check_start(self, reply: dict[str, Any] | None) -> None:
        if reply is None:
            raise ImportRefused(0, "crashed or hung")
        if "refused" in reply:
            raise ImportRefused(reply["refused"], reply["why"])


class FreshForkServer(ForkServer):
    """One that starts in a new interpreter."""

    def __init__(self, variables: Mapping[str, str], cwd: str | None, scratch: Path, python: str | None = None) -> None:
        super().__init__()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        with self._their_socket as theirs:
            arguments = [str(_PACKAGE_INIT), str(theirs.fileno()), str(scratch)]
            self._process = subprocess.Popen(
                [python or sys.executable, "-u", "-c", _BOOTSTRAP, *arguments],
                env=variables,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the harness to handle
            )

    def close(self) -> None:
        super().close()
        self._process.kill()
        self._process.wait()
        self._output.close()

    def _check_start(self, reply: dict[str, Any] | None) -> None:
        if reply is None:
            self._output.seek(0)
            last_lines = self._output.read().decode(errors="replace").strip().splitlines()[-3:]
            raise Unverified(
                "no_torch",
                "the process that imports torch did not start: " + (" ".join(last_lines) or "it printed nothing"),
                "Run `harness doctor`, and look at the scenario's `env`.",
            )
