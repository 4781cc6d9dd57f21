"""Turns torch's optimizer hooks into two moments: the gradients are final, and the weights are updated."""

import sys
import traceback
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.utils import clip_grad
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from harness.rank import flat_shards
from harness.rank.patching import Function, wrap

if TYPE_CHECKING:
    from harness.rank.hooks.observer import Observer

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

# The code of the wrapper that torch puts around every optimizer's `step`, and that calls the hooks.
_STEP_WRAPPER = Optimizer.profile_hook_step(lambda: None).__code__


class OptimizerHooks:
    def __init__(self, observer: "Observer") -> None:
        self._observer = observer
        own = observer.boundary.own
        self._before, self._after, self._skip = (
            own(observer.before_step),
            own(observer.after_step),
            own(observer.skip_step),
        )
        self._depth = self._evaluations = self._updates = 0
        self._overflowed = False
        register_optimizer_step_pre_hook(torch.compiler.disable(self._enter))
        register_optimizer_step_post_hook(torch.compiler.disable(self._leave))
        wrap(Optimizer, "__init__", self._build)
        wrap(torch.amp.GradScaler, "step", self._scaled_step)
        if observer.is_heard("before_clip"):
            for name in ("clip_grad_norm_", "clip_grad_value_"):
                wrap((nn.utils, clip_grad), name, self._clip)
            wrap(nn.utils, "clip_grads_with_norm_", self._clip)
            wrap(FullyShardedDataParallel, "clip_grad_norm_", self._clip_in_fsdp)

    def _build(self, init: Function, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        init(optimizer, *args, **kwargs)
        if self._observer.sender.in_rank:
            self._observer.note_optimizer(optimizer)

    def _enter(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        # A step that raised never left, so only the stack tells whether this one is inside another.
        self._depth = min(self._depth + 1, _steps_on_stack()) if self._depth else 1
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
        self._depth = min(self._depth, _steps_on_stack()) - 1 if self._depth > 1 else 0
        if not self._depth and not self._overflowed:
            if not self._evaluations:
                self._evaluated(optimizer)
            self._updates += 1
            self._after(optimizer, self._evaluations)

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
            self._before(optimizer)

    def _scaled_step(self, step: Function, *args: Any, **kwargs: Any) -> Any:
        updates = self._updates
        result = step(*args, **kwargs)
        if updates == self._updates and not _steps_on_stack(least=0):
            self._skip()
        return result

    def _clip(self, clip: Function, /, parameters: Tensor | Iterable[Tensor], *args: Any, **kwargs: Any) -> Any:
        listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        self._observer.emit("before_clip", flat_shards.expand(listed))
        return clip(listed, *args, **kwargs)

    def _clip_in_fsdp(self, clip: Function, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self._observer.emit("before_clip", flat_shards.expand(model.parameters()))
        return clip(model, *args, **kwargs)


def _steps_on_stack(least: int = 1) -> int:
    """By name and file, since torch.compile replaces the code of the frames that it runs."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    own = (code for code in codes if code.co_filename == _STEP_WRAPPER.co_filename)
    return max(least, sum(_STEP_WRAPPER.co_name in code.co_name for code in own))


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return flat_shards.of_optimizer(optimizer)


def learning_rates(optimizer: Optimizer) -> list[float]:
    return [float(group["lr"]) for group in optimizer.param_groups if group.get("lr") is not None]
