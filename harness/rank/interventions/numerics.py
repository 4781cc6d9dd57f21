"""Changes a script's arithmetic: mostly by switching off what would keep two runs from computing the same numbers."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecision, MixedPrecisionPolicy
from torch.nn import functional

from harness import torch_compat
from harness.evidence.instruments import DisableDropout, KeepBucketOrder, PoisonBackward, UseFullPrecision
from harness.evidence.record import Kind
from harness.evidence.training import DropoutDisabled
from harness.rank.hooks.events import Listener
from harness.rank.patching import Function, wrap, wrap_private
from harness.seeding import _tf32

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")


class DropoutSwitch(Listener[DisableDropout]):
    def install(self) -> None:
        self._record = DropoutDisabled()
        for name in _DROPOUTS:
            wrap(functional, name, self._dropout)
        wrap(functional, "scaled_dot_product_attention", self._attention)
        for kind in (nn.RNN, nn.LSTM, nn.GRU):
            wrap(kind, "forward", self._recurrent)

    def run_records(self, is_end: bool) -> Iterator[Kind]:
        yield self._record

    def _note(self, probability: object) -> None:
        if not torch.compiler.is_compiling() and probability:
            self._record.was_used = True

    def _dropout(self, original: Function, /, input: Tensor, p: float = 0.5, *args: Any, **kwargs: Any) -> Any:
        self._note(p)
        return original(input, 0.0, *args, **kwargs)

    def _attention(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        if len(args) > 4:
            self._note(args[4])
            return original(*args[:4], 0.0, *args[5:], **kwargs)
        self._note(kwargs.pop("dropout_p", 0))
        return original(*args, **kwargs)

    def _recurrent(self, original: Function, module: nn.RNNBase, *args: Any, **kwargs: Any) -> Any:
        self._note(module.dropout)
        module.dropout = 0.0
        return original(module, *args, **kwargs)


class PrecisionSwitch(Listener[UseFullPrecision]):
    needs = (torch_compat.autocast_enabled,)

    def install(self) -> None:
        enabled = torch_compat.autocast_enabled.name

        def enter(original: Function, context: Any) -> Any:
            setattr(context, enabled, False)
            return original(context)

        if not self.options.keep_autocast:
            wrap(torch.autocast, "__enter__", enter)
            for policy in (MixedPrecision, MixedPrecisionPolicy):
                wrap(policy, "__init__", lambda init, self, *args, **kwargs: init(self))

    def on_step_begin(self) -> None:
        if self.observer.device.type == "cuda":
            _tf32.switch_off()  # it rounds as coarsely as autocast does


class BucketOrderKeeper(Listener[KeepBucketOrder]):
    """DDP reorders its buckets after a process's first step. With over two ranks that changes how sums round."""

    needs = (torch_compat.rebuild_buckets,)

    def install(self) -> None:
        wrap_private(torch_compat.rebuild_buckets, lambda original, reducer: False)


class BackwardPoisoner(Listener[PoisonBackward]):
    def before_backward(self, roots: list[Tensor]) -> None:
        step = self.observer.step
        if step.number == self.options.step and step.backward_passes + 1 in self.options.passes:
            for root in roots:
                root.register_hook(lambda gradient: gradient * math.nan)
