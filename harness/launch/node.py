"""The handle of a node process: a fresh interpreter that imports torch once, and forks on request."""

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
from harness.launch.forker import serve
serve(int(sys.argv[2]), sys.argv[3])
"""
_PACKAGE_INIT = Path(__file__).parents[1] / "__init__.py"
_IMPORT_SECONDS = 600


class NodeProcess:
    def __init__(self, variables: Mapping[str, str], cwd: str | None, scratch: Path) -> None:
        self._socket, theirs = socket.socketpair()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _BOOTSTRAP, str(_PACKAGE_INIT), str(theirs.fileno()), str(scratch)],
                env=variables,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the harness to handle
            )
        self.connection = Connection(os.dup(self._socket.fileno()))
        self._ready = False

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def wait_until_ready(self) -> None:
        if self._ready:
            return
        if not self.connection.poll(_IMPORT_SECONDS) or self.receive() is None:
            self._output.seek(0)
            last_lines = self._output.read().decode(errors="replace").strip().splitlines()[-3:]
            self.close()
            raise Unverified(
                "no_torch",
                "the process that imports torch did not start: " + (" ".join(last_lines) or "it printed nothing"),
                "Run `harness doctor`, and look at the scenario's `env`.",
            )
        self._ready = True

    def fork(self, role: str, key: int | None, payload: str, descriptors: Sequence[int], start: str = "auto") -> None:
        """A child with a `key` has its exit reported under it."""
        self.wait_until_ready()
        self.send(do="fork", role=role, key=key, payload=payload, start=start)
        with suppress(OSError):
            socket.send_fds(self._socket, [b"."], descriptors)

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
        if self._ready:
            self.send(do="quit")
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(10)
        self._process.kill()
        self._process.wait()
        for handle in (self.connection, self._socket, self._output):
            handle.close()
