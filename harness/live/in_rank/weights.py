"""Finds the rank's trained weights, and reads a rotating part of them. It keeps none of them alive."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from harness import torch_compat
from harness.live.in_rank.device import plain

_BYTES_AT_ONCE = {"cpu": 4 << 20, "cuda": 256 << 20}
_PIECES_AT_ONCE = 16
_SMALL = 1 << 16  # elements
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Weights:
    def __init__(self) -> None:
        self.ddp_models: list[weakref.ref[Any]] = []
        self.engine: weakref.ref[Any] | None = None
        self.optimizers: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
        self.count = 0  # of the tensors, when a part was last read
        self._first_small: weakref.ref[Tensor] | None = None

    def ddp(self) -> list[Any]:
        """The DDP wrappers that share the first one's process group."""
        alive = [model for ref in self.ddp_models if (model := ref()) is not None]
        return [model for model in alive if model.process_group is alive[0].process_group]

    def first_small(self) -> Tensor | None:
        """A small parameter near the input, whose gradient a NaN from any later layer reaches."""
        return self._first_small() if self._first_small else None

    def version(self) -> int | None:
        """It grows whenever the first weight is changed in place."""
        first = next((parameter for _, parameter in self._named()), None)
        return None if first is None else int(torch_compat.tensor_version.of(first))

    def part(self, turn: int) -> tuple[list[tuple[str, Tensor]], int]:
        """Returns the pieces whose turn it is, and the number of turns that cover all weights.

        The parts follow from the model alone, so that replicas read the same one in the same step.
        """
        named = list(self._named())
        self.count = len(named)
        small = next((one for _, one in named if 0 < one.numel() <= _SMALL and type(one) is torch.nn.Parameter), None)
        self._first_small = weakref.ref(small) if small is not None else None
        parts: list[list[tuple[str, Tensor, slice]]] = [[]]
        size = 0
        for name, parameter in named:
            if (tensor := plain(parameter)) is None:
                continue
            tensor = tensor if tensor.ndim else tensor[None]
            budget, row = _BYTES_AT_ONCE["cuda" if tensor.is_cuda else "cpu"], tensor.nbytes // tensor.shape[0]
            rows = max(1, budget // row)
            for start in range(0, tensor.shape[0], rows):
                own = row * min(rows, tensor.shape[0] - start)
                if parts[-1] and (size + own > budget or len(parts[-1]) == _PIECES_AT_ONCE):
                    parts.append([])
                    size = 0
                parts[-1].append((name, tensor, slice(start, start + rows)))
                size += own
        return [(name, tensor[rows]) for name, tensor, rows in parts[turn % len(parts)]], len(parts)

    def _named(self) -> Iterator[tuple[str, Tensor]]:
        if models := self.ddp():
            for model in models:
                ignored = model.parameters_to_ignore
                named = model.module.named_parameters()
                yield from ((name, one) for name, one in named if one.requires_grad and name not in ignored)
        elif self.engine and (engine := self.engine()) is not None:
            yield from ((name, one) for name, one in engine.module.named_parameters() if one.requires_grad)
        else:
            held = (one for optimizer in self.optimizers for group in optimizer.param_groups for one in group["params"])
            yield from ((f"parameter {index}", one) for index, one in enumerate(held) if one.requires_grad)


def checksum(piece: Tensor) -> Tensor:
    """The sum of the elements' bits, which wraps around. It needs no temporary, and any order of summing gives it."""
    integers = _INTEGERS[piece.element_size()]
    return piece.view(integers).sum(dtype=integers)
