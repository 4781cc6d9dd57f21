"""Gives gloo and the CPU the process groups, meshes and wrappers that the script asks of NCCL and a GPU."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import device_mesh, distributed_c10d
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from harness.rank import tensors
from harness.rank.interventions.cuda_on_cpu.devices import is_cuda
from harness.rank.patching import Function, wrap

_REDUCTIONS = ("all_reduce", "reduce", "reduce_scatter_tensor", "reduce_scatter_single")


def install(on_use: Callable[[], None], has_placed: Callable[[], bool]) -> None:
    """`has_placed` tells whether the script has put anything on a GPU."""

    def on_gloo(original: Function, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(original).bind(*args, **kwargs)
        call = bound.arguments
        for name, value in list(call.items()):
            if name == "backend" and "nccl" in str(value).lower():
                call[name] = "gloo"
            elif name == "device_type" and is_cuda(value):
                call[name] = "cpu"
            elif name in ("device_id", "device_ids", "output_device", "pg_options") and value is not None:
                call[name] = None
            else:
                continue
            on_use()
        return original(*bound.args, **bound.kwargs)

    def wrap_in_ddp(original: Function, *args: Any, **kwargs: Any) -> Any:
        # With a model that was never moved to a GPU, `device_ids` fails on real GPUs too.
        return on_gloo(original, *args, **kwargs) if has_placed() else original(*args, **kwargs)

    def wrap_in_fsdp(original: Function, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(original).bind(*args, **kwargs)
        call = bound.arguments
        call["device_id"] = torch.device("cpu")
        if call.pop("sync_module_states", False):  # FSDP does that on GPUs only
            group = call.get("process_group")
            for tensor in (*call["module"].parameters(), *call["module"].buffers()):
                if not tensor.is_meta and not isinstance(group, tuple) and tensor.dim() and _is_whole(tensor):
                    dist.broadcast(tensor.data, group=group, group_src=0)
        on_use()
        return original(*bound.args, **bound.kwargs)

    wrap((dist, distributed_c10d, device_mesh), "init_process_group", on_gloo)
    for name in ("new_group", "barrier"):
        wrap((dist, distributed_c10d), name, on_gloo)
    wrap(device_mesh.DeviceMesh, "__init__", on_gloo)
    wrap(DistributedDataParallel, "__init__", wrap_in_ddp)
    wrap(FullyShardedDataParallel, "__init__", wrap_in_fsdp)
    for name in filter(vars(dist).__contains__, _REDUCTIONS):
        wrap((dist, distributed_c10d), name, _without_premultiplication)


def _is_whole(tensor: Tensor) -> bool:
    return not tensors.describe(tensor).sharded


def _without_premultiplication(reduce: Function, *args: Any, **kwargs: Any) -> Any:
    """gloo has no PREMUL_SUM, with which FSDP divides its gradients."""
    if not any(map(_is_premultiplied, (*args, *kwargs.values()))):
        return reduce(*args, **kwargs)
    bound = inspect.signature(reduce).bind(*args, **kwargs)
    call = bound.arguments
    factor, call["op"] = call["op"].__getstate__()[1], dist.ReduceOp.SUM
    if "input" in call:
        call["input"] = call["input"] * factor
    else:
        call["tensor"].mul_(factor)
    return reduce(*bound.args, **bound.kwargs)


def _is_premultiplied(argument: Any) -> bool:
    return type(argument).__name__ == "ReduceOp" and bool(argument == dist.ReduceOp.PREMUL_SUM)
