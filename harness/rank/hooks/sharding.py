"""Learns from FSDP1 and DeepSpeed, as they wrap a model, where each parameter's shards lie."""

import functools
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel

from harness import torch_compat
from harness.rank import flat_shards
from harness.rank.flat_shards import FlatShard
from harness.rank.patching import Function, after_import, wrap

if TYPE_CHECKING:
    from harness.rank.hooks.observer import Observer


class ShardingHooks:
    def __init__(self, observer: "Observer") -> None:
        self._observer = observer
        wrap(FullyShardedDataParallel, "__init__", self._wrap_in_fsdp)
        after_import("deepspeed.runtime.engine", self._watch_deepspeed)

    def _wrap_in_fsdp(self, init: Function, wrapper: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        init(wrapper, *args, **kwargs)
        torch_compat.verify(*torch_compat.OF_FLAT_PARAMETERS)
        if (handle := torch_compat.flat_handle.of(wrapper)) is not None:
            self._observer.boundary.own(_note_flat_parameter)(handle)

    def _watch_deepspeed(self, module: ModuleType) -> None:
        wrap(module.DeepSpeedEngine, "__init__", self._build_engine)
        if self._observer.is_heard("before_engine_step"):
            wrap(module.DeepSpeedEngine, "step", self._step_engine)

    def _build_engine(self, init: Function, engine: Any, /, *args: Any, **kwargs: Any) -> None:
        init(engine, *args, **kwargs)
        try:
            _note_engine(engine)
        except (AttributeError, KeyError) as error:
            message = f"the harness cannot tell where this DeepSpeed keeps its shards ({error!r})"
            self._observer.sender.give_up("unknown_sharding", message, "Try it with ZeRO stage 0, 1 or 2.")

    def _step_engine(self, step: Function, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
        if engine.is_gradient_accumulation_boundary():
            self._observer.emit("before_engine_step", engine.module)
        return step(engine, *args, **kwargs)


def _note_flat_parameter(handle: Any) -> None:
    flat = handle.flat_param
    infos, shapes, places, originals, sizes, is_padding = (one.of(flat) for one in torch_compat.FLAT_LAYOUT)
    index = handle.rank if handle.uses_sharded_strategy else None
    flat_shards.SPLITS[flat] = [-size if padding else size for size, padding in zip(sizes, is_padding, strict=True)]
    flat_shards.HELD[flat] = []
    for number, (info, shape, place) in enumerate(zip(infos, shapes, places, strict=True)):
        original = originals[number] if originals else None
        read = functools.partial(_read_flat_parameter, flat, original, place.offset_in_shard or 0)
        shard = FlatShard(tuple(shape), place.intra_param_start_idx or 0, place.numel_in_shard or 0, index, read)
        flat_shards.OF_MODULE.setdefault(info.module, {})[info.param_name] = shard
        flat_shards.HELD.setdefault(flat if original is None else original, []).append(shard)


def _read_flat_parameter(flat: Tensor, original: Tensor | None, offset: int) -> tuple[Tensor, Tensor | None]:
    """During a pass the flat parameter itself is the gathered one."""
    values = getattr(flat, torch_compat.flat_local_shard.name, flat).data[offset:]
    if original is None:
        return values, None if flat.grad is None else flat.grad[offset:]
    return values, original.grad


def _from(flat: Tensor, offset: int) -> tuple[Tensor, Tensor | None]:
    return flat.data[offset:], None if flat.grad is None else flat.grad[offset:]


def _note_engine(engine: Any) -> None:
    for parameter in engine.module.parameters():
        if hasattr(parameter, "ds_tensor"):  # ZeRO 3 has taken its values
            read = functools.partial(lambda own: (own.ds_tensor, None), parameter)
            flat_shards.HELD[parameter] = [_partition(parameter, read)]
    masters = dict(_masters(engine.optimizer, list(engine.module.parameters())))
    if masters:
        flat_shards.MASTERS.update(masters)
        flat_shards.OF_OPTIMIZER[engine.optimizer.optimizer] = list(masters.values())


def _masters(wrapper: Any, parameters: list[Any]) -> Iterator[tuple[Tensor, FlatShard]]:
    """In the order of the model's parameters, which is the same at every world size."""
    if hasattr(wrapper, "fp32_partitioned_groups_flat"):  # ZeRO 3
        for parameter in parameters:
            if place := wrapper.grad_position.get(wrapper.get_param_id(parameter)):
                read = functools.partial(_from, wrapper.fp32_partitioned_groups_flat[place[0]], place[1])
                yield parameter, _partition(parameter, read)
    elif hasattr(wrapper, "fp32_groups_flat"):  # float16 without ZeRO
        places = {
            id(parameter): (flat, sum(earlier.numel() for earlier in group[:number]))
            for flat, group in zip(wrapper.fp32_groups_flat, wrapper.fp16_groups, strict=True)
            for number, parameter in enumerate(group)
        }
        for parameter in (parameter for parameter in parameters if id(parameter) in places):
            read = functools.partial(_from, *places[id(parameter)])
            yield parameter, FlatShard(tuple(parameter.shape), 0, parameter.numel(), None, read)
    elif flats := getattr(
        wrapper, "single_partition_of_fp32_groups", getattr(wrapper, "fp32_groups_flat_partition", [])
    ):
        for parameter in (parameter for parameter in parameters if hasattr(parameter, "_hp_mapping")):
            yield parameter, _fragment(parameter, flats)


def _partition(parameter: Any, read: Any) -> FlatShard:
    size, index = parameter.partition_numel(), _index_in(parameter.ds_process_group)
    start = size * (index or 0)
    length = flat_shards.length_within(parameter.ds_shape, start, size)
    return FlatShard(tuple(parameter.ds_shape), start, length, index, read)


def _fragment(parameter: Any, flats: list[Tensor]) -> FlatShard:
    mapping, index = parameter._hp_mapping, _index_in(parameter._dp_group)
    if mapping is None:
        return FlatShard(tuple(parameter.shape), 0, 0, index, functools.partial(_from, flats[0], 0))
    read = functools.partial(_from, flats[mapping.param_group_index], mapping.hp_fragment_address.start)
    address = mapping.lp_fragment_address
    return FlatShard(tuple(parameter.shape), address.start, address.numel, index, read)


def _index_in(group: Any) -> int | None:
    return dist.get_rank(group) if dist.get_world_size(group) > 1 else None
