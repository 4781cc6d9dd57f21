"""The cores and memory that this process may use: the machine's, or those of its container or Slurm step."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_GROUPS = Path("/proc/self/cgroup")


def cores() -> float:
    visible = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    quotas = _numbers_in("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"], ["cpu.max"])
    return min([visible, *(quota / period for quota, period in quotas)])


def free_memory() -> int:
    limits = _numbers_in("memory", ["memory.limit_in_bytes", "memory.usage_in_bytes"], ["memory.max", "memory.current"])
    return min([psutil.virtual_memory().available, *(limit - used for limit, used in limits)])


def out_of_memory_kills() -> int:
    """How many of the group's processes the kernel has killed for lack of memory. 0 where that cannot be read."""
    for text in _read("memory", ["memory.oom_control"], ["memory.events"]):
        if match := re.search(r"^oom_kill (\d+)", text, re.MULTILINE):
            return int(match[1])
    return 0


def _numbers_in(controller: str, version_1: list[str], version_2: list[str]) -> Iterator[list[int]]:
    """Without a limit, the files say `max` or -1."""
    for words in map(str.split, _read(controller, version_1, version_2)):
        if all(word.isdigit() for word in words):
            yield list(map(int, words))


def _read(controller: str, version_1: list[str], version_2: list[str]) -> Iterator[str]:
    """These files of this process's control group, then of each group above it. A container sees its own at the top."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError):
                names = version_1 if controllers else version_2
                yield " ".join((_CGROUPS / controllers / folder / name).read_text() for name in names)
