"""Counts the floating-point operations of a pass through a model."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

import torch

from harness import torch_compat

if TYPE_CHECKING:
    from torch.utils.flop_counter import FlopCounterMode

OutputT = TypeVar("OutputT")
_Shape = Sequence[int]


def measure_flops(
    model: torch.nn.Module,
    forward_fn: Callable[[], OutputT],
    loss_fn: Callable[[OutputT], torch.Tensor] | None = None,
) -> int:
    """Count the FLOPs of `forward_fn()` and, with `loss_fn`, of the loss and the backward pass.

    Matrix products, convolutions and attention count; elementwise ops do not. The pass really runs, so a model on
    the meta device costs least. The model's gradients are left as they were.
    """
    gradients = [(parameter, parameter.grad) for parameter in model.parameters()]
    fast_path = torch.backends.mha.get_fastpath_enabled()
    try:
        torch.backends.mha.set_fastpath_enabled(False)  # it runs a whole encoder layer as one uncounted op
        for parameter, _ in gradients:
            parameter.grad = None
        with flop_counter() as counter:
            output = forward_fn()
            if loss_fn is not None:
                loss_fn(output).backward()
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
        for parameter, gradient in gradients:
            parameter.grad = gradient
    return int(counter.get_total_flops())


def flop_counter() -> "FlopCounterMode":
    from torch.utils.flop_counter import FlopCounterMode  # imports triton where that is installed

    # torch's counter knows the GPU's fused attention, but takes the CPU's for free.
    cpu_attention = {
        torch_compat.cpu_attention.value: _attention_flops,
        torch_compat.cpu_attention_backward.value: _attention_backward_flops,
    }
    return FlopCounterMode(display=False, custom_mapping=cpu_attention)


def _attention_flops(query: _Shape, key: _Shape, value: _Shape, *_: object, **__: object) -> int:
    """Two products, query by key and scores by value, at two operations a term."""
    scores = math.prod(query[:-1]) * key[-2]
    return 2 * scores * (query[-1] + value[-1])


def _attention_backward_flops(
    _gradient: _Shape, query: _Shape, key: _Shape, value: _Shape, *_: object, **__: object
) -> int:
    return 2 * _attention_flops(query, key, value)
