"""Finds a forward pass under `fully_shard` that uses gathered weights from before the last update."""

import weakref

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from harness.checks.updates.records import RecordStaleWeights, StaleWeights
from harness.rank import tensors
from harness.rank.callers import users_location
from harness.rank.hooks.events import Call, Forward
from harness.rank.hooks.listener import Listener

_MOST_COMPARED = 4


class StaleWeightRecorder(Listener[RecordStaleWeights]):
    """FSDP puts a plain tensor in place of a parameter's shard while it is gathered, and does not gather it again.

    So where a model is called with such a tensor in place, this rank's rows of it must equal the shard.
    """

    def install(self) -> None:
        self._shards: weakref.WeakKeyDictionary[nn.Module, weakref.WeakValueDictionary[str, Tensor]]
        self._shards = weakref.WeakKeyDictionary()
        self._compared_at: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
        self._has_found = False

    def before_forward(self, forward: Forward, model: nn.Module, call: Call) -> None:
        if model not in self._shards:
            self._shards[model] = weakref.WeakValueDictionary(filter(_is_split_by_rows, model.named_parameters()))
        step, shards = self.observer.step.number, self._shards[model]
        if self._has_found or not shards or self._compared_at.get(model) == step:
            return
        self._compared_at[model] = step
        gathered = [(name, one) for name, one in model.named_parameters() if name in shards and _is_whole(one)]
        if stale := [name for name, whole in gathered[:_MOST_COMPARED] if _differs(whole, shards[name])]:
            self._has_found = True
            location = users_location(self.observer.assignment.locator)
            self.observer.note(StaleWeights(step=step - 1, names=stale, location=location))


def _is_split_by_rows(named: tuple[str, Tensor]) -> bool:
    return isinstance(named[1], DTensor) and set(named[1].placements) <= {Shard(0), Replicate()}


def _is_whole(parameter: Tensor) -> bool:
    return type(parameter) is nn.Parameter and not tensors.is_freed(parameter.data)


def _differs(whole: Tensor, shard: Tensor) -> bool:
    rows, own = whole.data[tensors.block_of(shard)], tensors.local(shard)
    return rows.shape == own.shape and not torch.allclose(rows, own.to(rows), rtol=0, atol=0, equal_nan=True)
