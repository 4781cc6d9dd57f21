"""Hears a script hand tensors to a function that stores them, in whichever thread."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from harness.rank.hooks.observer import Observer
from harness.rank.patching import Function, Patch

_WHY = "It sees checkpoints being saved."
_SAVING = (
    Patch(_WHY, "torch:save", also_in=("torch.serialization",)),
    Patch(_WHY, "safetensors.torch:save_file"),
    Patch(
        _WHY, "torch.distributed.checkpoint:save,async_save", also_in=("torch.distributed.checkpoint.state_dict_saver",)
    ),
)
_DEEPEST = 8


def before_save(observer: Observer, hear: Callable[[list[Tensor]], None]) -> None:
    """`hear` gets the tensors. It is called outside the harness's boundary, which belongs to the thread that trains."""
    rank_process = os.getpid()

    def save(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        value = args[0] if args else kwargs.get("obj", kwargs.get("tensors", kwargs.get("state_dict")))
        if os.getpid() == rank_process and observer.has_stepped and (held := list(_tensors_in(value))):
            hear(held)
        return original(*args, **kwargs)

    for patch in _SAVING:
        patch.wrap(save)


def _tensors_in(value: object, depth: int = 0) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, nn.Module):
        yield from value.parameters()
    elif depth < _DEEPEST and isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item, depth + 1)
