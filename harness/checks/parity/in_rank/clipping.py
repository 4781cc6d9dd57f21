"""The gradients ahead of clipping."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from harness.checks.parity.records import RecordClipping, UnclippedGradients
from harness.evidence.record import Kind
from harness.rank import tensors
from harness.rank.hooks.listener import Listener

_LARGE = 1 << 14  # elements


class ClippingRecorder(Listener[RecordClipping]):
    """Records the gradients' norms before clipping, which would hide a gradient of the wrong scale."""

    def install(self) -> None:
        self._norms = WeakIdKeyDictionary()
        self._rounding, self._has_shards = 0.0, self.options.is_for_shards

    def before_clip(self, parameters: list[Tensor]) -> None:
        new = {str(index): parameter for index, parameter in enumerate(parameters) if parameter not in self._norms}
        for index, norm in tensors.norms(tensors.gradients_of(new)).items():
            self._norms[new[index]] = norm

    def before_step(self, optimizer: Optimizer) -> None:
        """Measures how far torch's own float32 norm is off. On the CPU, its error grows with the tensor's size."""
        optimized = self.observer.new_parameters.values()
        self._has_shards = self._has_shards or any(tensors.describe(one).sharded for one in optimized)
        if not self._has_shards:
            return
        held = (parameter.grad for group in optimizer.param_groups for parameter in group["params"])
        parts = [tensors.dense(gradient) for gradient in held if gradient is not None and gradient.numel() >= _LARGE]
        large = [part for part in parts if part.is_cpu and part.dtype == torch.float32 and part.numel() >= _LARGE]
        exact = [float(tensors.fast_norm(part)) for part in large]
        errors = (
            float(torch.linalg.vector_norm(part)) / norm - 1 for part, norm in zip(large, exact, strict=True) if norm
        )
        self._rounding = max(filter(math.isfinite, map(abs, errors)), default=0.0)

    def on_step_skipped(self) -> None:
        self._norms.clear()

    def step_records(self) -> Iterator[Kind]:
        names = self.observer.names
        norms = {names[p]: norm for p, norm in self._norms.items() if p in names}
        yield UnclippedGradients(norms=norms, norm_rounding=self._rounding)
        self._norms.clear()
