"""The node process itself.

It must never run a tensor op, start a thread or ask for CUDA: its children would hang or lose the GPU.
"""

import ctypes
import gc
import json
import os
import signal
import socket
import sys
from contextlib import suppress
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NoReturn

import psutil

from harness.sandbox.folders import SHARED_MEMORY_LIST, remove_shared_memory, remove_tree

_PR_SET_CHILD_SUBREAPER = 36
_MOST_DESCRIPTORS = 253  # in one message, on Linux


def serve(descriptor: int, scratch: str) -> NoReturn:
    control = Connection(descriptor)
    os.set_inheritable(descriptor, False)
    if sys.platform == "linux":
        # Orphans of a script then come to this process, which ends them with the run.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    gc.disable()  # collections find nothing during imports, and cost a tenth of their time
    from harness.rank import roles

    roles.preload()
    gc.freeze()  # or the children's collector copies every page
    gc.enable()
    os.register_at_fork(after_in_child=control.close)
    forker = _Forker(control)
    try:
        forker.run()
    except (EOFError, OSError):  # the harness was killed
        forker.stop()
        for listed in Path(scratch).glob(f"*/*/{SHARED_MEMORY_LIST}"):
            remove_shared_memory(listed)
        remove_tree(scratch)
    forker.stop()
    os._exit(0)


class _Forker:
    def __init__(self, control: Connection) -> None:
        self._control = control
        self._children: dict[BaseProcess, int | None] = {}

    def run(self) -> None:
        self._reply(ready=True)
        while True:
            # A sentinel stays open while a dead rank's own children live, hence the timeout.
            sentinels = [child.sentinel for child in self._children]
            asked = self._control in wait([self._control, *sentinels], 0.05 if sentinels else None)
            self._report_exits()
            if not asked:
                continue
            request = json.loads(self._control.recv_bytes())
            if request["do"] == "fork":
                self._fork(request)
            elif request["do"] == "abort":
                self._abort(request["keys"])
            elif request["do"] == "stop":
                self.stop()
                self._reply(stopped=True)
            else:
                return

    def stop(self) -> None:
        for child in self._children:
            _kill_group(child)
            child.kill()
        for child in self._children:
            child.join()
            child.close()
        self._children.clear()
        tracker = getattr(resource_tracker._resource_tracker, "_pid", None)
        while strays := [process for process in psutil.Process().children(recursive=True) if process.pid != tracker]:
            for process in strays:
                with suppress(psutil.Error):
                    process.kill()
            if psutil.wait_procs(strays, timeout=5)[1]:
                return  # stuck in the kernel; nothing more can be done

    def _fork(self, request: dict[str, Any]) -> None:
        import torch.multiprocessing

        from harness.rank import roles

        with socket.socket(fileno=os.dup(self._control.fileno())) as carrier:
            handles = [Connection(descriptor) for descriptor in socket.recv_fds(carrier, 1, _MOST_DESCRIPTORS)[1]]
        method = request["start"]
        if method == "auto":
            method = "fork" if sys.platform == "linux" else "spawn"
        context: Any = torch.multiprocessing.get_context(method)
        child = context.Process(target=roles.play, args=(request["role"], request["payload"], *handles))
        try:
            child.start()
            self._children[child] = request["key"]
        except OSError as error:
            self._reply(failed=f"could not start a process: {error.strerror}")
        for handle in handles:
            handle.close()

    def _abort(self, keys: list[int]) -> None:
        for child, key in self._children.items():
            if key in keys and child.pid:
                _signal_main_thread(child.pid, signal.SIGABRT)
                os.kill(child.pid, signal.SIGCONT)

    def _report_exits(self) -> None:
        for child in [child for child in self._children if child.exitcode is not None]:
            _kill_group(child)  # its loader workers would keep its sockets open
            if (key := self._children.pop(child)) is not None:
                self._reply(exited=key, code=child.exitcode)
            child.close()

    def _reply(self, **reply: Any) -> None:
        self._control.send_bytes(json.dumps(reply).encode())


def _signal_main_thread(pid: int, number: int) -> None:
    """If another thread took the signal, the main one would run on past the line where it was stopped."""
    if tgkill := getattr(ctypes.CDLL(None), "tgkill", None):
        tgkill(pid, pid, number)
    else:
        os.kill(pid, number)


def _kill_group(child: BaseProcess) -> None:
    if child.pid:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
