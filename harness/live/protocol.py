"""What a rank tells its node's monitor. Like all code in a monitored job, it needs only the standard library."""

import functools
import os
import re
import socket
import struct
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from harness.thread_stacks import StackFrame

ADDRESS_VARIABLE = "HARNESS_MONITOR"  # the name of the monitor's socket
TIMEOUT_VARIABLE = "HARNESS_MONITOR_TIMEOUT"
# A rank sets it. Its children inherit it, and so know that their RANK is their parent's.
CLAIMED_VARIABLE = "HARNESS_MONITOR_CLAIMED"
REPORT_SECONDS = 0.5
LAST_CALL_BYTES = 2048
ABORTED = 0  # a byte from the watcher to its parent; any other is the number of a signal that it got

_OWN_CODE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = re.compile(r".*/lib(64)?/python3\.\d+t?/(?!(site|dist)-packages/)")
_NOT_THE_USERS = re.compile(r"^<|/(site|dist)-packages/|/torchinductor_")


@dataclass
class Hello:
    rank: int
    world_size: int
    in_group: bool  # it has called init_process_group; before that, only its variables say that it is a rank
    host: str = ""
    cwd: str = "/"
    master_addr: str = ""
    master_port: str = ""
    restart: str = ""  # torchrun's count
    is_whole_job_local: bool = False
    last_call_fd: int = -1


@dataclass
class Facts:
    """What seldom changes."""

    thread: int = 0  # the system's id of the thread that trains
    reporter_thread: int = 0
    backend: str = ""  # empty until the rank has joined a process group
    device: str = "cpu"
    gpu_uuid: str | None = None
    peak_flops: float | None = None
    torch: str = ""
    model: str = ""  # equal on the ranks of one DDP group, or else on those that train equally many tensors
    times_waits: bool = False  # its waiting for other ranks can be told from its own work
    failure: str = ""  # why the hooks have switched themselves off


@dataclass
class Checksums:
    """Of a part of the weights, as a backward pass began."""

    step: int  # the steps before that pass
    collectives: int  # issued so far; ranks are compared only if this shows that they were at one point of the script
    ddp_group: str | None  # ranks of one group must agree
    rotation: int  # this many records cover all of the weights
    names: list[str]
    sums: list[int]


@dataclass
class NotFinite:
    """Since `step`, no step of the rank has had only finite losses and gradients."""

    step: int
    what: str  # "loss" or "gradient"
    location: str | None
    losses_in_a_row: int = 0
    weight: str | None = None  # in which a NaN has been seen since


@dataclass
class Report:
    """What has happened since the last one. The nested records travel as their fields."""

    progress: int  # grows with every batch, pass, step and collective
    steps: int
    # For each step: its number, seconds, seconds of the rank's own work, seconds waiting for a core, and samples.
    timings: list[tuple[int, float, float, float, int]] = field(default_factory=list)
    # How often the rank was found at work in each "phase\nfunction\nfile:line", and as "" how often waiting.
    profile: dict[str, int] = field(default_factory=dict)
    checksums: list[dict[str, Any]] = field(default_factory=list)
    not_finite: dict[str, Any] | None = None
    losses: int = 0  # that have been examined
    gpu_bytes: int = 0
    host_bytes: int = 0  # the monitor adds it
    facts: dict[str, Any] | None = None


@functools.cache
def is_users(filename: str) -> bool:
    """As `position.is_users`, but for a job whose Python may be another one than the harness's."""
    return not (is_own(filename) or _NOT_THE_USERS.search(portable(filename)))


def is_own(filename: str) -> bool:
    return filename.startswith(_OWN_CODE)


def portable(filename: str) -> str:
    """'/usr/lib/python3.11/queue.py' becomes '<python>/queue.py', which no Python takes for the user's."""
    return _STANDARD_LIBRARY.sub("<python>/", filename, 1)


def with_autograd_thread(own: list[StackFrame], others: Iterable[list[StackFrame]]) -> list[StackFrame]:
    """On a GPU, a backward pass runs its hooks and its compiler in a thread of torch's, while the caller only waits.

    That thread's stack, which unlike a Python thread's does not begin in `threading`, continues the caller's.
    """
    if not (own and own[-1][0].endswith("/torch/autograd/graph.py")):
        return own
    return own + next((stack for stack in others if stack and not stack[0][0].endswith("/threading.py")), [])


def peer_process(connected: socket.socket) -> int | None:
    """The process at the other end of a local socket, unless it is another user's."""
    pid, uid, _ = struct.unpack("iII", connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return int(pid) if uid == os.geteuid() else None
