"""Looks at single operators, in a run that is made only once something has failed."""

import math
import sys
import traceback
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from harness import torch_compat
from harness.evidence.record import Kind
from harness.instruments.operators import Operator, Operators, TraceOperators
from harness.rank import names, tensors
from harness.rank.callers import users_location
from harness.rank.hooks.events import Call, Forward
from harness.rank.hooks.listener import Listener
from harness.rank.hooks.modules import in_backward
from harness.rank.patching import intercept_operators

_MOST_CALLS = 100_000


@dataclass
class _Origin:
    """The operator that a tensor's NaN or infinity comes from."""

    call: Operator
    was_given: bool  # no operator was seen to make it


class OperatorTracer(Listener[TraceOperators]):
    needs = (
        *(torch_compat.dispatch_mode, torch_compat.current_node),
        *(torch_compat.next_node_number, torch_compat.node_number),
    )

    def install(self) -> None:
        self._calls: list[Operator] = []
        self._modules: list[weakref.ref[nn.Module] | None] = []  # of each call; they get their names at the step
        self._of_nodes: dict[int, tuple[str | None, nn.Module | None]] = {}
        self._origins = WeakIdKeyDictionary()  # by storage
        self._first_origin: _Origin | None = None
        self._hooked = WeakIdKeyDictionary()
        intercept_operators(self._trace)

    def before_forward(self, forward: Forward, model: nn.Module, call: Call) -> None:
        for parameter in model.parameters() if self._is_on else ():
            if parameter.requires_grad and parameter not in self._hooked and not nn.parameter.is_lazy(parameter):
                self._hooked[parameter] = parameter.register_hook(self._note_origin_of)

    def before_backward(self, roots: list[Tensor]) -> None:
        for root in roots:
            self._note_origin_of(root)

    def on_step_skipped(self) -> None:
        self._first_origin = None

    def before_step(self, optimizer: Optimizer) -> None:
        for gradient in tensors.gradients_of(self.observer.optimized).values():
            self._note_origin_of(gradient)

    def after_step(self, optimizer: Optimizer) -> None:
        for parameter in self.observer.optimized.values():
            self._note_origin_of(parameter)

    def step_records(self) -> Iterator[Kind]:
        yield self._record()

    def run_records(self, is_end: bool) -> Iterator[Kind]:
        if is_end and self._is_on:  # the step may never have been taken
            yield self._record()

    @property
    def _is_on(self) -> bool:
        return self.observer.step.number == self.options.step and bool(self.observer.optimizers())

    def _record(self) -> Operators:
        paths = self.observer.names.modules()
        for call, reference in zip(self._calls, self._modules, strict=True):
            if module := reference and reference():
                path = paths.get(names.unwrapped(module), "").rstrip(".")
                call.module = f"{path} ({type(module).__name__})" if path else type(module).__name__
        origin = self._first_origin
        return Operators(
            calls=self._calls, nonfinite=origin.call if origin else None, was_given=bool(origin and origin.was_given)
        )

    def _note_origin_of(self, tensor: Tensor | None) -> None:
        if tensor is not None and not self._first_origin and (storage := _storage(tensor)) is not None:
            self._first_origin = self._origins.get(storage)

    def _trace(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = str(operator).removesuffix(".default")
        is_traced = self._is_on and len(self._calls) < _MOST_CALLS and not self.observer.boundary.inside
        computes = name.startswith("aten.") and not operator.is_view and not name.startswith("aten.set_.")
        if not (is_traced and self.observer.sender.in_rank and computes):
            return operator(*args, **kwargs)
        if "empty" in name:
            return operator(*args, **kwargs).zero_()
        inputs = list(tensors.leaves([args, kwargs]))
        call = self._locate(name)
        call.inputs, nonfinite = (
            _digest(inputs),
            [(tensor, _has_nan(tensor)) for tensor in inputs if _is_nonfinite(tensor)],
        )
        output = operator(*args, **kwargs)
        outputs = list(tensors.leaves(args[0] if output is None and args else output))
        # Attention also returns a random state, which it leaves unwritten if there is no dropout.
        call.outputs = _digest(outputs[:1] if "attention" in name and "backward" not in name else outputs)
        is_mask = any(isinstance(value, float) and math.isinf(value) for value in (*args, *kwargs.values()))
        for tensor in outputs:
            if (storage := _storage(tensor)) is not None:
                origin = self._origin(call, _has_nan(tensor), nonfinite, is_mask) if _is_nonfinite(tensor) else None
                if origin or tensor.nbytes >= storage.nbytes():
                    self._origins[storage] = origin
        return output

    def _origin(
        self, call: Operator, is_nan: bool, nonfinite: list[tuple[Tensor, bool]], is_mask: bool
    ) -> _Origin | None:
        """Returns where a non-finite output comes from: the origin of a non-finite input, or else this operator.

        An infinity that the script asked for, as in `masked_fill(mask, -inf)`, has no origin. If a softmax then makes
        NaN of it, the softmax is the origin.
        """
        given = [
            (self._origins.get(storage), has_nan)
            for one, has_nan in nonfinite
            if (storage := _storage(one)) is not None
        ]
        for origin, has_nan in sorted(given, key=lambda pair: not pair[1]):
            if origin or has_nan:
                return origin or _Origin(call, was_given=True)
        return _Origin(call, was_given=False) if is_nan or not (nonfinite or is_mask) else None

    def _locate(self, name: str) -> Operator:
        if (node := torch_compat.current_node.value()) is not None:
            location, module = self._of_nodes.get(torch_compat.node_number.of(node)(), (None, None))
        else:
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "forward")
            owners = (frame.f_locals.get("self") for frame in frames)
            module = next((owner for owner in owners if isinstance(owner, nn.Module)), None)
            location = users_location(self.observer.assignment.locator)
            # Autograd has made the operator's node by now.
            self._of_nodes.setdefault(torch_compat.next_node_number.value() - 1, (location, module))
        call = Operator(name=name, location=location, in_backward=in_backward(), in_loader=self.observer.is_loading)
        self._calls.append(call)
        self._modules.append(None if module is None else weakref.ref(module))
        return call


def _storage(tensor: Tensor) -> torch.UntypedStorage | None:
    part = tensors.local(tensor)
    return part.untyped_storage() if part.layout == torch.strided and type(part) is Tensor else None


def _digest(values: list[Tensor]) -> int:
    return xxhash.xxh3_64_intdigest(repr(list(map(tensors.digest, values))).encode())


def _is_nonfinite(tensor: Tensor) -> bool:
    return bool(tensors.nonfinite({"": tensor}))


def _has_nan(tensor: Tensor) -> bool:
    return bool(tensors.dense(tensor).isnan().any())
