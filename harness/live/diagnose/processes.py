"""Finds the ranks of a job that is running, from what the system says of its processes."""

import os
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from harness import wording
from harness.errors import UsageError
from harness.live import stacks, usage

_BACKEND_THREADS = ("pt_gloo", "gloo_tcp", "pt_nccl")
_RANK_VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_SIZE_VARIABLES = ("WORLD_SIZE", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


@dataclass
class RankProcess:
    pid: int
    variables: dict[str, str] = field(repr=False)  # they hold secrets, and never reach the results
    cwd: str
    started: float
    threads: set[str]
    rank: int = -1

    @property
    def is_in_group(self) -> bool:
        return any(name.startswith(_BACKEND_THREADS) for name in self.threads)

    @property
    def is_on_gpu(self) -> bool:
        return any(name.startswith(("pt_nccl", "cuda-EvtHandlr")) for name in self.threads)

    def number(self, name: str) -> int | None:
        text = self.variables.get(name, "")
        return int(text) if text.isascii() and text.isdigit() else None


@dataclass
class RunningJob:
    processes: list[RankProcess]
    world_size: int
    key: str  # equal on all of its nodes
    is_all_here: bool  # a rank without a process has exited, and is not on another node
    is_numbered_by_age: bool


def find_job(launcher: int | None) -> RunningJob:
    """Raises UsageError, or Unverified if this user may not read the processes."""
    children = usage.children_by_parent()
    parents = {child: parent for parent, own in children.items() for child in own}
    if launcher is not None and launcher not in parents:
        raise UsageError(f"there is no process {launcher}. Give the PID of the job's launcher, such as torchrun.")
    pids = list(usage.family(launcher, children)) if launcher else [pid for pid in parents if _is_own(pid)]
    found, refused = {}, []
    for pid in pids:
        try:
            if pid != os.getpid() and (process := _with_torch(pid)):
                found[pid] = process
        except (PermissionError, psutil.AccessDenied):
            refused.append(pid)
        except (OSError, psutil.Error):
            pass  # it has just ended
    ranks = [one for one in found.values() if _is_rank(one, found, parents)]
    if not ranks and launcher and refused:
        raise stacks.no_permission(refused[0])
    if not ranks:
        where = f"process {launcher} has started no rank" if launcher else "this user runs no rank"
        raise UsageError(f"{where} of a PyTorch job here. Run this on the job's node, and inside its container.")
    jobs = _by_job(ranks, parents)
    if len(jobs) > 1:
        choices = wording.listing(sorted(_launcher_of(job, parents) for job in jobs), 12)
        raise UsageError(f"several jobs are running. Give the PID of one's launcher: {choices}.")
    job = _numbered(ranks)
    if len(ranks) == 1 < job.world_size and ranks[0].pid == launcher and "LOCAL_RANK" in ranks[0].variables:
        raise UsageError(f"process {launcher} is one rank of a job. Give the PID of its launcher, {parents[launcher]}.")
    return job


def _is_own(pid: int) -> bool:
    """Under sudo, the job is that of the user who called it."""
    with suppress(OSError):
        return str(os.stat(f"/proc/{pid}").st_uid) in (str(os.geteuid()), os.environ.get("SUDO_UID"))
    return False


def _with_torch(pid: int) -> RankProcess | None:
    if b"libtorch_python" not in Path(f"/proc/{pid}/maps").read_bytes():
        return None
    threads = set()
    for name in Path(f"/proc/{pid}/task").glob("*/comm"):
        with suppress(OSError):
            threads.add(name.read_text(errors="replace").strip())
    process = psutil.Process(pid)
    return RankProcess(pid, process.environ(), process.cwd(), process.create_time(), threads)


def _is_rank(process: RankProcess, found: Mapping[int, RankProcess], parents: Mapping[int, int]) -> bool:
    """A rank runs a backend's threads, or has yet to join and got its variables from a launcher.

    A loader's worker has its rank's variables too, but so has its parent.
    """
    if process.is_in_group:
        return True
    own = [process.variables.get(name) for name in ("LOCAL_RANK", "RANK")]
    if own[0] is None or any(one.is_in_group and process.pid in _ancestors(pid, parents) for pid, one in found.items()):
        return False
    above = (found[pid] for pid in _ancestors(process.pid, parents) if pid in found)
    return not any([one.variables.get(name) for name in ("LOCAL_RANK", "RANK")] == own for one in above)


def _ancestors(pid: int, parents: Mapping[int, int]) -> list[int]:
    found: list[int] = []
    while (pid := parents.get(pid, 0)) and pid not in found:
        found.append(pid)
    return found


def _key(process: RankProcess) -> str:
    names = ("MASTER_ADDR", "MASTER_PORT") if "MASTER_PORT" in process.variables else ("SLURM_JOB_ID", "SLURM_STEP_ID")
    return ":".join(filter(None, map(process.variables.get, names)))


def _by_job(ranks: list[RankProcess], parents: Mapping[int, int]) -> list[list[RankProcess]]:
    """Ranks of one job have one address or else one parent. Under Lightning, rank 0 is the others' parent."""
    keys = {one.pid: _key(one) or f"of {parents.get(one.pid)}" for one in ranks}
    for one in ranks:
        if (parent := parents.get(one.pid, 0)) in keys:
            keys[parent] = keys[one.pid]
    jobs = defaultdict(list)
    for one in ranks:
        jobs[keys[one.pid]].append(one)
    return list(jobs.values())


def _launcher_of(job: list[RankProcess], parents: Mapping[int, int]) -> int:
    lines = [[one.pid, *_ancestors(one.pid, parents)] for one in job]
    return next((pid for pid in lines[0][len(job) == 1 :] if all(pid in line for line in lines)), job[0].pid)


def _numbered(ranks: list[RankProcess]) -> RunningJob:
    """The system shows only the variables that a process started with.

    mp.spawn and Lightning set the rank later, but start a node's ranks in order, so there the oldest comes first.
    """
    ranks.sort(key=lambda one: (one.started, one.pid))
    size = next((size for name in _SIZE_VARIABLES for one in ranks if (size := one.number(name))), 0)
    given = ([one.number(name) for one in ranks] for name in _RANK_VARIABLES)
    numbers = next((own for own in given if None not in own and len(set(own)) == len(own)), None)
    node = max(one.number("NODE_RANK") or one.number("SLURM_NODEID") or 0 for one in ranks)
    for index, one in enumerate(ranks):
        local = one.number("LOCAL_RANK")
        one.rank = (numbers[index] or 0) if numbers else node * len(ranks) + (index if local is None else local)
    size = max(size, *(one.rank + 1 for one in ranks))
    is_all_here = len(ranks) == size or ranks[-1].number("LOCAL_WORLD_SIZE") == size
    is_by_age = not numbers and all("LOCAL_RANK" not in one.variables for one in ranks)
    return RunningJob(sorted(ranks, key=lambda one: one.rank), size, _key(ranks[-1]), is_all_here, is_by_age)
