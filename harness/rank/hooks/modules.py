"""Forward passes of whole models, losses, and backward passes."""

import itertools
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

from harness import torch_compat
from harness.rank import names, tensors
from harness.rank.hooks.events import Call, Forward
from harness.rank.hooks.observer import Observer
from harness.rank.hooks.steps_in_backward import StepsInBackward
from harness.rank.patching import Function, Patch, uncompiled

NEEDS = (
    *(torch_compat.graph_task_id, torch_compat.hooks_with_kwargs, torch_compat.compiled_call),
    *(torch_compat.innermost_transform, torch_compat.active_dispatch_mode, torch_compat.dispatch_mode_keys),
)

_LOSSES = (
    *("cross_entropy", "nll_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits", "kl_div"),
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss", "gaussian_nll_loss", "ctc_loss"),
)
_STEPS_WITH_RECOMPUTE = 2
_BACKWARD = Patch("It sees backward passes.", "torch.autograd:backward")
_LOSS = Patch("It sees the labels that a loss is given.", *(f"torch.nn.functional:{name}" for name in _LOSSES))


def in_backward() -> bool:
    return bool(torch_compat.graph_task_id.value() != -1)


def _is_symbolic() -> bool:
    """Whether the tensors are being traced or transformed, as for TensorBoard's graph or under `torch.vmap`.

    Their values cannot be read then, and the harness's own operators would join the trace.
    """
    keys = torch_compat.dispatch_mode_keys.value
    return (
        torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        or torch_compat.innermost_transform.value() is not None
        or any(torch_compat.active_dispatch_mode.value(key) is not None for key in (keys.PROXY, keys.FAKE))
    )


class ModuleHooks:
    def __init__(self, observer: Observer, steps_in_backward: StepsInBackward) -> None:
        self._observer, self._steps_in_backward = observer, steps_in_backward
        self._model: nn.Module | None = None  # the one that is being called
        self._forward: Forward | None = None
        self._depth = 0
        self._in_loss = False
        self._end_forward = observer.boundary.own(self._note_output)
        self._keep_loss = observer.boundary.own(self._add_loss)
        register_module_forward_pre_hook(self._enter)
        self._arguments_hook = register_module_forward_pre_hook(self._pass_arguments).id
        register_module_forward_hook(self._leave, with_kwargs=True, always_call=True)
        _BACKWARD.wrap(self._backward)
        if observer.is_heard("before_loss"):
            _LOSS.wrap(self._loss)
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")

    def _enter(self, module: nn.Module, args: object) -> None:
        if torch.compiler.is_compiling():  # removing the hooks instead would recompile
            return
        observer = self._observer
        observer.activity += 1
        if isinstance(module, DistributedDataParallel) and torch.is_grad_enabled():
            observer.step.ddp_synced = observer.step.ddp_synced or module.require_backward_grad_sync
        if module is self._model:
            self._depth += 1
        elif self._model is None and in_backward():
            if observer.step.number <= _STEPS_WITH_RECOMPUTE and not observer.boundary.inside:
                observer.emit("on_recompute", module)
        elif self._model is None and observer.is_listening:
            self._begin_forward(module, args)

    @uncompiled
    def _begin_forward(self, module: nn.Module, args: object) -> None:
        """Starts a forward pass if this outermost module counts as a model, which takes parameters or buffers.

        A transform or a plain loss module has neither. Under DDP, the wrapped module counts and not the wrapper.
        """
        first = next(module.parameters(), None)
        has_parameters = first is not None
        # An offloaded model's weights are on the meta device too, but its inputs are not.
        if _is_symbolic() or (first is not None and first.is_meta and all(one.is_meta for one in tensors.leaves(args))):
            return
        if first is not None:
            self._observer.note_device_of(first)
        if not has_parameters and next(module.buffers(), None) is None:
            return
        if has_parameters and torch.is_grad_enabled():
            self._observer.begin_step()
        # DDP replaces the buffers before it calls its module, so that call is the one to look at.
        if names.is_ddp_wrapper(module) and not torch_compat.compiled_call.of(next(module.children())):
            return
        self._model, self._depth = module, 1
        self._forward = Forward(weakref.ref(module), torch.is_grad_enabled(), has_parameters)
        # A global hook gets no keyword arguments, unless the module lists it among those that do.
        torch_compat.hooks_with_kwargs.of(module)[self._arguments_hook] = True

    def _pass_arguments(self, module: nn.Module, args: Any, kwargs: dict[str, Any] | None = None) -> Any:
        if kwargs is None:
            return None
        return self._announce(module, Call(args, kwargs))

    @uncompiled
    def _announce(self, module: nn.Module, call: Call) -> tuple[tuple[Any, ...], dict[str, Any]]:
        torch_compat.hooks_with_kwargs.of(module).pop(self._arguments_hook, None)
        self._observer.emit("before_forward", self._forward, module, call)
        return call.args, call.kwargs

    def _leave(self, module: nn.Module, args: Any, *kwargs_and_output: Any) -> None:
        if torch.compiler.is_compiling() or module is not self._model:
            return
        self._depth -= 1
        if not self._depth:
            forward, self._model, self._forward = self._forward, None, None
            assert forward
            *kwargs, output = kwargs_and_output  # a call that raised brings no keyword arguments
            self._end_forward(forward, module, Call(args, kwargs[0] if kwargs else {}), output)

    def _note_output(self, forward: Forward, model: nn.Module, call: Call, output: object) -> None:
        outputs = list(tensors.leaves(output))
        nodes = [node for tensor in outputs if (node := tensor.grad_fn) is not None]
        forward.with_grad &= bool(nodes) or not outputs
        if forward.with_grad:
            forward.reached = not outputs  # nothing can be hooked in an unknown output
            self._observer.note_forward(forward)
            for node in nodes:
                node.register_prehook(lambda _: setattr(forward, "reached", True))
        self._observer.emit("after_forward", forward, model, call, output)

    def _loss(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self._model is not None or self._in_loss:
            return original(*args, **kwargs)
        call = Call(args, kwargs)
        has_gradient = any(getattr(value, "requires_grad", False) for value in itertools.chain(args, kwargs.values()))
        if has_gradient and self._observer.is_listening and not (in_backward() or _is_symbolic()):
            self._observer.emit("before_loss", original.__name__, call)
        self._in_loss = True  # a torch function mode calls it again
        try:
            return original(*call.args, **call.kwargs)
        finally:
            self._in_loss = False

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def _backward(self, backward: Function, /, tensors: Any, *args: Any, **kwargs: Any) -> None:
        if in_backward() or not self._observer.is_listening:
            backward(tensors, *args, **kwargs)
            return
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        roots = [root for root in tensors if isinstance(root, Tensor)] if isinstance(tensors, list | tuple) else []
        self._observer.emit("before_backward", roots)
        backward(tensors, *args, **kwargs)
        self._end_backward(roots)

    @uncompiled
    def _end_backward(self, roots: list[Tensor]) -> None:
        with self._steps_in_backward.as_one_step():
            self._observer.emit("after_backward")
            self._keep_loss(roots)

    def _add_loss(self, roots: list[Tensor]) -> None:
        losses = [float(part) for part in map(tensors.local, roots) if part.numel() == 1 and part.is_floating_point()]
        self._observer.note_backward(sum(losses) if losses else None)
