"""What `parity` and `resume` change in a script, so that two of its runs can be compared."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._distributed_c10d import Reducer
from torch.nn import functional
from torch.utils.data import BatchSampler

from harness.evidence.training import Traits
from harness.rank.patching import Function, wrap

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")


def switch_dropout_off(traits: Traits) -> None:
    def note(probability: object) -> None:
        if not torch.compiler.is_compiling() and probability:
            traits.dropout = True

    def dropout(original: Function, /, input: Tensor, p: float = 0.5, *args: Any, **kwargs: Any) -> Any:
        note(p)
        return original(input, 0.0, *args, **kwargs)

    def attention(original: Function, *args: Any, **kwargs: Any) -> Any:
        if len(args) > 4:
            note(args[4])
            return original(*args[:4], 0.0, *args[5:], **kwargs)
        note(kwargs.pop("dropout_p", 0))
        return original(*args, **kwargs)

    def recurrent(original: Function, module: nn.RNNBase, *args: Any, **kwargs: Any) -> Any:
        note(module.dropout)
        module.dropout = 0.0
        return original(module, *args, **kwargs)

    for name in _DROPOUTS:
        wrap(functional, name, dropout)
    wrap(functional, "scaled_dot_product_attention", attention)
    for kind in (nn.RNN, nn.LSTM, nn.GRU):
        wrap(kind, "forward", recurrent)


def watch_autocast(traits: Traits, allowed: bool) -> None:
    def enter(original: Function, context: Any) -> Any:
        if context._enabled and context.fast_dtype != torch.float32 and not torch.compiler.is_compiling():
            traits.autocast = str(context.fast_dtype).removeprefix("torch.")
        context._enabled = context._enabled and allowed
        return original(context)

    wrap(torch.autocast, "__enter__", enter)


def keep_buckets() -> None:
    """DDP reorders its buckets after a process's first step. With over two ranks that changes how sums round."""
    wrap(Reducer, "_rebuild_buckets", lambda original, reducer: False)


def join_batches(factor: int) -> None:
    """One process then loads what `factor` ranks load between them."""

    def batches(original: Function, sampler: BatchSampler) -> Iterator[list[int]]:
        single = iter(original(sampler))
        while group := list(itertools.islice(single, factor)):
            if len(group) == factor or not sampler.drop_last:
                yield list(itertools.chain.from_iterable(group))

    def length(original: Function, sampler: BatchSampler) -> int:
        return int(original(sampler) + (0 if sampler.drop_last else factor - 1)) // factor

    wrap(BatchSampler, "__iter__", batches)
    wrap(BatchSampler, "__len__", length)


def repeat_batches(factor: int) -> None:
    """A mean loss then gives the same gradient, and a summed one `factor` times as much."""
    wrap(BatchSampler, "__iter__", lambda original, sampler: (batch * factor for batch in original(sampler)))
