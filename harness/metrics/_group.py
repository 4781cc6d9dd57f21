"""What both reductions need from a process group."""

from collections.abc import Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

_OPS = {"sum": "sum", "mean": "mean", "avg": "mean", "min": "min", "max": "max"}


def op_name(op: object, argument: str = "op") -> str:
    """`sum`, `mean`, `min` or `max`, from a name in any case or a `ReduceOp`."""
    name = str(getattr(op, "name", op)).lower()
    if name not in _OPS:
        raise ValueError(f"{argument} must be one of {', '.join(_OPS)}, not {op!r}")
    return _OPS[name]


def exists() -> bool:
    return dist.is_available() and dist.is_initialized()


def members(group: dist.ProcessGroup | None) -> tuple[int, ...]:
    """The group's global ranks, in the group's order."""
    if dist.get_rank(group) < 0:
        raise ValueError(f"Rank {dist.get_rank()} is not in this group. Only its members can reduce over it.")
    return tuple(range(dist.get_world_size()) if group is None else dist.get_process_group_ranks(group))


def exchange(message: T, group: dist.ProcessGroup | None) -> dict[int, T]:
    """Every member's message, by global rank. Unlike a tensor collective, it is safe when they differ in size."""
    ranks = members(group)
    messages: list[Any] = [None] * len(ranks)
    with torch.inference_mode(False):  # gloo's threads cannot write to inference tensors
        dist.all_gather_object(messages, message, group)
    return dict(zip(ranks, messages, strict=True))


def device_for(group: dist.ProcessGroup | None) -> torch.device:
    """A device that the group can reduce on, and the same kind on every rank."""
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    return torch.device("cpu" if "cpu" in kinds else kinds[0])


def who_has_what(by_rank: dict[int, str]) -> str:
    """Such as `rank 0: sum; ranks 1, 2: max`."""
    return "; ".join(
        f"{name_ranks(rank for rank in by_rank if by_rank[rank] == text)}: {text}"
        for text in dict.fromkeys(by_rank.values())
    )


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = [str(rank) for rank in ranks]
    return f"{'rank' if len(numbers) == 1 else 'ranks'} {', '.join(numbers)}"
