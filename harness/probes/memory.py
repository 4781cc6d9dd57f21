"""Keeps a probe's tensors within the memory that there is, so that the system does not kill a rank for them."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from harness import wording
from harness.errors import Unverified
from harness.rank.context import Context

_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def require_room(context: Context, largest_buffer: int, copies: int) -> None:
    """`copies` counts the buffers that one rank holds at once, the backend's own among them."""
    ranks = ranks_on_device(context)
    if context.device.type == "cuda":
        # Where ranks share it, another may have taken its part already.
        room, place = torch.cuda.mem_get_info(context.device)[ranks > 1], "the GPU"
    else:
        room, place = min([psutil.virtual_memory().available, *_container_limits()]), "this machine"
    needed = largest_buffer * copies * ranks
    if needed > room:
        raise Unverified(
            "not_enough_memory",
            f"tensors of {wording.size(largest_buffer)} on {wording.count(ranks, 'rank')} need about "
            f"{wording.size(needed)} of memory, and {place} has {wording.size(room)} free",
            "Give this check smaller `sizes` (or `size` and `memory`), or run fewer ranks on a node.",
        )


def ranks_on_device(context: Context) -> int:
    """The most that share one. All ranks of a node share its CPU."""
    devices = torch.cuda.device_count() if context.device.type == "cuda" else 1
    return math.ceil(int(os.environ.get("LOCAL_WORLD_SIZE", context.world_size)) / devices)


def _container_limits() -> Iterator[int]:
    for path in _CONTAINER_LIMITS:
        try:
            yield int(path.read_text())
        except (OSError, ValueError):  # no such control group, or "max"
            continue
