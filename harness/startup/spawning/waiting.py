"""A rank that waits for the script's parent process to start it."""

import faulthandler
import io
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import forkserver, resource_tracker, spawn
from pathlib import Path
from typing import Any, NoReturn

from harness.evidence.assignment import Assignment
from harness.evidence.run import Ended
from harness.instruments.counters.importing import rewrite_imported
from harness.rank import child_processes, process
from harness.rank.event_sender import EventSender
from harness.startup import shared_imports
from harness.startup.spawning.parent import Inherited
from harness.startup.spawning.parent_pipe import Order, ParentPipe

_KILLED = Ended(how="exited", message="a signal or os._exit ended the process that starts the ranks")


class WaitingRank:
    def __init__(self, assignment: Assignment, sender: EventSender, pipe: ParentPipe) -> None:
        self._assignment, self._sender, self._pipe = assignment, sender, pipe
        self._listener = threading.Thread(target=self._hear_end, name="harness-parent", daemon=True)
        self._exit_code: int | None = None

    def wait(self) -> Callable[[], None]:
        """The spawned process's work. For a forked one, this process only stands in, and never returns."""
        timeout = self._assignment.job_env.timeout
        if not self._pipe.connection.poll(timeout):
            message = f"the script did not start rank {self._assignment.rank} within {timeout:g} s"
            self._sender.give_up("rank_not_started", message, "If it is meant to take this long, raise the timeout.")
        order, descriptors = self._next_order()
        if order.kind == "end":
            self._sender.send(order.failure or Ended(how="finished"))
            process.leave(0)
        if order.kind == "fork":
            self._stand_in_for_fork()
        self._exit_code, tracker, *Inherited.received = descriptors
        vars(resource_tracker._resource_tracker)["_fd"] = tracker
        os.environ.clear()
        os.environ.update(order.variables)
        shared_imports.adopt(self._assignment, self._sender)
        pickled = io.BytesIO(self._pipe.receive()[0])
        forkserver.write_signed(self._exit_code, os.getpid())
        self._listener.start()
        return lambda: _run_spawned(pickled)

    def finish(self) -> None:
        """Lets the parent go on. The last rank stays for its end, which may yet be a crash."""
        scratch, run = Path(self._assignment.scratch), self._assignment.variables["MASTER_PORT"]
        (scratch / f"finished-{run}-{self._assignment.rank}").touch()
        if self._exit_code is not None:
            with suppress(OSError):
                forkserver.write_signed(self._exit_code, 0)
        if len(list(scratch.glob(f"finished-{run}-*"))) == self._assignment.spec.world_size:
            self._listener.join()

    def _next_order(self) -> tuple[Order, list[int]]:
        try:
            content, descriptors = self._pipe.receive()
        except (EOFError, OSError):
            return Order(kind="end", failure=_KILLED), []
        return Order.model_validate_json(content), descriptors

    def _hear_end(self) -> None:
        if failure := self._next_order()[0].failure:
            self._sender.send(failure)

    def _stand_in_for_fork(self) -> NoReturn:
        faulthandler.disable()
        reader, writer = os.pipe()
        self._pipe.send(self._assignment.model_dump_json().encode(), [self._sender.fileno(), 1, writer])
        self._listener.start()
        if (code := forkserver.read_signed(reader)) < 0:
            if -code != signal.SIGKILL:
                signal.signal(-code, signal.SIG_DFL)
            signal.raise_signal(-code)
        if not code:
            self.finish()
        process.leave(code)


def _run_spawned(pickled: io.BytesIO) -> None:
    """As in a fresh interpreter: imports the script under another name, and calls its function."""
    state: dict[str, Any] = vars(multiprocessing.process)
    first = state["_current_process"]
    first._inheriting = True  # makes a script without a __main__ guard fail as it would
    spawn.prepare(pickle.load(pickled))
    rewrite_imported([sys.modules["__main__"]])  # it was compiled past the import system
    child = pickle.load(pickled)
    state["_current_process"] = child
    state["_parent_process"] = state["_ParentProcess"](child._parent_name, child._parent_pid, os.pipe()[0])
    multiprocessing.util._run_after_forkers()  # type: ignore[attr-defined]
    child_processes.run_target(child.run)
