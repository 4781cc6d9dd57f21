"""Tensors besides gradients that a built-in workload offers for comparison with its reference."""

from collections import deque
from dataclasses import dataclass

from torch import Tensor

__all__ = ["Export", "pending"]


@dataclass
class Export:
    """A block that should equal `reference[offsets : offsets + local.shape]` to rounding.

    The one-process reference exports the whole tensor, at offsets of zero. `local` is detached and contiguous.
    """

    name: str
    local: Tensor
    offsets: tuple[int, ...]


# The observer drains this at each optimizer step. The bound is for runs that nobody observes.
pending: deque[Export] = deque(maxlen=8)
