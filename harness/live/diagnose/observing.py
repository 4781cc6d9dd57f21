"""Looks at each rank for a few seconds, without pausing it."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from harness.errors import Unverified
from harness.evidence.nvml import is_gpu_memory_idle
from harness.evidence.position import Position
from harness.evidence.record import Record
from harness.evidence.run import Pending
from harness.live import stacks, usage
from harness.live.diagnose import traces
from harness.live.diagnose.processes import RankProcess, RunningJob
from harness.thread_stacks import StackFrame

_PAUSE_SECONDS = 0.07


class Sighting(Record):
    """What was seen of one rank. Its verdict keeps it, so that the nodes' results can be judged together."""

    pid: int = 0  # 0 if the rank has exited
    cwd: str = "/"
    seconds: float = 0
    position: Position = Position()
    has_moved: bool = False  # its stack changed
    was_training: bool = False  # some look caught it in a pass, a step, a loader or a collective
    has_woken: bool = False  # it ran at all, if only between two looks
    work: str = ""
    may_wait: bool = False
    may_wait_for_gpu: bool = False  # for its own GPU's work, and not for another rank
    is_stopped: bool = False
    pending: list[Pending] = []
    last_collectives: dict[str, int] = {}  # by group, if it left a dump
    nccl_says: str = ""
    unread: tuple[str, str, str | None] | None = None  # the reason, message and hint, if its stack could not be read


def observe(job: RunningJob, seconds: float) -> dict[int, Sighting]:
    children, pids = usage.children_by_parent(), {process.pid for process in job.processes}
    with ThreadPoolExecutor(len(job.processes) + 2) as pool:
        nccl = pool.submit(traces.ask_nccl, job.processes, min(seconds, 10))
        on_gpus = any(process.is_on_gpu for process in job.processes)
        gpus_idle = pool.submit(_are_gpus_idle, seconds) if on_gpus else None
        looks = {
            one.rank: pool.submit(_look_at, one, list(usage.family(one.pid, children, pids)), seconds)
            for one in job.processes
        }
    sightings = {rank: look.result() for rank, look in looks.items()}
    sightings[job.processes[0].rank].nccl_says = nccl.result()
    for process in job.processes:
        if process.is_on_gpu and gpus_idle and not gpus_idle.result():
            sightings[process.rank].may_wait_for_gpu = sightings[process.rank].may_wait
    exited = (rank for rank in range(job.world_size) if job.is_all_here and rank not in sightings)
    return dict(sorted((sightings | {rank: Sighting(seconds=seconds) for rank in exited}).items()))


def _are_gpus_idle(seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while (is_idle := is_gpu_memory_idle()) and time.monotonic() < deadline:
        time.sleep(_PAUSE_SECONDS)
    return is_idle


def _look_at(process: RankProcess, pids: list[int], seconds: float) -> Sighting:
    sighting = Sighting(pid=process.pid, cwd=process.cwd, seconds=seconds)
    before = usage.measure(time.monotonic(), pids, 0)
    seen: Counter[tuple[StackFrame, ...]] = Counter()
    while True:
        try:
            seen[tuple(stacks.read_stack(process.pid))] += 1
        except Unverified as error:  # a read may also fail because the stack changed under it
            sighting.unread = (error.reason, error.message, error.hint)
            if error.reason == "no_permission":
                return sighting
        if time.monotonic() - before.at >= seconds and (seen.total() > 1 or sighting.unread):
            break
        time.sleep(_PAUSE_SECONDS)
    if seen.total() < 2:
        return sighting
    stack = seen.most_common(1)[0][0]
    sighting.unread, sighting.position, sighting.has_moved = None, stacks.locate(stack, process.cwd), len(seen) > 1
    now = usage.measure(time.monotonic(), pids, 0)
    sighting.was_training = any(stacks.locate(one, process.cwd).activity for one in seen)
    # Under NCCL a rank waits on whichever line next reads a value, and keeps a core busy meanwhile.
    is_busy = usage.work_between(before, now, may_wait=True, may_spin=False) == usage.COMPUTING
    is_still = not (sighting.has_moved or stacks.is_compiling(stack))
    spins = process.is_on_gpu and is_still and is_busy
    sighting.may_wait = is_still and (spins or stacks.may_wait(stack))
    sighting.has_woken = not spins and now.thread_cpu > before.thread_cpu
    sighting.work = usage.work_between(before, now, may_wait=sighting.may_wait, may_spin=spins)
    with suppress(OSError):
        sighting.is_stopped = usage.stat_fields(Path(f"/proc/{process.pid}"))[0] in "Tt"
    if dump := traces.read_dump(process):
        sighting.pending, sighting.last_collectives = dump
    return sighting
