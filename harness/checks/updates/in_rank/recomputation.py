"""Compares what modules give in the forward pass with what they give when activation checkpointing runs them again."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from harness import torch_compat
from harness.checks.updates.records import RecomputedDifferently, RecordRecomputation
from harness.rank import tensors
from harness.rank.callers import users_location
from harness.rank.hooks.listener import Listener
from harness.rank.hooks.modules import in_backward

_MOST_MODULES = 200
_MOST_CALLS = 16  # of one module
_MOST_ROUNDING = 0.02  # of an output's norm


@dataclass
class _ModuleCall:
    inputs: list[Tensor]
    is_again: bool
    random_state: Tensor | None  # for dropout, whose repeat may be broken off before it returns
    outputs: list[Tensor] | None = None


class RecomputationRecorder(Listener[RecordRecomputation]):
    """The first step shows which modules run inside the backward pass, and the next one is watched.

    Only calls with the same inputs are compared, since an implicit layer calls its modules on new ones there.
    """

    needs = (torch_compat.dropout,)

    def install(self) -> None:
        self._again: dict[nn.Module, None] = {}
        self._hooks: list[RemovableHandle] = []
        self._calls: dict[nn.Module, list[_ModuleCall]] = defaultdict(list)
        self._location: str | None = None
        self._is_done = False

    def on_recompute(self, module: nn.Module) -> None:
        if not (self._is_done or self._hooks) and len(self._again) < _MOST_MODULES:
            self._again[module] = None

    def on_step_begin(self) -> None:
        if not self._hooks:
            for module in self._again:
                self._hooks.append(module.register_forward_pre_hook(self._enter, with_kwargs=True))
                self._hooks.append(module.register_forward_hook(self._leave))

    def before_backward(self, roots: list[Tensor]) -> None:
        self._location = users_location(self.observer.assignment.locator) if self._hooks else None

    def before_step(self, optimizer: Optimizer) -> None:
        if not any(call.is_again for calls in self._calls.values() for call in calls):
            return
        for hook in self._hooks:
            hook.remove()
        # The innermost module that differs is the cause, and those around it follow.
        if wrong := [module for module, calls in self._calls.items() if _differs(calls)]:
            module = next(
                one for one in wrong if not any(other is not one and other in wrong for other in one.modules())
            )
            name = self.observer.names.modules().get(module, "").rstrip(".") or type(module).__name__
            self.observer.note(
                RecomputedDifferently(step=self.observer.step.number, module=name, location=self._location)
            )
        self._is_done, self._hooks, self._again = True, [], {}
        self._calls.clear()

    def _enter(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling():
            return
        inputs, state = _samples([args, kwargs]), None
        if isinstance(module, torch_compat.dropout.value) and module.training and module.p and inputs:
            device = self.observer.device
            state = torch.cuda.get_rng_state(device) if device.index is not None else torch.get_rng_state()
        self._calls[module].append(_ModuleCall(inputs, in_backward(), state))

    def _leave(self, module: nn.Module, args: Any, output: object) -> None:
        if not torch.compiler.is_compiling() and (calls := self._calls[module]):
            calls[-1].outputs = _samples(output)


def _samples(value: object) -> list[Tensor]:
    return [tensors.spread_sample(one, 256) for one in tensors.leaves(value) if type(one) is Tensor]


def _differs(calls: list[_ModuleCall]) -> bool:
    for again in [call for call in calls if call.is_again][:_MOST_CALLS]:
        firsts = [call for call in calls if not call.is_again and call.inputs and _agree(call.inputs, again.inputs, 0)]
        if firsts and not any(_repeats(first, again) for first in firsts):
            return True
    return False


def _repeats(first: _ModuleCall, again: _ModuleCall) -> bool:
    if first.outputs is not None and again.outputs is not None:
        return _agree(first.outputs[:1], again.outputs[:1], _MOST_ROUNDING)
    return (
        first.random_state is None or again.random_state is None or torch.equal(first.random_state, again.random_state)
    )


def _agree(ones: list[Tensor], others: list[Tensor], share: float) -> bool:
    if [one.shape for one in ones] != [other.shape for other in others]:
        return False
    pairs = zip(map(_finite, ones), map(_finite, others), strict=True)
    return all((one - other).norm() <= share * one.norm() for one, other in pairs)


def _finite(sample: Tensor) -> Tensor:
    return sample.real.double().nan_to_num(0, 0, 0)
