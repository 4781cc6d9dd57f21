"""How the script spreads its model over the ranks."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.join import Join
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from harness.evidence.training import TensorInfo, Traits
from harness.rank.observer import tensors
from harness.rank.observer.names import Names
from harness.rank.patching import Function, wrap


class Layout:
    def __init__(self, rank: int, model_group_size: int) -> None:
        self._rank, self._model_group_size = rank, model_group_size
        self._wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self._groups = WeakIdKeyDictionary()  # parameter -> the ranks of its DDP wrapper
        self._frozen = WeakIdKeyDictionary()  # parameter -> whether it was frozen when it was last wrapped
        wrap(DistributedDataParallel, "__init__", self._note_wrapping)
        self.joins = 0
        wrap(Join, "__exit__", self._note_join)

    def describe(self, parameter: Tensor) -> TensorInfo:
        info = tensors.describe(parameter)
        info.group = self._groups.get(parameter)
        return info

    def update(self, traits: Traits, names: Names, trained: Mapping[str, Tensor]) -> None:
        """Call when parameters are seen, or get a gradient, for the first time."""
        modules = names.modules()
        wrapped = {id(parameter) for wrapper in self._wrappers for parameter in wrapper.parameters()}
        traits.ddp = bool(self._frozen)
        traits.ddp_join = any(wrapper._join_config.enable for wrapper in self._wrappers)
        late = [name for name, parameter in trained.items() if parameter not in self._frozen]
        traits.added_after_wrap = [name for name in late if id(trained[name]) in wrapped]
        traits.never_wrapped = [name for name in late if traits.ddp and id(trained[name]) not in wrapped]
        traits.frozen_at_wrap = [name for name, parameter in trained.items() if self._frozen.get(parameter)]
        traits.batch_norm = [
            path.rstrip(".") or type(module).__name__
            for module, path in modules.items()
            if isinstance(module, _BatchNorm) and not isinstance(module, nn.SyncBatchNorm) and module.training
        ]
        has_fsdp = any(isinstance(module, FSDPModule) for module in modules)
        traits.data_rank = self._data_rank(names.parameters(), has_fsdp)

    def _data_rank(self, parameters: Mapping[str, Tensor], has_fsdp: bool) -> int:
        if self._model_group_size > 1:
            return self._rank // self._model_group_size
        for parameter in parameters.values():
            if group := self._groups.get(parameter):
                return int(group.index(self._rank))
            if isinstance(parameter, DTensor):
                split = [dim for dim, placement in enumerate(parameter.placements) if placement != Replicate()]
                # FSDP's own dimension comes first, and its ranks each have their own samples.
                if len(split) > has_fsdp:
                    return min(dist.get_process_group_ranks(parameter.device_mesh.get_group(split[-1])))
        return self._rank

    def _note_join(self, leave: Function, *args: Any) -> None:
        leave(*args)
        self.joins += 1

    def _note_wrapping(self, init: Function, wrapper: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> None:
        init(wrapper, *args, **kwargs)
        self._wrappers.add(wrapper)
        ranks = dist.get_process_group_ranks(wrapper.process_group)
        for parameter in wrapper.parameters():
            self._frozen[parameter] = not parameter.requires_grad
            self._groups[parameter] = ranks if len(ranks) < dist.get_world_size() else None
