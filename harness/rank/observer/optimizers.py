"""Turns torch's optimizer hooks into two moments: the gradients are final, and the weights are updated."""

from collections.abc import Callable
from typing import Any

import torch
import xxhash
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from harness.rank.observer import tensors
from harness.rank.patching import Function, wrap

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class OptimizerCalls:
    def __init__(
        self,
        before_update: Callable[[Optimizer], None],
        after_update: Callable[[Optimizer, int], None],
        skipped: Callable[[], None],
    ) -> None:
        """`after_update` is also told how often the step's closure ran."""
        self._before_update, self._after_update, self._skipped = before_update, after_update, skipped
        self._depth = self._evaluations = self._updates = 0
        self._overflowed = False
        register_optimizer_step_pre_hook(torch.compiler.disable(self._enter))
        register_optimizer_step_post_hook(torch.compiler.disable(self._leave))
        wrap(torch.amp.GradScaler, "step", self._scaled_step)

    def _enter(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        self._depth += 1
        if self._depth > 1:  # ZeRO's inner optimizer, or a subclass's call to its base
            return None
        self._evaluations = 0
        # A fused optimizer is called despite an overflow, and does nothing.
        self._overflowed = bool(getattr(optimizer, "found_inf", False))
        if self._overflowed:
            return None
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._observed(optimizer, args[1]), *args[2:]), kwargs
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": self._observed(optimizer, kwargs["closure"])}
        self._evaluated(optimizer)
        return None

    def _leave(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        self._depth -= 1
        if not self._depth and not self._overflowed:
            if not self._evaluations:
                self._evaluated(optimizer)
            self._updates += 1
            self._after_update(optimizer, self._evaluations)

    def _observed(self, optimizer: Optimizer, closure: Function) -> Function:
        """Lightning runs backward inside the closure."""

        def evaluate(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            self._evaluated(optimizer)
            return loss

        return evaluate

    def _evaluated(self, optimizer: Optimizer) -> None:
        self._evaluations += 1
        if self._evaluations == 1:
            self._before_update(optimizer)

    def _scaled_step(self, step: Function, *args: Any, **kwargs: Any) -> Any:
        updates = self._updates
        result = step(*args, **kwargs)
        if updates == self._updates and not self._depth:
            self._skipped()
        return result


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def learning_rates(optimizer: Optimizer) -> list[float]:
    return [float(group["lr"]) for group in optimizer.param_groups if group.get("lr") is not None]


def state_digest(optimizer: Optimizer) -> int:
    state = getattr(optimizer, "optim", optimizer).state  # ZeRO keeps it in its inner optimizer
    parts = [
        (key, tensors.digest(value) if isinstance(value, Tensor) else value)
        for parameter in parameters_of(optimizer)
        for key, value in sorted(state.get(parameter, {}).items())
        if isinstance(value, Tensor | int | float)
    ]
    return xxhash.xxh3_64_intdigest(repr(parts).encode())
