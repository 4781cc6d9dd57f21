"""Gradients as the optimizer gets them, ahead of clipping, and ahead of their reduction."""

import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from harness.evidence.instruments import RecordClipping, RecordGradients, RecordLocalGradients
from harness.evidence.record import Kind
from harness.evidence.training import Gradients, LocalGradients, UnclippedGradients
from harness.rank import tensors
from harness.rank.hooks.events import Call, Forward, Listener

_LARGE = 1 << 14  # elements


class GradientRecorder(Listener[RecordGradients]):
    def before_step(self, optimizer: Optimizer) -> None:
        norms = tensors.norms(tensors.gradients_of(self.observer.optimized))
        self._record = Gradients(norms=norms, nonfinite=[name for name in norms if not math.isfinite(norms[name])])

    def step_records(self) -> Iterator[Kind]:
        yield self._record


class ClippingRecorder(Listener[RecordClipping]):
    """Clipping hides a gradient of the wrong scale."""

    def install(self) -> None:
        self._norms = WeakIdKeyDictionary()
        self._rounding = 0.0

    def before_clip(self, parameters: list[Tensor]) -> None:
        for parameter in parameters:
            if parameter.grad is not None and parameter not in self._norms:
                self._norms[parameter] = tensors.norms({"": parameter.grad})[""]

    def before_step(self, optimizer: Optimizer) -> None:
        """On the CPU, torch adds up a float32 norm one element after another, so its error grows with the tensor."""
        held = (parameter.grad for group in optimizer.param_groups for parameter in group["params"])
        parts = [tensors.dense(gradient) for gradient in held if gradient is not None]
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


class LocalGradientRecorder(Listener[RecordLocalGradients]):
    """A parameter's hook sees its gradient before DDP spreads a NaN to every rank."""

    def install(self) -> None:
        self._hooked, self._nonfinite = WeakIdKeyDictionary(), WeakIdKeyDictionary()

    def before_forward(self, forward: Forward, model: nn.Module, call: Call) -> None:
        for parameter in model.parameters():
            if parameter.requires_grad and parameter not in self._hooked and not nn.parameter.is_lazy(parameter):
                self._hooked[parameter] = True
                parameter.register_hook(self.observer.boundary.own(functools.partial(self._scan, parameter)))

    def on_step_skipped(self) -> None:
        self._nonfinite.clear()

    def step_records(self) -> Iterator[Kind]:
        names = self.observer.names
        yield LocalGradients(nonfinite=[names[p] for p in self._nonfinite if p in names])
        self._nonfinite.clear()

    def _scan(self, parameter: Tensor, gradient: Tensor | None) -> None:
        if gradient is not None and not torch.isfinite(tensors.dense(gradient)).all():
            self._nonfinite[parameter] = True
