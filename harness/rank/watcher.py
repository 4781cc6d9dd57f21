"""A thread that says where the rank is when asked, and ends it when the harness has gone."""

import os
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress

import psutil

from harness import thread_stacks
from harness.evidence.assignment import Assignment
from harness.evidence.position import innermost
from harness.evidence.run import Snapshot
from harness.rank import flight_recorder
from harness.rank.event_sender import EventSender
from harness.rank.groups import Groups

# Calls that wait for other ranks and leave no entry in the flight recorder.
_UNRECORDED = {
    *("send", "recv", "send_object_list", "recv_object_list", "wait"),
    *("init_process_group", "new_group", "monitored_barrier"),
}
_COMPILERS = ("/torch/_inductor/", "/torch/_dynamo/convert_frame", "/torch/utils/cpp_extension", "-packages/triton/")
_BUSY_CPU_SECONDS = 0.05
_MOST_COMPILING_SNAPSHOTS = 7200  # at two a second, an hour


class Watcher(threading.Thread):
    def __init__(
        self,
        assignment: Assignment,
        sender: EventSender,
        groups: Groups,
        activity: Callable[[], int],
        training_thread: Callable[[], int | None],
    ) -> None:
        super().__init__(name="harness-watcher", daemon=True)
        self._assignment, self._sender, self._groups, self._activity = assignment, sender, groups, activity
        self._main, self._training_thread = threading.get_ident(), training_thread
        self._progress = -1
        self._cpu_seconds, self._compiling_snapshots = 0.0, 0

    def run(self) -> None:
        while True:
            self._sender.wait_for_question()
            self._sender.send(self._snapshot())

    def _snapshot(self) -> Snapshot:
        """Returns where the rank is, and whether it may be waiting for other ranks.

        It may be if it has made no progress since the last snapshot and the flight recorder shows an unfinished
        collective, or if it is in a call that waits without being recorded, such as recv.
        """
        stacks = thread_stacks.of_other_threads()
        stack = stacks.get(self._training_thread() or self._main, stacks[self._main])
        frames = [traceback.FrameSummary(*frame) for frame in stack]
        position = self._assignment.locator.locate(frames)
        progress = self._activity() + self._groups.collectives() + self._compiler_progress(frames)
        stalled, self._progress = progress == self._progress, progress
        # CUDA calls return at once, so there a rank waits wherever it next reads a value.
        in_torch = "/torch/" in innermost(frames).filename or self._assignment.job_env.device == "cuda"
        pending = (
            flight_recorder.pending(self._groups.members) if stalled and (in_torch or position.in_collective) else []
        )
        if pending and (issued_at := flight_recorder.stack_of_oldest_pending()):
            issued = self._assignment.locator.locate(issued_at)
            position = issued if issued.location else position  # a backward pass issues from a thread of its own
        return Snapshot(
            progress=progress,
            cpu_seconds=time.process_time() - time.thread_time(),
            position=position,
            can_wait=bool(pending) or position.activity in _UNRECORDED,
            pending=pending,
            transports=self._groups.transports(),
        )

    def _compiler_progress(self, frames: Sequence[traceback.FrameSummary]) -> int:
        """Returns a count that grows while the rank is inside a compiler that uses the CPU, as when it waits for g++.

        A compiler that waits for a stale lock uses none, so that is still a hang.
        """
        if any(part in frame.filename for frame in frames for part in _COMPILERS):
            seconds, rank = time.process_time() - time.thread_time() + sum(os.times()[2:4]), psutil.Process()
            for child in rank.children(recursive=True):
                with suppress(psutil.Error):
                    seconds += sum(child.cpu_times()[:4])
            self._compiling_snapshots += seconds - self._cpu_seconds > _BUSY_CPU_SECONDS
            self._cpu_seconds = seconds
        return min(self._compiling_snapshots, _MOST_COMPILING_SNAPSHOTS)
