"""Looks at gradients before the optimizer does: ahead of clipping, and ahead of their reduction."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad
from torch.utils.weak import WeakIdKeyDictionary

from harness.evidence.training import Step
from harness.rank.observer import tensors
from harness.rank.observer.clock import Clock
from harness.rank.observer.names import Names
from harness.rank.patching import Function, wrap


class EarlyGradients:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._note = clock.own(self._note_norms)
        self._unclipped = WeakIdKeyDictionary()
        self._traced = WeakIdKeyDictionary()  # parameter -> whether this rank's own gradient was not finite

    def watch_clipping(self) -> None:
        """Clipping hides a gradient of the wrong scale."""
        for name in ("clip_grad_norm_", "clip_grad_value_"):
            wrap((nn.utils, clip_grad), name, self._clip)
        wrap(nn.utils, "clip_grads_with_norm_", self._clip)

    def trace(self, model: nn.Module) -> None:
        """A parameter's hook sees its gradient before DDP spreads a NaN to every rank."""
        for parameter in model.parameters():
            if parameter.requires_grad and parameter not in self._traced and not nn.parameter.is_lazy(parameter):
                self._traced[parameter] = False
                parameter.register_hook(self._clock.own(lambda gradient, owner=parameter: self._scan(owner, gradient)))

    def report(self, step: Step, names: Names) -> None:
        step.unclipped_norms = {name: norm for p, norm in self._unclipped.items() if (name := names.of(p))}
        step.nonfinite_local = [name for p, found in self._traced.items() if found and (name := names.of(p))]
        self.forget()

    def forget(self) -> None:
        self._unclipped.clear()
        for parameter in list(self._traced):
            self._traced[parameter] = False

    def _clip(self, clip: Function, /, parameters: Tensor | Iterable[Tensor], *args: Any, **kwargs: Any) -> Any:
        listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        self._note(listed)
        return clip(listed, *args, **kwargs)

    def _note_norms(self, parameters: list[Tensor]) -> None:
        for parameter in parameters:
            if parameter.grad is not None and parameter not in self._unclipped:
                self._unclipped[parameter] = tensors.norms({"": parameter.grad})[""]

    def _scan(self, parameter: Tensor, gradient: Tensor | None) -> None:
        if gradient is not None and not torch.isfinite(tensors.dense(gradient)).all():
            self._traced[parameter] = True
