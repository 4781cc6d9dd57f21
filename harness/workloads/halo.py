"""The exchange of border rows between ranks that each hold a band of an image."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from harness.workloads.shapes import Halo

_ROWS = 2

# Takes this rank's top and bottom rows, stacked; returns the rows above and below its band, zeros outside the image.
Swap = Callable[[Tensor, dist.ProcessGroup], Tensor]


def with_halo(band: Tensor, group: dist.ProcessGroup, way: Halo) -> Tensor:
    """`band` with one row of each neighbor added, in the same memory format. Gradients flow back to the neighbors."""
    borders = torch.stack([band[:, :, :1], band[:, :, -1:]])
    above, below = _Exchange.apply(borders, group, _SWAPS[way])  # type: ignore[no-untyped-call]
    memory_format = torch.contiguous_format if band.is_contiguous() else torch.channels_last
    return torch.cat([above, band, below], _ROWS).contiguous(memory_format=memory_format)


class _Exchange(torch.autograd.Function):
    """A halo row's gradient belongs to the border it came from, so the backward pass is the same swap."""

    @staticmethod
    def forward(ctx: Any, borders: Tensor, group: dist.ProcessGroup, swap: Swap) -> Tensor:
        ctx.group, ctx.swap = group, swap
        # Backends send raw memory: both sides must agree on its layout.
        return swap(borders.contiguous(), group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.swap(gradient.contiguous(), ctx.group), None, None


def _neighbors(group: dist.ProcessGroup) -> list[tuple[int, int]]:
    """(side, rank in the group) of each neighbor. Side 0 is above."""
    sides = enumerate((group.rank() - 1, group.rank() + 1))
    return [(side, rank) for side, rank in sides if 0 <= rank < group.size()]


def _swap_by_send_recv(borders: Tensor, group: dist.ProcessGroup) -> Tensor:
    halos = torch.zeros_like(borders)
    transfers = []
    for side, neighbor in _neighbors(group):
        transfers.append(dist.P2POp(dist.isend, borders[side], group=group, group_peer=neighbor))
        transfers.append(dist.P2POp(dist.irecv, halos[side], group=group, group_peer=neighbor))
    for work in dist.batch_isend_irecv(transfers):
        work.wait()
    return halos


def _swap_by_all_gather(borders: Tensor, group: dist.ProcessGroup) -> Tensor:
    gathered = [torch.empty_like(borders) for _ in range(group.size())]
    dist.all_gather(gathered, borders, group=group)
    halos = torch.zeros_like(borders)
    for side, neighbor in _neighbors(group):
        halos[side] = gathered[neighbor][1 - side]
    return halos


_SWAPS: dict[Halo, Swap] = {"send_recv": _swap_by_send_recv, "all_gather": _swap_by_all_gather}
