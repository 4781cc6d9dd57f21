"""A thread that samples the training thread's stack, and is the only one to talk to the monitor."""

import atexit
import os
import random
import selectors
import signal
import socket
import sys
import threading
import time
import traceback
from collections import Counter, deque
from contextlib import suppress
from typing import Any, TypeVar

import torch.distributed as dist

from harness import torch_compat
from harness.launch.remote.connection import NodeConnection
from harness.live import protocol
from harness.live.in_rank import groups, stacks
from harness.live.in_rank.recorder import Recorder
from harness.live.protocol import Hello, Report
from harness.rank import flight_recorder
from harness.thread_stacks import StackFrame

T = TypeVar("T")

_SAMPLE_SECONDS = 0.1  # on average; the pauses are random, so that they cannot keep time with the steps
_STORE_KEY = "harness-monitor"
_FAREWELL_SECONDS = 2


class Reporter:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._timeout = float(os.environ.get(protocol.TIMEOUT_VARIABLE, "300"))
        self._socket = socket.socket(socket.AF_UNIX)
        self._outbox: deque[tuple[str, dict[str, Any]]] = deque()
        self._finished = threading.Event()
        self._hello: Hello | None = None
        self._facts: dict[str, Any] = {}
        self._profile: Counter[str] = Counter()
        self._stack: list[StackFrame] = []
        self._moves = self._forward_moves = 0
        self._progress, self._still_since, self._next_dump = -1, 0.0, 0.0
        self._pending: dict[str, Any] = {}
        self._thread = threading.Thread(target=self._run, name="harness-monitor", daemon=True)
        atexit.register(self._at_exit)

    def introduce(self, rank: int, world_size: int, in_group: bool, master_addr: str) -> None:
        hello = Hello(
            rank,
            world_size,
            in_group,
            cwd=os.getcwd(),
            master_addr=master_addr,
            master_port=os.environ.get("MASTER_PORT", ""),
            restart=os.environ.get("TORCHELASTIC_RESTART_COUNT", ""),
            is_whole_job_local=os.environ.get("LOCAL_WORLD_SIZE") == str(world_size),
            last_call_fd=self._recorder.last_call_fd,
        )
        is_first = self._hello is None
        if hello != self._hello:
            self._hello = hello
            self._outbox.append(("hello", vars(hello)))
        if is_first:
            self._thread.start()

    def finish(self, error: BaseException | None) -> None:
        """Says how the rank ended. The socket stays open, so that the monitor learns when the process is gone."""
        if self._finished.is_set():
            return
        if isinstance(error, SystemExit):  # mp.spawn exits while it handles the script's exception
            error = (error.__context__ or error) if error.code else None
        if error is None:
            with suppress(Exception):
                self._recorder.take_answers()
        self._outbox.append(("ended", _ending(error)))
        self._finished.set()
        # A thread that is still inside torch when Python shuts down aborts the process.
        self._thread.join(_FAREWELL_SECONDS)

    def close_in_child(self) -> None:
        self._finished.set()
        self._socket.close()

    def _at_exit(self) -> None:
        with suppress(Exception):
            self.finish(getattr(sys, "last_value", None))  # Python sets it for an exception that nothing caught

    def _run(self) -> None:
        # The job's signals are for its own threads, and writing to a monitor that has gone must not raise SIGPIPE.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        self._recorder.facts.reporter_thread = threading.get_native_id()
        try:
            self._socket.connect(f"\0{os.environ[protocol.ADDRESS_VARIABLE]}")
            if protocol.peer_process(self._socket) is not None:
                self._serve(NodeConnection(self._socket))
        except Exception:  # the monitor says that it lost sight of the rank
            pass
        if not self._finished.is_set():
            self._recorder.is_on = False
            self._socket.close()
        else:
            self._socket.detach()  # it closes with the process

    def _serve(self, connection: NodeConnection) -> None:
        pauses, next_report = random.Random(), 0.0
        while connection.open:
            is_last = self._finished.is_set()
            while self._outbox and self._outbox[0][0] == "hello":
                connection.send("hello", **self._outbox.popleft()[1])
            if is_last or time.monotonic() >= next_report:
                next_report = time.monotonic() + protocol.REPORT_SECONDS
                connection.move(selectors.EVENT_READ | selectors.EVENT_WRITE)
                if is_last or not connection.unsent:  # nothing piles up for a monitor that does not read
                    self._report(connection, is_last)
            if is_last:
                connection.send("ended", **self._outbox.pop()[1])
                return
            while frame := connection.receive():
                self._use_store(connection, frame.fields.get("address"))
            if not self._finished.wait(pauses.uniform(0, 2 * _SAMPLE_SECONDS)):
                self._sample()

    def _sample(self) -> None:
        if not (stack := stacks.of_thread(self._recorder.thread)):
            return
        place = stacks.place_of(stack)
        self._profile["" if self._recorder.waiting_since else place] += 1
        if stack != self._stack:
            self._stack = stack
            self._moves += 1
            self._forward_moves += place.startswith("the forward pass")  # an evaluation needs no loader

    def _report(self, connection: NodeConnection, is_last: bool) -> None:
        recorder, now = self._recorder, time.monotonic()
        progress = recorder.steps + recorder.passes + recorder.batches + recorder.replays + self._forward_moves
        report = Report(
            self._progress if is_last else progress + groups.all_collectives(),
            recorder.steps,
            timings=_drain(recorder.timings),
            profile=self._profile,
            checksums=list(map(vars, _drain(recorder.checksums))),
            not_finite=dict(vars(since)) if (since := recorder.not_finite) else None,
            losses=recorder.losses,
            gpu_bytes=recorder.gpu_bytes,
        )
        if vars(recorder.facts) != self._facts:
            report.facts = self._facts = dict(vars(recorder.facts))
        connection.send("report", **vars(report))
        self._profile.clear()
        if report.progress != self._progress:
            self._progress, self._still_since, self._pending = report.progress, now, {}
            self._next_dump = min(max(2.0, 3 * recorder.step_seconds), self._timeout / 4)
        elif self._stack and not is_last:
            self._read_flight_recorder(now - self._still_since)
            connection.send("stack", frames=self._stack, moves=self._moves, **self._pending)

    def _read_flight_recorder(self, still_seconds: float) -> None:
        """Reading it holds up the rank for up to 0.1 s, so it is read only in a stall, and at growing intervals."""
        # CUDA calls return at once, so there a rank waits wherever it next reads a value.
        may_wait = "nccl" in self._recorder.facts.backend or any("/torch/" in frame[0] for frame in self._stack[-3:])
        if not may_wait:
            self._pending = {}
        elif still_seconds >= self._next_dump and not (self._recorder.is_capturing or self._recorder.facts.failure):
            self._next_dump = still_seconds + min(still_seconds, self._timeout / 4)
            with suppress(Exception):  # the stack alone still says much
                calls = flight_recorder.pending_calls(groups.members())[:16]
                issued = flight_recorder.stack_of_oldest_pending() if calls else []
                self._pending = {"pending": calls, "issued_at": _frames(issued)}

    def _use_store(self, connection: NodeConnection, address: str | None) -> None:
        """The monitors of several nodes meet through the job's own store: rank 0 posts an address, and others read."""
        with suppress(Exception):
            if dist.is_initialized():
                store = torch_compat.default_store.value()
                if address:
                    store.set(_STORE_KEY, address)
                elif store.check([_STORE_KEY]):
                    connection.send("address", address=store.get(_STORE_KEY).decode())


def _drain(queue: deque[T]) -> list[T]:
    return [queue.popleft() for _ in range(len(queue))]


def _frames(summaries: list[traceback.FrameSummary]) -> list[StackFrame]:
    return [(frame.filename, frame.lineno or 0, frame.name) for frame in summaries]


def _ending(error: BaseException | None) -> dict[str, Any]:
    if error is None:
        return {"how": "finished", "message": "", "frames": []}
    is_exit = isinstance(error, SystemExit)
    message = f"sys.exit({error.code!r})" if isinstance(error, SystemExit) else f"{type(error).__name__}: {error}"
    return {
        "how": "exited" if is_exit else "raised",
        "message": message.removesuffix(": ")[:2000],
        "frames": _frames(traceback.extract_tb(error.__traceback__))[-64:],
    }
