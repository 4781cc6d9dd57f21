"""Follows gradients from the backward pass to the optimizer."""

import itertools
import math
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from harness import torch_compat
from harness.checks.updates.records import LossWeights, PoisonBackward, RecordUpdates, Updates
from harness.evidence.record import Kind
from harness.instruments import rows
from harness.instruments.loss_terms import graph
from harness.rank import flat_shards, names, tensors
from harness.rank.callers import users_location
from harness.rank.flat_shards import parameters_of
from harness.rank.hooks.events import Call, Forward
from harness.rank.hooks.listener import Listener
from harness.rank.patching import Function, Patch

_PLATEAU = Patch("It sees the metric that the scheduler gets.", "torch.optim.lr_scheduler:ReduceLROnPlateau.step")
_SCALERS = ("torch.amp:GradScaler", "torch.distributed.fsdp.sharded_grad_scaler:ShardedGradScaler")
_WHY_SCALING = "It sees whether gradients carry the loss scale."
_SCALING = Patch(_WHY_SCALING, *(f"{scaler}.scale" for scaler in _SCALERS))
_UNSCALING = Patch(_WHY_SCALING, *(f"{scaler}.unscale_" for scaler in _SCALERS))
_ASKING = Patch(_WHY_SCALING, "torch.amp:GradScaler.get_scale")


class BackwardPoisoner(Listener[PoisonBackward]):
    def before_backward(self, roots: list[Tensor]) -> None:
        step = self.observer.step
        if step.number == self.options.step and step.backward_passes + 1 in self.options.passes:
            for root in roots:
                root.register_hook(lambda gradient: gradient * math.nan)


_MOST_PASSES = 64  # in a step
_SAMPLED = 8  # of an optimizer's gradients, to tell whether any changed
_MEANT_SHARE = 1e-3  # a clipping limit above this share of the loss scale may have been scaled on purpose


class UpdateRecorder(Listener[RecordUpdates]):
    needs = (*graph.NEEDS, torch_compat.dropout, torch_compat.batch_norm)

    def install(self) -> None:
        self._record = Updates()
        self._clearing, self._scaling, self._modes = _Clearing(), _Scaling(), _Modes()
        self._samples: int | None = None
        _PLATEAU.wrap(self._note_plateau_metric)

    def before_forward(self, forward: Forward, model: nn.Module, call: Call) -> None:
        if forward.has_parameters:
            self._modes.before_forward(forward, names.unwrapped(model), self._location)
            if forward.with_grad and rows.is_first_stage(arguments := [call.args, call.kwargs]):
                self._samples = len(rows.inputs_in(arguments)[0])

    def after_forward(self, forward: Forward, model: nn.Module, call: Call, output: object) -> None:
        self._modes.after_forward(forward, names.unwrapped(model))

    def before_backward(self, roots: list[Tensor]) -> None:
        number, location = self.observer.step.backward_passes + 1, self._location()
        if number <= _MOST_PASSES:
            is_for_weights = self.observer.step.number > 2 or not graph.reaches_inputs(roots)
            self._clearing.before_backward(self.observer.optimizers(), number, location, is_for_weights)
            terms = [term for _, term in graph.loss_terms(roots)]
            self._record.passes.append(LossWeights(location=location, samples=self._samples, terms=terms))

    def after_backward(self) -> None:
        self._clearing.after_backward()

    def before_clip(self, parameters: list[Tensor]) -> None:
        self._scaling.before_clip(parameters, self._location())

    def on_step_skipped(self) -> None:
        self._record = Updates()
        self._clearing = _Clearing()
        self._scaling.take()

    def before_step(self, optimizer: Optimizer) -> None:
        observer, record = self.observer, self._record
        held = {id(parameter) for one in observer.optimizers() for parameter in parameters_of(one)}
        # Walking the modules is slow, and finds nothing if the optimizers hold every parameter.
        for module in (
            observer.names.modules() if not held.issuperset(map(id, observer.names.parameters().values())) else ()
        ):
            for _, parameter in flat_shards.own_parameters(module, masters=True):
                is_unoptimized = module.training and id(parameter) not in held and parameter in observer.names
                if is_unoptimized and _has_gradient(parameter):
                    record.unoptimized.append(observer.names[parameter])
        record.cleared, record.never_cleared = self._clearing.before_step(optimizer)
        record.clipped_while_scaled = self._scaling.take()
        stepped = set(map(id, observer.optimized.values()))
        for model in map(names.unwrapped, observer.trained_models()):
            if (left_at := self._modes.left_in_eval_mode(model)) and not stepped.isdisjoint(
                map(id, names.parameters_in(model, masters=True).values())
            ):
                record.in_eval_mode = left_at

    def after_step(self, optimizer: Optimizer) -> None:
        self._clearing.after_step(optimizer)

    def step_records(self) -> Iterator[Kind]:
        record, self._record = self._record, Updates()
        record.passes = record.passes if len(record.passes) > 1 else []
        yield record

    def _note_plateau_metric(self, step: Function, scheduler: Any, /, metrics: Any, *args: Any, **kwargs: Any) -> None:
        step(scheduler, metrics, *args, **kwargs)
        value = metrics.detach() if isinstance(metrics, Tensor) else metrics
        self._record.plateau_metrics.setdefault(self._location(), float(value))

    def _location(self) -> str:
        return users_location(self.observer.assignment.locator) or ""


@dataclass
class _BackwardPass:
    number: int
    location: str
    before: dict[Optimizer, list[float]]
    fed: set[Optimizer]  # the optimizers whose gradients this pass changed, and which still hold them


class _Clearing:
    """Finds backward passes whose gradients are lost to zero_grad, and those that add to an earlier step's.

    It compares a few gradient norms of each optimizer around every backward pass. If they are all zero before a pass,
    the earlier passes that fed only this optimizer were cleared. If they are as the last step left them, zero_grad was
    never called.
    """

    def __init__(self) -> None:
        self._passes: list[_BackwardPass] = []
        self._cleared: dict[int, str] = {}
        self._for_inputs: set[str] = set()  # the lines of passes that serve an attack or a saliency map, say
        self._used: weakref.WeakKeyDictionary[Optimizer, list[float]] = weakref.WeakKeyDictionary()
        self._stale: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def before_backward(self, optimizers: list[Optimizer], number: int, location: str, is_for_weights: bool) -> None:
        self._for_inputs.update([] if is_for_weights else [location])
        before = {optimizer: _signature(optimizer) for optimizer in optimizers}
        for optimizer, signature in before.items():
            if self._used.pop(optimizer, None) == signature and any(signature):
                self._stale.add(optimizer)
            if not any(signature):
                self._note_cleared(optimizer)
        self._passes.append(_BackwardPass(number, location, before, set()))

    def after_backward(self) -> None:
        if self._passes and (last := self._passes[-1]).before:
            now = {optimizer: _signature(optimizer) for optimizer in last.before}
            last.fed = {one for one, signature in now.items() if any(signature) and signature != last.before[one]}
            last.before = {}

    def before_step(self, optimizer: Optimizer) -> tuple[dict[int, str], bool]:
        is_stale = optimizer in self._stale and any(optimizer in one.fed for one in self._passes)
        cleared, self._cleared, self._passes = self._cleared, {}, []
        self._stale.discard(optimizer)
        return {number: line for number, line in cleared.items() if line not in self._for_inputs}, is_stale

    def after_step(self, optimizer: Optimizer) -> None:
        self._used[optimizer] = _signature(optimizer)

    def _note_cleared(self, optimizer: Optimizer) -> None:
        self._stale.discard(optimizer)
        for earlier in self._passes:
            if earlier.fed == {optimizer}:
                self._cleared[earlier.number] = earlier.location
            earlier.fed.discard(optimizer)


class _Scaling:
    """Finds gradients that are clipped between GradScaler's scale and its unscale_.

    Clipping counts only if it lowered the norm. It is taken as meant if the script called get_scale first and the norm
    stays large, as in `clip_grad_norm_(parameters, max_norm * scaler.get_scale())`.
    """

    def __init__(self) -> None:
        self._scaler: Any = None  # while the gradients carry its scale
        self._was_asked = False  # whether the script called get_scale before it clipped
        self._clipped: tuple[str, list[Tensor], float] | None = None
        self._found: tuple[str, float] | None = None
        self._get_scale = torch.amp.GradScaler.get_scale
        _SCALING.wrap(self._scale)
        _UNSCALING.wrap(self._unscale)
        _ASKING.wrap(self._ask)

    def before_clip(self, parameters: list[Tensor], location: str) -> None:
        if self._scaler:
            self._clipped = location, parameters, _norm(parameters)

    def take(self) -> tuple[str, float] | None:
        self._settle()
        found, self._found = self._found, None
        return found

    def _scale(self, scale: Function, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        if scaler.is_enabled():
            self._scaler, self._was_asked = scaler, False
        return scale(scaler, *args, **kwargs)

    def _unscale(self, unscale: Function, /, *args: Any, **kwargs: Any) -> Any:
        self._settle()
        return unscale(*args, **kwargs)

    def _ask(self, get_scale: Function, scaler: Any) -> Any:
        self._was_asked |= self._clipped is None
        return get_scale(scaler)

    def _settle(self) -> None:
        if self._clipped:
            (location, parameters, before), scale = self._clipped, self._get_scale(self._scaler)
            after = _norm(parameters)
            if scale > 1 and after < before and not (self._was_asked and after > _MEANT_SHARE * scale):
                self._found = location, scale
        self._scaler = self._clipped = None


class _Modes:
    """Finds models that an evaluation put into eval mode, and that then go on training in it.

    A model counts only if it first trained in training mode, and if the mode matters: it has dropout or BatchNorm, or
    drew random numbers. Its first call in eval mode must be without gradients, or the mode is taken as meant.
    """

    def __init__(self) -> None:
        self._mode_matters: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()
        self._evaluated_at: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._random_state: int | None = None

    def before_forward(self, forward: Forward, model: nn.Module, locate: Callable[[], str]) -> None:
        if model.training:
            self._evaluated_at.pop(model, None)
            if forward.with_grad and model not in self._mode_matters:
                self._random_state = tensors.digest(torch.get_rng_state())
        elif self._mode_matters.get(model) and model not in self._evaluated_at:
            self._evaluated_at[model] = "" if forward.with_grad else locate()

    def after_forward(self, forward: Forward, model: nn.Module) -> None:
        if self._random_state is not None:
            has_drawn = self._random_state != tensors.digest(torch.get_rng_state())
            self._mode_matters[model] = has_drawn or any(map(_depends_on_mode, model.modules()))
            self._random_state = None

    def left_in_eval_mode(self, model: nn.Module) -> str | None:
        location = self._evaluated_at.get(model)
        return location if location and not any(module.training for module in model.modules()) else None


def _depends_on_mode(module: nn.Module) -> bool:
    drops_out = isinstance(module, torch_compat.dropout.value) and module.p > 0
    return module.training and (drops_out or isinstance(module, torch_compat.batch_norm.value))


def _has_gradient(parameter: Tensor) -> bool:
    return parameter.requires_grad and parameter.grad is not None and bool(tensors.dense(parameter.grad).any())


def _signature(optimizer: Optimizer) -> list[float]:
    """The norms of a few gradients. They are all zero only if every gradient is."""
    held = (parameter.grad for group in optimizer.param_groups for parameter in group["params"])
    gradients = sorted((gradient for gradient in held if gradient is not None), key=Tensor.numel)
    norms = (float(tensors.fast_norm(tensors.dense(gradient))) for gradient in gradients)
    return list(itertools.islice(filter(None, norms), _SAMPLED))


def _norm(parameters: list[Tensor]) -> float:
    return math.hypot(*(float(tensors.fast_norm(tensors.dense(p.grad))) for p in parameters if p.grad is not None))
