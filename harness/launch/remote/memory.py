"""Tells a process that the kernel killed for lack of memory from one that somebody killed."""

import re
from contextlib import suppress
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def out_of_memory_kills() -> int:
    """So far, in this process's control group: its container, or its Slurm step. 0 where that cannot be read."""
    for file in _counters():
        with suppress(OSError):
            if match := re.search(r"^oom_kill (\d+)", file.read_text(), re.MULTILINE):
                return int(match[1])
    return 0


def _counters() -> list[Path]:
    """Versions 1 and 2. A container may see its own group at the root, whatever path it is told."""
    try:
        groups = re.findall(r"^\d+:(memory|):/(.*)$", Path("/proc/self/cgroup").read_text(), re.MULTILINE)
    except OSError:
        return []
    return [
        _CGROUPS / controller / folder / ("memory.oom_control" if controller else "memory.events")
        for controller, path in groups
        for folder in (path, "")
    ]
