"""The rank's process groups, read from torch's own table. A group that is kept would outlive its destruction."""

import zlib
from contextlib import suppress
from typing import Any

import torch

from harness import torch_compat

_DEVICES = (torch.device("cuda"), torch.device("cpu"))


def members() -> dict[str, list[int]]:
    return {group.group_name: sorted(ranks) for group, ranks in _table().items() if hasattr(group, "group_name")}


def key_of(group: Any) -> str:
    """The same text on all ranks of the group."""
    ranks = sorted(_table().get(group, ()))
    return f"{len(ranks)} {zlib.crc32(repr(ranks).encode())}"


def collectives(group: Any) -> int:
    """How many the rank has issued on this group, or 0 for a backend that does not count."""
    count = 0
    for device in _DEVICES:
        with suppress(RuntimeError, AttributeError):
            count += torch_compat.sequence_number.of(torch_compat.backend_of_group.of(group)(device))()
    return count


def all_collectives() -> int:
    return sum(map(collectives, _table()))


def _table() -> dict[Any, Any]:
    return dict(torch_compat.world.value.pg_group_ranks)
