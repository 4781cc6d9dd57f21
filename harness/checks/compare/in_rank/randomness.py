"""Lets two implementations of one model be compared although their kernels draw random numbers differently.

A compiled or fused dropout has other masks than the eager one, and so has a batch that is split. Switching dropout off
would hide a changed probability. So it becomes a factor that depends on the probability: 0.95 for p=0.1. Attention is
linear in its weights, so that gives the same inside `scaled_dot_product_attention` as in attention written by hand.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from harness import torch_compat
from harness.checks.compare.records import AlignRandomness, DropoutUsed
from harness.evidence.record import Kind
from harness.rank.hooks.listener import Listener
from harness.rank.patching import Function, Patch

_WHY = "While a base is replayed, dropout is a factor that depends on its probability."
_ELEMENTWISE = Patch(_WHY, "torch.nn.functional:dropout", changes=True)
_CHANNELWISE = Patch(_WHY, "torch.nn.functional:dropout1d,dropout2d,dropout3d", changes=True)
_ATTENTION = Patch(_WHY, "torch.nn.functional:scaled_dot_product_attention", changes=True)
_COMPILED = Patch(
    "While a base is replayed, compiled code draws the random numbers that eager code does.",
    torch_compat.fallback_random,
    changes=True,
)
_record = DropoutUsed()


class RandomnessAligner(Listener[AlignRandomness]):
    def install(self) -> None:
        _ELEMENTWISE.wrap(functools.partial(_dropout, 2))
        _CHANNELWISE.wrap(functools.partial(_dropout, 3))
        _ATTENTION.wrap(_attention)
        _COMPILED.replace(lambda name, value: True)

    def run_records(self, is_end: bool) -> Iterator[Kind]:
        yield _record


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _note_use() -> bool:
    """torch.compile runs it once, while it traces."""
    _record.was_used = True
    return True


def _dropout(
    divisor: int, original: Function, /, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    if not (training and p and _note_use()):
        return input
    return input.mul_(1 - p / divisor) if inplace else input * (1 - p / divisor)


def _attention(original: Function, /, *args: Any, **kwargs: Any) -> Tensor:
    if len(args) > 4:
        return _dropout(2, original, original(*args[:4], 0.0, *args[5:], **kwargs), args[4])
    p = kwargs.pop("dropout_p", 0.0)
    return _dropout(2, original, original(*args, **kwargs), p)
