"""The monitor's side of one rank on its own node. It turns what the rank and the system say into events."""

import ctypes
import fcntl
import os
import struct
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.errors import Unverified
from harness.evidence.machine import host_name
from harness.evidence.position import Position
from harness.launch.remote.connection import NodeConnection
from harness.live import protocol, stacks, usage
from harness.live.protocol import Facts, Hello
from harness.thread_stacks import StackFrame

Event = tuple[str, dict[str, Any]]  # a kind, and fields that can travel as JSON

_SILENT_SECONDS = 3
_AVERAGED_SECONDS = 10  # at most, so that a helper's short burst is not taken for work
_EXITING = 0x4  # PF_EXITING
_LIBC, _PIDFD_OPEN = ctypes.CDLL(None), 434
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 0x8  # from Linux 6.15


class LocalRank:
    def __init__(self, connection: NodeConnection, pid: int, now: float) -> None:
        self.connection, self.pid = connection, pid
        self.hello: Hello | None = None
        self.facts = Facts()
        self.is_watched = False  # it has a place in the present attempt
        self.is_of_other_job = False
        self._progress, self._progress_at, self._heard_at = -1, now, now
        self._usages: deque[tuple[usage.Usage, int]] = deque()  # with the stack's moves by then
        self._moves, self._may_wait, self._was_spied = 0, False, False
        self._on_network = False
        self._last_call = -1
        self._pidfd: int = _LIBC.syscall(_PIDFD_OPEN, pid, 0)  # conda's builds of Python lack os.pidfd_open

    def receive(self, now: float) -> Iterator[Event]:
        while frame := self.connection.receive():
            fields, self._heard_at, self._was_spied = frame.fields, now, False
            if frame.kind == "hello":
                self.hello = replace(Hello(**fields), host=host_name())
                if self._last_call < 0:
                    with suppress(OSError):
                        self._last_call = os.open(f"/proc/{self.pid}/fd/{self.hello.last_call_fd}", os.O_RDONLY)
                fields = vars(self.hello)
            elif frame.kind == "report":
                self.facts = Facts(**fields["facts"]) if fields["facts"] else self.facts
                fields["host_bytes"] = self._own_memory()
                if fields["progress"] != self._progress:
                    self._progress, self._progress_at, self._may_wait = fields["progress"], now, False
                    self._usages.clear()
            elif frame.kind == "stack":
                self._moves = fields["moves"]
                fields = self._snapshot(fields["frames"], fields.get("pending", []), fields.get("issued_at", []))
            elif frame.kind == "ended":
                fields["position"] = self._locate(fields.pop("frames")).model_dump()
            yield frame.kind, fields

    def is_stalled(self, now: float) -> bool:
        return now - self._progress_at > 1.5 * protocol.REPORT_SECONDS

    def examine(
        self, now: float, timeout: float, children: Mapping[int, list[int]], ranks: Collection[int]
    ) -> Iterator[Event]:
        """For a rank that makes no progress."""
        pids = list(usage.family(self.pid, children, ranks))
        self._usages.append((usage.measure(now, pids, self.facts.thread, self.facts.reporter_thread), self._moves))
        while len(self._usages) > 2 and now - self._usages[1][0].at >= min(_AVERAGED_SECONDS, timeout / 4):
            self._usages.popleft()
        is_silent = now - self._heard_at > min(_SILENT_SECONDS, timeout / 2)
        if is_silent and not self._was_spied:  # it is stopped, or compiled code keeps Python's lock
            self._was_spied = True
            with suppress(Unverified):
                yield "stack", self._snapshot(stacks.read_stack(self.pid), [], [])
        if len(self._usages) > 1:
            (before, moves), (latest, _) = self._usages[0], self._usages[-1]
            may_wait = self._may_wait and moves == self._moves
            is_on_gpu = "nccl" in self.facts.backend or self.facts.device != "cpu"
            work = usage.work_between(
                before, latest, may_wait=may_wait, may_spin=may_wait and is_on_gpu, on_network=self._on_network
            )
            yield "usage", {"work": work, "is_silent": is_silent}

    def departure(self) -> Event:
        """Once the connection has closed. A process that closed it and runs on is merely out of sight."""
        is_gone, code = self._fate()
        last_call = b""
        with suppress(OSError):
            last_call = os.pread(self._last_call, protocol.LAST_CALL_BYTES, 0)
        for descriptor in (self._last_call, self._pidfd):
            with suppress(OSError):
                os.close(descriptor)
        steps, activity, place, *_ = [*os.fsdecode(last_call.partition(b"\0")[0]).split("\n"), "", ""]
        file, _, line = place.rpartition(":")
        position = self._locate([(file, int(line), "the last call")] if line.isdigit() else [])
        position.activity, position.in_collective = activity or None, activity not in ("", "backward")
        fields = {"code": code, "steps": int(steps) if steps.isdigit() else 0, "position": position.model_dump()}
        return ("exited", fields) if is_gone else ("unseen", {})

    def _fate(self) -> tuple[bool, int | None]:
        """The launcher is the rank's parent, so the exit code can be read only until that has collected it."""
        with suppress(OSError, IndexError):
            fields = usage.stat_fields(Path(f"/proc/{self.pid}"))
            if fields[0] not in "ZX" and not int(fields[6]) & _EXITING:
                return False, None
            return True, os.waitstatus_to_exitcode(int(fields[49]))
        with suppress(OSError, ValueError):
            info = fcntl.ioctl(self._pidfd, _PIDFD_GET_INFO, struct.pack("Q56x", _PIDFD_INFO_EXIT))
            mask, status = struct.unpack("Q52xi", info)
            if mask & _PIDFD_INFO_EXIT:
                return True, os.waitstatus_to_exitcode(status)
        return True, None

    def _snapshot(self, frames: list[StackFrame], pending: list[Any], issued_at: list[StackFrame]) -> dict[str, Any]:
        position = self._locate(frames)
        if pending and (issued := self._locate(issued_at)).location:
            position = issued  # an NCCL call returns at once, so the rank itself stands on a later line
        self._may_wait = (bool(pending) or stacks.may_wait(frames)) and not stacks.is_compiling(frames)
        self._on_network = stacks.is_on_network(frames)
        return {"position": position.model_dump(), "can_wait": self._may_wait, "pending": pending}

    def _locate(self, frames: list[StackFrame]) -> Position:
        return stacks.locate(frames, self._cwd)

    @property
    def _cwd(self) -> str:
        return self.hello.cwd if self.hello else "/"

    def _own_memory(self) -> int:
        """Without mapped files, since reading a mapped dataset is no leak."""
        with suppress(OSError, ValueError):
            _, resident, shared, *_ = map(int, Path(f"/proc/{self.pid}/statm").read_text().split())
            return (resident - shared) * os.sysconf("SC_PAGE_SIZE")
        return 0
