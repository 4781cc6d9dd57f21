"""Spatial parallelism: each rank of a model group convolves one band of rows of every image.

Every rank of a group ends with the same loss, so together they hold its gradient once for each of them. DDP's mean
over the whole world removes that factor along with the data-parallel one.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from harness.workloads import exports
from harness.workloads.halo import with_halo
from harness.workloads.models import ConvNet
from harness.workloads.shapes import Halo


def split_by_rows(model: ConvNet, group: dist.ProcessGroup, way: Halo) -> None:
    model.crop = _OwnBand(group)
    model.pool = _MeanOfBands(group)
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.padding = (0, 1)  # The halo takes the place of the padding above and below.
            module.register_forward_pre_hook(lambda _, inputs: with_halo(inputs[0], group, way))


class BandExporter:
    """Offers this rank's part of the residual blocks' output and of the images' gradient for comparison."""

    def __init__(self, model: ConvNet, model_parallel_size: int) -> None:
        self._share, self._band = divmod(dist.get_rank(), model_parallel_size)
        model.register_forward_pre_hook(self._keep_images)
        model.blocks.register_forward_hook(self._keep_output)

    def export(self, loss_scale: float) -> None:
        """Call after backward."""
        samples, _, rows, _ = self._output.shape
        top = self._band * rows
        offsets = (self._share * samples, 0, top, 0)
        assert self._images.grad is not None
        # No all-reduce averages this gradient, so the division that DDP does for the weights is done here.
        gradient = self._images.grad[:, :, top : top + rows] / (loss_scale * dist.get_world_size())
        exports.pending.append(exports.Export("output", self._output.contiguous(), offsets))
        exports.pending.append(exports.Export("input_gradient", gradient.contiguous(), offsets))

    def _keep_images(self, _: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        self._images = inputs[0].detach().requires_grad_()
        return self._images

    def _keep_output(self, _: nn.Module, __: object, output: Tensor) -> None:
        self._output = output.detach()


class _OwnBand(nn.Module):
    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.bands, self.band = group.size(), group.rank()

    def forward(self, images: Tensor) -> Tensor:
        return images.chunk(self.bands, dim=2)[self.band]


class _MeanOfBands(nn.Module):
    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.group = group

    def forward(self, band: Tensor) -> Tensor:
        total: Tensor = _SumOverRanks.apply(band.mean((2, 3)), self.group)  # type: ignore[no-untyped-call]
        return total / self.group.size()


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(gradient, ctx.group), None  # type: ignore[no-untyped-call]
