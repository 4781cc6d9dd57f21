"""Refuses tensors that will not fit, before the system kills a rank for them."""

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
    if context.device.type == "cuda":
        ranks, room, place = 1, torch.cuda.mem_get_info(context.device)[0], "the GPU"
    else:
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE", context.world_size))
        room, place = min([psutil.virtual_memory().available, *_container_limits()]), "this machine"
    needed = largest_buffer * copies * ranks
    if needed > room:
        raise Unverified(
            "not_enough_memory",
            f"tensors of {wording.size(largest_buffer)} on {wording.count(ranks, 'rank')} need about "
            f"{wording.size(needed)} of memory, and {place} has {wording.size(room)} free",
            "Give this check smaller `sizes`, or run fewer ranks on a node.",
        )


def _container_limits() -> Iterator[int]:
    for path in _CONTAINER_LIMITS:
        try:
            yield int(path.read_text())
        except (OSError, ValueError):  # no such control group, or "max"
            continue
