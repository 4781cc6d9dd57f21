"""Holds each step to the base's. Every difference is measured and then undone, so none reaches the next stage."""

import functools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from harness.checks.compare.in_rank import recording
from harness.checks.compare.in_rank.recording import BaseStep, ModelCall, ModelTensors
from harness.checks.compare.pairing import pair
from harness.checks.compare.records import Compared, Gap, Pairs, Quantity, ReplayBase, Setting
from harness.evidence.record import Kind
from harness.instruments import random_states
from harness.instruments.replay import Difference, values
from harness.instruments.replay.recording import Stored, Value, path_of
from harness.instruments.replay.replayer import difference
from harness.instruments.replay.storage import Reader, holds
from harness.rank import flat_shards, tensors
from harness.rank.hooks.events import Call, Forward
from harness.rank.hooks.listener import Listener

_SETTINGS_RTOL = 1e-6  # a learning rate may be kept in float32 on one side
_FINEST_UNIT = torch.finfo(torch.float32).eps  # a float64 model may still meet a float32 value


class _Pairing:
    def __init__(self) -> None:
        self.base_names: dict[str, str] = {}
        self._own: dict[str, list[int]] = {}
        self._base: dict[str, list[int]] = {}

    def add(self, own: Mapping[str, Tensor], base: Mapping[str, Stored]) -> None:
        self._own |= {name: tensors.describe(one).shape for name, one in own.items() if name not in self._own}
        self._base |= {name: stored.whole for name, stored in base.items()}
        self.base_names |= pair(self.extra, self.missing)

    @property
    def extra(self) -> dict[str, list[int]]:
        return {name: shape for name, shape in self._own.items() if name not in self.base_names}

    @property
    def missing(self) -> dict[str, list[int]]:
        paired = set(self.base_names.values())
        return {name: shape for name, shape in self._base.items() if name not in paired}

    def by_base_name(self, own: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {self.base_names[name]: one for name, one in own.items() if name in self.base_names}


class BaseReplayer(Listener[ReplayBase]):
    def install(self) -> None:
        self._folder = Path(self.observer.assignment.scratch, self.options.folder)
        self._reader, self._tensors = Reader(self._folder), ModelTensors(self.observer)
        self._parameters, self._buffers = _Pairing(), _Pairing()
        self._signs = torch.Generator().manual_seed(self.options.perturbation_seed)
        self._call: ModelCall | None = None
        self._first_buffers: dict[str, tuple[str, int]] = {}  # the base's key, and this side's digest
        self._begin(1)

    def _begin(self, number: int) -> None:
        self._of_rank = functools.cache(
            lambda rank: BaseStep.model_validate_json(path_of(self._folder, rank, number).read_bytes())
        )
        self._record = Compared()
        self._calls = self._losses = 0
        self._clipped: set[str] = set()
        self._lacks_gradient: set[str] = set()  # on one side only, so the updates cannot agree

    @property
    def _base(self) -> BaseStep:
        return self._of_rank(self.observer.assignment.rank)

    def before_forward(self, forward: Forward, model: nn.Module, call: Call) -> None:
        if not (forward.with_grad and forward.has_parameters):
            return
        self._take_weights(model)
        self._calls += 1
        if self._calls <= len(self._base.calls):
            self._call = self._base.calls[self._calls - 1]
            self._take_arguments("input", call, self._call.arguments)
            for name, generator in random_states.global_ones(self.observer.device).items():
                if self.options.feeds_inputs and name in self._call.random:
                    random_states.load_state(generator, self._reader.load(self._call.random[name]))

    def after_forward(self, forward: Forward, model: nn.Module, call: Call, output: object) -> None:
        recorded, self._call = self._call, None
        first = recording.first_output(output) if recorded else None
        if recorded and recorded.output and first is not None and list(first.shape) == recorded.output_shape:
            self._measure("output", "", recording.sample(first), self._reader.load(recorded.output))

    def before_loss(self, name: str, call: Call) -> None:
        self._losses += 1
        if self._losses <= len(self._base.losses):
            self._take_arguments("target", call, self._base.losses[self._losses - 1])

    def before_clip(self, parameters: list[Tensor]) -> None:
        gradients = tensors.gradients_of(self._parameters.by_base_name(self._tensors.named(parameters)))
        for name in gradients.keys() - self._clipped:
            if (base := self._recorded("unclipped", name, gradients[name])) is not None:
                self._measure("unclipped", name, gradients[name], base)
        self._clipped.update(gradients)

    def before_step(self, optimizer: Optimizer) -> None:
        self._record.began_late = self._take_weights(None)
        self._record.has_other_random_state = recording.random_state(self.observer.device) != self._base.random_state
        for name, parameter in self._paired_parameters().items() if self.options.perturbation else ():
            _overwrite(parameter, self._recorded("before", name, parameter))
        optimized = self._parameters.by_base_name(self._tensors.named(flat_shards.parameters_of(optimizer)))
        for name, parameter in optimized.items():
            if name in self._base.settings:
                self._take_gradient(name, parameter)
        self._compare_settings(optimizer)

    def after_step(self, optimizer: Optimizer) -> None:
        for name, parameter in self._paired_parameters().items():
            before, after = self._base.before.get(name), self._base.after.get(name)
            if not (before and after) or (before.key == after.key and holds(tensors.local(parameter), after)):
                continue
            start, end = (self._recorded(field, name, parameter) for field in ("before", "after"))
            if start is not None and end is not None and name not in self._lacks_gradient:
                gap = self._measure("update", name, parameter, end)
                gap.weights, gap.reference = gap.reference, _difference(start, end).error
            _overwrite(parameter, end)
            if not self._calls:  # the forward pass is hidden in a compiled function, so this is the last chance
                self._perturb(parameter)
        # A buffer that neither side changes is left alone: it may mean something else there, as an inverted mask does.
        for name, buffer in self._buffers.by_base_name(self._tensors.names.buffers()).items():
            after = self._base.buffers_after.get(name)
            if not (after and after.whole == list(buffer.shape)):
                continue
            has_changed = self._first_buffers.get(name) != (after.key, tensors.digest(buffer))
            if has_changed and (end := self._recorded("buffers_after", name, buffer)) is not None:
                self._measure("buffer", name, buffer, end)
                _overwrite(buffer, end)

    def step_records(self) -> Iterator[Kind]:
        yield self._record
        self._tensors.end_step()
        self._begin(self.observer.step.number + 1)

    def run_records(self, is_end: bool) -> Iterator[Kind]:
        yield Pairs(
            renamed={base: own for own, base in self._parameters.base_names.items() if own != base},
            missing=self._parameters.missing,
            extra=self._parameters.extra,
            missing_buffers=list(self._buffers.missing),
            extra_buffers=list(self._buffers.extra),
        )

    def _paired_parameters(self) -> dict[str, Tensor]:
        return self._parameters.by_base_name(self._tensors.names.parameters())

    def _take_weights(self, model: nn.Module | None) -> bool:
        """Compares and loads the weights that this step has not met yet. Returns whether any had to be changed."""
        parameters, buffers = self._tensors.first_seen_in_step(model)
        self._parameters.add(parameters, self._base.before)
        self._buffers.add(buffers, self._base.buffers_before)
        for name, buffer in self._buffers.by_base_name(buffers).items():
            if name not in self._first_buffers and name in self._base.buffers_before:
                self._first_buffers[name] = self._base.buffers_before[name].key, tensors.digest(buffer)
        has_changed = False
        for name, parameter in self._parameters.by_base_name(parameters).items():
            stored = self._base.before.get(name)
            is_other = stored is not None and not holds(tensors.local(parameter), stored)
            if is_other and (base := self._recorded("before", name, parameter)) is not None:
                has_changed |= self._measure("weights", name, parameter, base).error != 0
                _overwrite(parameter, base)
            self._perturb(parameter)
        return has_changed

    def _take_arguments(self, quantity: Quantity, call: Call, recorded: Value) -> None:
        own = [call.args, call.kwargs]
        if any(leaf.requires_grad and leaf.is_leaf for leaf in tensors.leaves(own)):  # those are overwritten in place
            return
        given = values.lay_over(own, recorded, self._reader.load, resize=False)
        pairs = zip(tensors.leaves(own), tensors.leaves(given), strict=True)
        replaced = [(ours, theirs) for ours, theirs in pairs if ours is not theirs]
        if all(ours.dtype == theirs.dtype for ours, theirs in replaced):
            for ours, theirs in replaced:
                self._measure(quantity, "", ours, theirs)
            if self.options.feeds_inputs:
                call.args, call.kwargs = given

    def _take_gradient(self, name: str, parameter: Tensor) -> None:
        own = parameter.grad
        base = self._recorded("gradients", name, parameter if own is None else own)
        if name in self._record.uncompared or not tensors.local(parameter).numel():
            return
        if own is not None and base is not None:
            self._measure("gradient", name, own, base)
            if own.is_sparse:
                parameter.grad = base.to(own.device).to_sparse(own.sparse_dim())
            else:
                _overwrite(own, base)
                self._perturb(own)
        elif own is not None or base is not None:
            zeros = torch.zeros_like(tensors.local(parameter))
            gap = self._measure("gradient", name, zeros if own is None else own, zeros if base is None else base)
            gap.shard, gap.only_in = tensors.describe(parameter).shard, "base" if own is None else "workload"
            if gap.error:
                self._lacks_gradient.add(name)

    def _compare_settings(self, optimizer: Optimizer) -> None:
        self._record.optimizers = type(optimizer).__name__, self._base.optimizer
        self._record.is_fused = recording.is_fused(optimizer) or self._base.is_fused
        found: dict[str, Setting] = {}
        for own_name, settings in self._tensors.settings(optimizer).items():
            name = self._parameters.base_names.get(own_name, "")
            for key, base in self._base.settings.get(name, {}).items():
                own = settings.get(key, base)
                if len(own) != len(base) or not all(map(_is_close, own, base)):
                    found.setdefault(key, Setting(name=key, tensor=own_name, own=own, base=base, count=0)).count += 1
        for setting in found.values():
            setting.count %= len(self._base.settings)
        self._record.settings = list(found.values())

    def _recorded(self, field: str, name: str, own: Tensor) -> Tensor | None:
        """Returns the part of the base's tensor that this rank holds of its own, however either is sharded."""

        def parts() -> Iterator[Stored | None]:
            for rank in range(self.observer.assignment.spec.world_size):
                yield getattr(self._of_rank(rank), field).get(name)

        stored: Stored | None = getattr(self._base, field).get(name)
        if not stored and (weights := self._base.before.get(name)) and weights.flat:  # this rank held none of it
            stored = next(filter(None, parts()), None)
        if not stored:
            return None
        info = tensors.describe(own)
        block = tensors.block_of(own) if info.sharded and not info.opaque else None
        is_placed_alike = stored.offsets == (block and [one.start for one in block]) and stored.opaque == info.opaque
        if stored.summands == tensors.summands_of(own)[0] and stored.whole == info.shape:
            if is_placed_alike and stored.shape == list(tensors.local(own).shape):
                return self._reader.load(stored)
            if not info.opaque and (whole := self._reader.load_whole(stored, parts())) is not None:
                return whole if block is None else (whole.flatten() if flat_shards.shard_of(own) else whole)[block]
        self._record.uncompared.append(name)
        return None

    def _measure(self, quantity: Quantity, name: str, own: Tensor, base: Tensor) -> Gap:
        found = _difference(tensors.dense(own), base)
        unit = max(torch.finfo(base.dtype).eps, _FINEST_UNIT) if base.is_floating_point() or base.is_complex() else 0
        shard = tensors.describe(own).shard
        gap = Gap(quantity=quantity, tensor=name, error=found.error, reference=found.reference, unit=unit, shard=shard)
        self._record.gaps.append(gap)
        return gap

    def _perturb(self, tensor: Tensor) -> None:
        part = tensors.local(tensor)
        if self.options.perturbation and part.is_floating_point():
            # Several units of a 16-bit dtype would be a change of several percent.
            units = self.options.perturbation if part.itemsize > 2 else math.copysign(1, self.options.perturbation)
            signs = 2.0 * torch.randint(2, part.shape, generator=self._signs, device="cpu") - 1
            part.addcmul_(part, signs.to(part), value=units * max(torch.finfo(part.dtype).eps, _FINEST_UNIT))


def _difference(own: Tensor, base: Tensor) -> Difference:
    """NaN and infinity count as equal where both have the same."""
    found = difference(own, base)
    if math.isfinite(found.error):
        return found
    own = own.to(base.device)
    is_shared = ~base.isfinite() & ((own == base) | (own.isnan() & base.isnan()))
    return difference(own.masked_fill(is_shared, 0), base.masked_fill(is_shared, 0))


def _overwrite(tensor: Tensor, value: Tensor | None) -> None:
    if value is not None and (part := tensors.local(tensor)).layout == torch.strided:
        part.copy_(value)


def _is_close(own: float, base: float) -> bool:
    return math.isclose(own, base, rel_tol=_SETTINGS_RTOL)
