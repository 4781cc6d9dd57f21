"""SyncBatchNorm for CPU tensors, which torch's own refuses."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from harness.rank.patching import Function, wrap


def install(on_use: Callable[[], None]) -> None:
    wrap(DistributedDataParallel, "_passing_sync_batchnorm_handle", lambda _, ddp, module: None)

    def forward(original: Function, norm: nn.SyncBatchNorm, inputs: Tensor) -> Any:
        if not (norm.training and dist.is_initialized()):
            return original(norm, inputs)
        on_use()
        return _normalise(norm, inputs)

    wrap(nn.SyncBatchNorm, "forward", forward)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        context.group = group
        total = value.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _sum(gradients[0], context.group), None


_sum: Function = _Sum.apply


def _normalise(norm: nn.SyncBatchNorm, inputs: Tensor) -> Tensor:
    values = inputs.movedim(1, -1).to(torch.promote_types(inputs.dtype, torch.float32))
    rows = values.flatten(0, -2)
    count = _sum(rows.new_tensor(len(rows)), norm.process_group)
    mean = _sum(rows.sum(0), norm.process_group) / count
    variance = _sum((rows - mean).square().sum(0), norm.process_group) / count
    if norm.running_mean is not None and norm.running_var is not None and norm.num_batches_tracked is not None:
        weight = 1 / int(norm.num_batches_tracked.add_(1)) if norm.momentum is None else norm.momentum
        norm.running_mean.lerp_(mean.detach().to(norm.running_mean.dtype), weight)
        norm.running_var.lerp_((variance.detach() * count / (count - 1)).to(norm.running_var.dtype), weight)
    outputs: Tensor = (values - mean) * (variance + norm.eps).rsqrt()
    if norm.weight is not None:
        outputs = outputs * norm.weight
    if norm.bias is not None:
        outputs = outputs + norm.bias
    return outputs.movedim(-1, 1).to(inputs.dtype).contiguous()
