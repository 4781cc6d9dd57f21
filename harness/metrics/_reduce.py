"""One value, reduced across ranks."""

import math
import numbers
from dataclasses import dataclass
from typing import overload

import torch
import torch.distributed as dist

from harness.metrics import _group


@dataclass(frozen=True)
class _Offer:
    """What a rank tells the others first. A backend given unlike tensors aborts, or returns garbage."""

    op: str
    shape: tuple[int, ...]
    is_float: bool
    scalar: float | None  # a scalar travels here, and needs no further collective


@overload
def sync_reduce(value: torch.Tensor, op: str = "sum", group: dist.ProcessGroup | None = None) -> torch.Tensor: ...
@overload
def sync_reduce(value: float, op: str = "sum", group: dist.ProcessGroup | None = None) -> float: ...
def sync_reduce(
    value: torch.Tensor | float, op: str = "sum", group: dist.ProcessGroup | None = None
) -> torch.Tensor | float:
    """Return the `sum`, `mean` (or `avg`), `min` or `max` of every rank's value, element by element.

    Every rank of the group must call it. Without a process group it returns `value` itself. Otherwise the input
    is left alone: a number gives a number, and a tensor a new, detached tensor on the same device. Arithmetic is
    done in 64 bits. A sum of 16-bit floats is float32, a sum of integers int64, and a mean of integers float64.
    """
    op = _group.op_name(op)
    offer = _offer(value, op)
    if not _group.exists():
        return value

    offers = _group.exchange(offer, group)
    requests = {rank: f"{other.op} of shape {other.shape}" for rank, other in offers.items()}
    if len(set(requests.values())) > 1:
        raise RuntimeError(f"sync_reduce needs one op and shape on every rank. {_group.who_has_what(requests)}")
    any_float = any(other.is_float for other in offers.values())

    scalars = [other.scalar for other in offers.values() if other.scalar is not None]
    if not isinstance(value, torch.Tensor):
        return _reduce_numbers(scalars, op, any_float)
    dtype = _result_dtype(value.dtype, op, any_float)
    if scalars:
        return torch.tensor(_reduce_numbers(scalars, op, any_float), dtype=dtype, device=value.device)
    return _reduce_tensor(value, op, any_float, group).to(value.device, dtype)


def _offer(value: object, op: str) -> _Offer:
    if isinstance(value, torch.Tensor) and not value.is_complex():
        scalar = value.item() if value.ndim == 0 and _group.exists() else None
        return _Offer(op, tuple(value.shape), value.is_floating_point(), scalar)
    if isinstance(value, numbers.Integral):
        return _Offer(op, (), False, int(value))
    if isinstance(value, numbers.Real):
        return _Offer(op, (), True, float(value))
    kind = value.dtype if isinstance(value, torch.Tensor) else type(value).__name__
    raise TypeError(f"sync_reduce takes a real tensor or number, not {kind}")


def _result_dtype(own: torch.dtype, op: str, any_float: bool) -> torch.dtype:
    if own.is_floating_point:
        return torch.float32 if op == "sum" and own.itemsize < 4 else own
    if any_float or op == "mean":
        return torch.float64
    return torch.int64 if op == "sum" else own


def _reduce_numbers(values: list[float], op: str, any_float: bool) -> float:
    if any_float:
        values = [float(value) for value in values]
        if any(math.isnan(value) for value in values):
            return math.nan
    if op in ("min", "max"):
        return min(values) if op == "min" else max(values)
    return sum(values) / len(values) if op == "mean" else sum(values)


@torch.inference_mode(False)
def _reduce_tensor(value: torch.Tensor, op: str, any_float: bool, group: dist.ProcessGroup | None) -> torch.Tensor:
    wide = torch.float64 if any_float or op == "mean" else torch.int64
    # Contiguous, since gloo reduces any other layout wrongly and says nothing.
    work = value.detach().to(_group.device_for(group)).to(wide, copy=True, memory_format=torch.contiguous_format)
    if op in ("sum", "mean"):
        dist.all_reduce(work, dist.ReduceOp.SUM, group)
        return work / dist.get_world_size(group) if op == "mean" else work

    # A backend's MIN and MAX drop NaN at some positions, so a flag travels beside each element.
    nan_flags = work.isnan().to(wide) * (-1 if op == "min" else 1)
    both = torch.stack([work, nan_flags])
    dist.all_reduce(both, dist.ReduceOp.MIN if op == "min" else dist.ReduceOp.MAX, group)
    return both[0].masked_fill(both[1] != 0, math.nan) if any_float else both[0]
