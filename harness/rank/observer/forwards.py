"""The forward passes that a step trained on: calls of a whole model that a backward pass then reached."""

import threading
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

from harness.evidence.training import Batch, Elements, Step
from harness.rank.observer import samples, tensors
from harness.rank.observer.clock import Clock
from harness.rank.observer.loaders import Loaders
from harness.rank.patching import Function, wrap

_MOST_FORWARDS = 4096  # between two steps; a long evaluation may keep gradients on


@dataclass
class _Forward:
    model: "weakref.ref[nn.Module]"
    count: int = 0
    rows: list[int] = field(default_factory=list)
    first_input: Tensor | None = None
    batch: Callable[[], Batch] | None = None
    reached: bool = False


class Forwards:
    def __init__(self, clock: Clock, loaders: Loaders, on_start: Callable[[nn.Module], None], detailed: bool) -> None:
        """`detailed` also gathers what only `parity` needs."""
        self.calls = 0
        self.narrow_dtypes: set[torch.dtype] = set()
        self._clock, self._loaders, self._detailed = clock, loaders, detailed
        self._on_start, self._record = clock.own(on_start), clock.own(self._record_forward)
        self._add_loss = clock.own(self._keep_loss)
        self._thread = threading.get_ident()
        self._root: nn.Module | None = None
        self._depth = 0
        self._forwards: list[_Forward] = []
        self._loss: float | None = None
        self._synced: bool | None = None
        register_module_forward_pre_hook(self._before)
        register_module_forward_hook(self._after, with_kwargs=True, always_call=True)
        wrap(torch.autograd, "backward", self._backward)
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")

    def models(self) -> list["weakref.ref[nn.Module]"]:
        return list({id(forward.model()): forward.model for forward in self._forwards if forward.reached}.values())

    def report(self, step: Step) -> None:
        trained = [forward for forward in self._forwards if forward.reached]
        # A GAN runs its generator before the discriminator's step, and trains it after.
        self._forwards = [forward for forward in self._forwards[-8:] if not forward.reached]
        batches = [forward.batch() for forward in trained if forward.batch]
        step.batches = batches if trained else self._loaders.take_unclaimed()
        step.rows = [row for forward in trained for row in forward.rows]
        step.samples = sum(forward.count for forward in trained)
        if not step.samples:
            step.samples = sum(len(batch.indices or batch.rows) for batch in step.batches)
        step.loss, step.ddp_synced = self._loss, self._synced
        self._loss = self._synced = None
        for forward in trained:
            if forward.first_input is not None:
                step.elements = step.elements or Elements()
                samples.add_elements(step.elements, forward.first_input)

    def forget_loss(self) -> None:
        self._loss = None

    def _before(self, module: nn.Module, args: object) -> None:
        if torch.compiler.is_compiling():  # removing the hooks instead would recompile
            return
        self.calls += 1
        if isinstance(module, DistributedDataParallel) and torch.is_grad_enabled():
            self._synced = self._synced or module.require_backward_grad_sync
        if module is self._root:
            self._depth += 1
        elif self._root is None and self._is_model_call(module):
            self._root, self._depth = module, 1
            if torch.is_grad_enabled():
                self._on_start(module)

    def _after(self, module: nn.Module, args: object, *kwargs_and_output: object) -> None:
        if torch.compiler.is_compiling():
            return
        output = kwargs_and_output[-1]
        if self._detailed and isinstance(output, Tensor) and output.requires_grad and output.itemsize == 2:
            self.narrow_dtypes.add(output.dtype)
        if module is self._root:
            self._depth -= 1
            if not self._depth:
                self._root = None
                if torch.is_grad_enabled():
                    self._record(module, [args, *kwargs_and_output[:-1]], output)

    def _is_model_call(self, module: nn.Module) -> bool:
        recomputing = torch._C._current_graph_task_id() != -1
        return not recomputing and threading.get_ident() == self._thread and any(True for _ in module.parameters())

    def _record_forward(self, model: nn.Module, arguments: object, output: object) -> None:
        outputs = list(tensors.leaves(output))
        nodes = [node for tensor in outputs if (node := tensor.grad_fn) is not None]
        if outputs and not nodes:
            return
        forward = _Forward(weakref.ref(model), reached=not outputs)  # nothing can be hooked in an unknown output
        inputs = samples.inputs_in(arguments)
        first = next(tensors.leaves(arguments), None)
        if inputs and first is not None and first.grad_fn is None:  # or this is a later stage of the same model
            forward.count, forward.rows = len(inputs[0]), samples.rows(inputs)
            forward.first_input = inputs[0].clone() if self._detailed else None
        forward.batch = self._loaders.claim(inputs)

        def reach(gradients: object) -> None:
            forward.reached = True
            self._clock.backward_started()

        for node in nodes:
            node.register_prehook(reach)
        self._forwards.append(forward)
        del self._forwards[:-_MOST_FORWARDS]

    def _backward(self, backward: Function, /, tensors: Any, *args: Any, **kwargs: Any) -> None:
        nested = torch._C._current_graph_task_id() != -1
        backward(tensors, *args, **kwargs)
        if not nested:
            self._clock.backward_ended()
            self._add_loss(tensors)

    def _keep_loss(self, roots: object) -> None:
        for root in tensors.leaves(roots):
            if (part := tensors.local(root)).numel() == 1 and part.is_floating_point():
                self._loss = (self._loss or 0.0) + float(part)
