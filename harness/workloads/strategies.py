"""The ways to spread a model over a data x model mesh, where rank = data index * model size + model index."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from harness.workloads.models import Attention, ConvNet, FeedForward, Model
from harness.workloads.shapes import Halo
from harness.workloads.spatial import BandExporter, split_by_rows


@dataclass
class Spread:
    """A model spread over the ranks, and what the training loop must do for it."""

    module: nn.Module
    after_backward: Callable[[float], None] = lambda loss_scale: None
    around_step: Callable[[], AbstractContextManager[object]] = nullcontext


def spread(model: Model, strategy: str, model_parallel_size: int, halo: Halo, device: torch.device) -> Spread:
    """Apply `strategy`. At world size 1 the model stays whole whatever the strategy: it is the parity reference."""
    if strategy == "spatial":
        assert isinstance(model, ConvNet)
        if model_parallel_size > 1:
            split_by_rows(model, _mesh(device, model_parallel_size).get_group("model"), halo)
        return Spread(DistributedDataParallel(model), BandExporter(model, model_parallel_size).export)
    if strategy == "tensor" and model_parallel_size > 1:
        return _split_layers(model, _mesh(device, model_parallel_size))
    if strategy == "fsdp" and dist.get_world_size() > 1:
        return _shard(model, device, model_parallel_size)
    return Spread(DistributedDataParallel(model))


def _mesh(device: torch.device, model_parallel_size: int) -> DeviceMesh:
    shape = (dist.get_world_size() // model_parallel_size, model_parallel_size)
    return init_device_mesh(device.type, shape, mesh_dim_names=("data", "model"))


def _shard(model: Model, device: torch.device, model_parallel_size: int) -> Spread:
    if model_parallel_size in (1, dist.get_world_size()):
        mesh = init_device_mesh(device.type, (dist.get_world_size(),), mesh_dim_names=("model",))
    else:
        mesh = _mesh(device, model_parallel_size)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return Spread(model)


def _split_layers(model: Model, mesh: DeviceMesh) -> Spread:
    for module in list(model.modules()):
        if isinstance(module, FeedForward):
            parallelize_module(module, mesh["model"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        elif isinstance(module, Attention):
            plan: dict[str, ParallelStyle] = {name: ColwiseParallel() for name in ("query", "key", "value")}
            parallelize_module(module, mesh["model"], plan | {"out": RowwiseParallel()})
    # Only the split layers hold DTensors, and the optimizer and the scaler treat all parameters in one call.
    return Spread(model, lambda loss_scale: _average_gradients(model, mesh), implicit_replication)


@torch.no_grad()
def _average_gradients(model: nn.Module, mesh: DeviceMesh) -> None:
    """Data parallelism for a tensor-parallel model, which DDP does not accept."""
    shards, wholes = [], []
    for parameter in model.parameters():
        gradient = parameter.grad
        assert gradient is not None
        if not isinstance(gradient, DTensor):
            wholes.append(gradient)
        elif gradient.placements[0].is_shard():
            shards.append(gradient.to_local())
        else:
            wholes.append(gradient.to_local())
    _average(shards, mesh.get_group("data"))
    # Over the model group too: with nondeterministic kernels its ranks round differently, and replicas would drift.
    _average(wholes, None)


def _average(tensors: list[Tensor], group: dist.ProcessGroup | None) -> None:
    ranks = dist.get_world_size(group)
    if ranks == 1:
        return
    flat = torch.cat([tensor.flatten() for tensor in tensors]) / ranks
    dist.all_reduce(flat, group=group)
    for tensor, mean in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(mean.view(tensor.shape))
