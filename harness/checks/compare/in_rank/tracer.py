"""Follows the values of one step from function to function, in a run that is made only once a difference is known."""

import functools
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from harness.checks.compare.in_rank.recording import ModelTensors, sample
from harness.checks.compare.records import Trace, Traced, TraceValues
from harness.evidence.record import Kind
from harness.rank import names, tensors
from harness.rank.callers import users_location
from harness.rank.hooks.events import Call, Forward
from harness.rank.hooks.listener import Listener
from harness.rank.hooks.modules import in_backward

_MOST_ENTRIES = 20_000
_SAMPLE = 64


class ValueTracer(Listener[TraceValues]):
    def install(self) -> None:
        self._trace, self._tensors = Trace(), ModelTensors(self.observer)
        self._entries = WeakIdKeyDictionary()  # tensor -> its place in the trace; None for a model's input
        self._modules: dict[nn.Module, str] = {}
        self._is_on = False
        note = self.observer.boundary.own(self._note)
        tracer = self

        class Mode(TorchFunctionMode):
            def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
                result = function(*args, **(kwargs or {}))
                if tracer._is_on and tracer.observer.is_listening and not in_backward():
                    note(function, [args, kwargs], result)
                return result

        torch.compiler.set_stance("force_eager")
        Mode().__enter__()  # type: ignore[no-untyped-call]

    def before_forward(self, forward: Forward, model: nn.Module, call: Call) -> None:
        if self.observer.step.number == self.options.step and forward.with_grad and forward.has_parameters:
            self._tensors.first_seen_in_step(model)
            self._modules, self._is_on = self._tensors.names.modules(), True
            for tensor in tensors.leaves([call.args, call.kwargs]):
                self._entries.setdefault(tensor, None)

    def before_backward(self, roots: list[Tensor]) -> None:
        self._trace.losses += [index for root in roots if (index := self._entries.get(root)) is not None]

    def after_backward(self) -> None:
        self._is_on = False

    def run_records(self, is_end: bool) -> Iterator[Kind]:
        if is_end:
            yield self._trace

    def _note(self, function: Any, arguments: object, result: object) -> None:
        given = list(tensors.leaves(arguments))
        if not any(one.requires_grad or one in self._entries for one in given):
            return
        inputs = [index for one in given if (index := self._entries.get(one)) is not None]
        name = getattr(function, "__name__", "")
        name = getattr(function.__self__, "__name__", "") if name == "__get__" else name.strip("_")
        for output in tensors.leaves(given[:1] if name == "setitem" else result):
            part = tensors.dense(output)
            if not (part.is_floating_point() and part.numel() and len(self._trace.entries) < _MOST_ENTRIES):
                continue
            values = _values(output)
            if (known := self._entries.get(output)) is not None and self._trace.entries[known].values == values:
                continue  # it returned its input unchanged
            module = _running_module()
            entry = Traced(
                operator=name,
                location=users_location(self.observer.assignment.locator),
                module=None if module is None else self._describe(module),
                inputs=inputs,
                parameter=next(filter(None, (self._name_of(one, module) for one in given)), None),
                size=part.numel(),
                values=values,
                is_view=any(one is not output and _shares_memory(one, part) for one in given),
                stops_gradient=not output.requires_grad and any(one.requires_grad for one in given),
            )
            self._entries[output] = len(self._trace.entries)
            self._trace.entries.append(entry)
            if output.grad_fn is not None:
                output.register_hook(self.observer.boundary.own(functools.partial(_note_gradient, entry)))

    def _describe(self, module: nn.Module) -> str:
        path = self._modules.get(names.unwrapped(module), "").rstrip(".")
        kind = type(module).__name__.removeprefix("FSDP")
        return f"{path} ({kind})" if path else kind

    def _name_of(self, tensor: Tensor, module: nn.Module | None) -> str | None:
        """FSDP gives a module other tensors than the optimizer holds, so those go by their attribute."""
        if tensor in self._tensors.names:
            return self._tensors.names[tensor]
        held = module.named_parameters(recurse=False) if module is not None and module in self._modules else ()
        return next((self._modules[module] + name for name, one in held if one is tensor and module is not None), None)


def _running_module() -> nn.Module | None:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "forward")
    return next((owner for frame in frames if isinstance(owner := frame.f_locals.get("self"), nn.Module)), None)


def _shares_memory(tensor: Tensor, part: Tensor) -> bool:
    other = tensors.dense(tensor)
    return type(other) is type(part) is Tensor and (
        other.untyped_storage().data_ptr() == part.untyped_storage().data_ptr()
    )


def _values(tensor: Tensor) -> list[float]:
    return sample(tensors.dense(tensor), _SAMPLE).double().nan_to_num(0, 0, 0).tolist()


def _note_gradient(entry: Traced, gradient: Tensor | None) -> None:
    if gradient is not None:
        entry.gradient = _values(gradient)
