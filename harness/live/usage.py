"""Tells from the system's counters whether a rank that takes no step is still at work."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

COMPUTING, MOVING_DATA = "computing", "reading or writing"

# Shares of a core, and bytes a second. Helpers need more, since loggers and heartbeats go on beside a hang.
_THREAD_CPU, _HELPERS_CPU = 0.01, 0.1
_THREAD_BYTES, _HELPERS_BYTES = 16 << 10, 256 << 10


@dataclass(frozen=True)
class Usage:
    """So far. The helpers are the rank's other threads and its child processes."""

    at: float
    thread_cpu: float
    thread_bytes: int
    helpers_cpu: float
    helpers_bytes: int


def work_between(before: Usage, now: Usage, *, may_wait: bool, may_spin: bool, on_network: bool = False) -> str:
    """Returns what the rank has been doing, or an empty text if it was idle.

    It is at work if its training thread reads, writes or computes. Its helpers count too, as when it waits for a
    compiler or a loader's worker, unless it may be waiting for other ranks. `may_spin` says that it waits on a GPU,
    where waiting keeps a core busy. So a rank that writes a checkpoint is at work, and one that sleeps is not.

    The system does not count the bytes of `send` and `recv`. So a thread that is `on_network`, in such a call, moves
    data if it has run at all.
    """
    seconds = max(now.at - before.at, 0.1)
    if on_network and now.thread_cpu > before.thread_cpu:
        return MOVING_DATA
    if now.thread_bytes - before.thread_bytes > _THREAD_BYTES * seconds:
        return MOVING_DATA
    if not may_wait and now.helpers_bytes - before.helpers_bytes > _HELPERS_BYTES * seconds:
        return MOVING_DATA
    if not may_spin and now.thread_cpu - before.thread_cpu > _THREAD_CPU * seconds:
        return COMPUTING
    return COMPUTING if not may_wait and now.helpers_cpu - before.helpers_cpu > _HELPERS_CPU * seconds else ""


def children_by_parent() -> dict[int, list[int]]:
    children = defaultdict(list)
    for process in psutil.process_iter(["ppid"]):
        children[process.info["ppid"]].append(process.pid)
    return children


def family(pid: int, children: Mapping[int, list[int]], leaving_out: Collection[int] = ()) -> Iterator[int]:
    """The process and its descendants, parents first."""
    yield pid
    for child in children.get(pid, ()):
        if child not in leaving_out and child != pid:
            yield from family(child, children, leaving_out)


def measure(at: float, pids: list[int], thread: int, ignored_thread: int = 0) -> Usage:
    """`pids` are the rank and its helpers. Without a `thread`, the rank's first one trains."""
    cpu, moved = 0.0, 0
    for pid in pids:
        with suppress(psutil.Error):
            cpu += sum(psutil.Process(pid).cpu_times()[:4])
        moved += _bytes(Path(f"/proc/{pid}"))
    tasks = Path(f"/proc/{pids[0]}/task")
    own = tasks / str(thread if thread and (tasks / str(thread)).exists() else pids[0])
    own_cpu, own_bytes = _cpu(own), _bytes(own)
    return Usage(at, own_cpu, own_bytes, cpu - own_cpu - _cpu(tasks / str(ignored_thread)), moved - own_bytes)


def stat_fields(folder: Path) -> list[str]:
    """Of /proc/PID/stat, from its third field on. The second is a name, and may hold spaces."""
    return (folder / "stat").read_text(errors="replace").rpartition(")")[2].split()


def _cpu(task: Path) -> float:
    with suppress(OSError, IndexError):
        if nanoseconds := int((task / "schedstat").read_text().split()[0]):
            return nanoseconds / 1e9
    with suppress(OSError, IndexError):
        return sum(map(int, stat_fields(task)[11:13])) / 100
    return 0.0


def _bytes(folder: Path) -> int:
    with suppress(OSError, ValueError):
        return sum(int(line.partition(":")[2]) for line in (folder / "io").read_text().splitlines()[:2])
    return 0
