"""What both kinds of replay do: take the ranks' weights, compare gradients with theirs, and then take those too.

With the ranks' gradients and settings, the one process's update must give the ranks' weights. Rounding never compounds.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from harness.evidence.record import Kind
from harness.instruments.loss_terms import graph
from harness.instruments.replay import (
    Comparison,
    Difference,
    LacksTensors,
    Replay,
    Replayed,
    places,
    recording,
    storage,
)
from harness.instruments.replay.ranks_step import RanksStep
from harness.instruments.replay.recording import RecordedCall, StepRecording, Stored
from harness.instruments.replay.storage import holds
from harness.rank import names, tensors
from harness.rank.flat_shards import parameters_of
from harness.rank.hooks.events import Call, Epoch, Fetch, Forward
from harness.rank.hooks.listener import Listener
from harness.rank.patching import Function, Patch

ReplayT = TypeVar("ReplayT", bound=Replay)
Pick = Callable[[StepRecording], Stored | None]

_CPU_CHUNK = 1 << 15  # elements whose float64 copies stay in the cache
_GPU_CHUNK = 1 << 22
_LENGTH = Patch("A replay gets the length of the ranks' loader.", "torch.utils.data:DataLoader.__len__", changes=True)


class Replayer(Listener[ReplayT]):
    needs = graph.NEEDS

    source: int  # the rank whose weights it takes
    compared: Sequence[int]

    def install(self) -> None:
        self.folder = Path(self.observer.assignment.scratch, self.options.folder)
        self.reader = storage.Reader(self.folder, self._stop_for_lack)
        self.places = places.Places(self.observer)
        self.record = Replayed()
        self._step = RanksStep(self.folder, self.options, 1)
        self._names = names.Names()  # the observer's own are known only once a step has been taken
        self._before_update: dict[str, Tensor] = {}
        self.training_loaders: dict[str, tuple[str | None, int | None]] = {}
        for step in range(1, self.observer.program.steps + 1):
            self.training_loaders |= recording.read_inputs(self.folder, self.source, step).training_loaders
        self._counts: dict[str, int] = {}
        self._loaded_models: set[str] = set()
        self._updated: dict[int, str] = {}  # the parameters of the last step, by id
        self._just_loaded: dict[int, str] = {}  # the keys of parameters, by id, until the step's first forward pass
        self._own_settings: list[tuple[dict[str, Any], str, Any]] = []
        self._unperturbed: dict[int, tuple[Tensor, Tensor]] = {}
        self._signs = torch.Generator().manual_seed(self.options.perturbation_seed)

    def _stop_for_lack(self) -> None:
        self.observer.note(LacksTensors())
        self.observer.stop_run()

    def of_rank(self, rank: int) -> StepRecording:
        return self._step.of_rank(rank)

    @property
    def recorded(self) -> StepRecording:
        return self.of_rank(self.source)

    def report_ranks_lengths(self) -> None:
        """An epoch of the ranks' batches has as many steps as theirs, and a schedule may count on that."""
        lengths = {dataset: length for dataset, length in self.training_loaders.values() if dataset and length}

        def length(original: Function, loader: DataLoader[Any]) -> Any:
            known = lengths.get(places.dataset_key(loader) or "")
            return known * self.options.repeats if known else original(loader)

        _LENGTH.wrap(length)

    def count(self, key: str) -> int:
        """How often this came up in the step before now."""
        self._counts[key] = self._counts.get(key, -1) + 1
        return self._counts[key]

    def comparison(self, rank: int) -> Comparison:
        if rank not in self.record.ranks:
            self.record.ranks[rank] = Comparison()
        return self.record.ranks[rank]

    def on_optimizer(self, optimizer: Optimizer) -> None:
        self._load_before_compiled_forward()

    def on_epoch(self, epoch: Epoch) -> None:
        self.places.begin_epoch(epoch)

    def on_fetch(self, fetch: Fetch) -> None:
        self._load_before_compiled_forward()

    def on_step_begin(self) -> None:
        self._just_loaded = self._load_optimized_parameters()

    def before_forward(self, forward: Forward, model: nn.Module, call: Call) -> None:
        if (state := self.places.state(forward, model)) not in self._loaded_models:
            self._loaded_models.add(state)
            for parameter, pick in self._recorded_parameters(state, model):
                is_loaded = (stored := pick(self.recorded)) and self._just_loaded.get(id(parameter)) == stored.key
                if not is_loaded and id(parameter) not in self._unperturbed:
                    self._load_recorded(parameter, pick)
        self._just_loaded = {}
        if forward.with_grad and self.options.perturbation:
            self._perturb(model)
        if calls := self.recorded.calls.get(key := self.places.call(forward, model)):
            index = self.count(key) % len(calls)
            self._load_buffers(model, calls[index])
            self.replay_call(forward, call, key, index)

    def replay_call(self, forward: Forward, call: Call, key: str, index: int) -> None:
        raise NotImplementedError

    def before_step(self, optimizer: Optimizer) -> None:
        while self._unperturbed:
            part, original = self._unperturbed.popitem()[1]
            part.copy_(original)
        optimized = self._by_ranks_names()
        if self.options.measures_noise:
            self._measure_noise(tensors.gradients_of(optimized))
        held = {name for rank in self.compared for name in self.of_rank(rank).weights}
        gradients = tensors.gradients_of(optimized)
        self.record.unmatched = [name for name in gradients if name not in held]
        self._prepare_for_reduction(optimized)
        identical = self._identical(gradients, [self.of_rank(rank).gradients for rank in self.compared])
        squares = {name: norm * norm for name, norm in tensors.norms(identical).items()}
        unchanged = {name: Difference(0, square, square) for name, square in squares.items() if math.isfinite(square)}
        for rank in self.compared:
            self.comparison(rank).gradients.update(unchanged)
        for name, parameter in optimized.items():
            if name not in unchanged:
                self._compare_gradient(name, parameter)
                self._take_gradient(name, parameter)
        self._take_settings(optimizer)

    def after_step(self, optimizer: Optimizer) -> None:
        while self._own_settings:  # or a schedule would go on from the ranks' rate
            group, key, value = self._own_settings.pop()
            group[key] = value
        optimized = self._by_ranks_names()
        identical = self._identical(optimized, [self.of_rank(rank).weights for rank in self.compared])
        settled = set() if self._before_update or self.observer.step.in_backward else identical.keys()
        with_gradients = settled & {name for rank in self.compared for name in self.of_rank(rank).gradients}
        self._updated = {id(optimized[name]): name for name in with_gradients}
        for name, parameter in optimized.items():
            if name in settled:
                continue
            updating = [rank for rank in self.compared if name in self.of_rank(rank).gradients]
            stored = {rank: self.of_rank(rank).weights.get(name) for rank in updating}
            # An update inside the backward pass was made before the ranks' gradients could be put in.
            for rank, found in self._differences(parameter, {} if self.observer.step.in_backward else stored).items():
                self.comparison(rank).weights[name] = found
                self._updated[id(parameter)] = name
                if (before := self._before_update.get(name)) is not None and (part := stored[rank]):
                    own = difference(storage.part_of(tensors.dense(parameter), part), storage.part_of(before, part))
                    self.comparison(rank).updates[name] = own.error, self._differences(before, stored)[rank].error
            self._load_recorded(parameter, lambda step, name=name: step.weights.get(name))  # type: ignore[misc]

    def step_records(self) -> Iterator[Kind]:
        yield self.record
        self.record = Replayed()
        self._step = RanksStep(self.folder, self.options, self.observer.step.number + 1)
        self._counts.clear()
        self._loaded_models.clear()
        self._just_loaded = {}

    def _identical(self, own: Mapping[str, Tensor], of_ranks: Sequence[Mapping[str, Stored]]) -> dict[str, Tensor]:
        """Returns the tensors that all these ranks hold whole and with the very same bits, which need no more work."""
        first, *others = of_ranks
        found = {
            name: tensor
            for name, tensor in own.items()
            if (stored := first.get(name)) and stored.offsets is None and not stored.opaque and _is_same(tensor, stored)
        }
        for other in others:  # only the file may differ
            found = {name: one for name, one in found.items() if name in other and other[name][2:] == first[name][2:]}
        return found

    def _whole(self, pick: Pick, rank: int | None = None) -> Tensor | None:
        stored = pick(self.of_rank(self.source if rank is None else rank))
        everyones = (pick(self.of_rank(other)) for other in range(self.options.ranks))
        return self.reader.load_whole(stored, everyones) if stored else None

    def _load_recorded(self, tensor: Tensor, pick: Pick) -> None:
        """Overwrites the tensor with the recorded value that `pick` selects, if that has the same shape."""
        holders = self.compared if self.options.has_stages or self.options.parts else [self.source]
        holder = next((rank for rank in holders if pick(self.of_rank(rank))), self.source)
        stored, part = pick(self.of_rank(holder)), tensors.local(tensor)
        if stored and stored.whole == list(part.shape) and not tensors.is_freed(part) and not holds(part, stored):
            whole = self._whole(pick, holder)
            if whole is not None:
                part.copy_(whole)

    def _recorded_parameters(self, state: str, model: nn.Module) -> Iterator[tuple[Tensor, Pick]]:
        """A model that is split by hand has other layers on the ranks, so its parameters go by their full names."""
        for optimizer in self.observer.optimizers() if self.options.parts else ():
            self._names.learn(parameters_of(optimizer), [model])
        for path, parameter in names.parameters_in(model).items():
            if not self.options.parts:
                yield parameter, functools.partial(self._models_parameter, state, path)
            elif parameter in self._names:
                yield parameter, functools.partial(_named_parameter, self._names[parameter])

    def _models_parameter(self, state: str, path: str, step: StepRecording) -> Stored | None:
        """A pipeline's stages are other models than the whole one, with the same paths in them."""
        models = step.parameters.values() if self.options.has_stages else [step.parameters.get(state, {})]
        return next((held[path] for held in models if path in held), None)

    def _load_before_compiled_forward(self) -> None:
        """Loads the weights now if the forward pass runs in a compiled function, where no hook could load them."""
        if not (self.recorded.forward_seen or self.observer.step.backward_passes):
            self._load_optimized_parameters()

    def _load_optimized_parameters(self) -> dict[int, str]:
        """Returns the keys of those that had the ranks' values already, by their ids."""
        unchanged = {}
        for number, (optimizer, held) in enumerate(
            zip(self.observer.optimizers(), self.recorded.optimizers, strict=False)
        ):
            parameters = parameters_of(optimizer)
            if any(map(nn.parameter.is_lazy, parameters)) or [list(p.shape) for p in parameters] != [
                one.whole for one in held
            ]:
                continue
            for index, (parameter, stored) in enumerate(zip(parameters, held, strict=True)):
                name = self._updated.pop(id(parameter), None)
                if holds(parameter, stored):
                    unchanged[id(parameter)] = stored.key
                    continue
                for rank, found in self._differences(parameter, {self.source: stored} if name else {}).items():
                    self.comparison(rank).between_steps[str(name)] = found
                self._load_recorded(parameter, functools.partial(_optimizers_parameter, number, index))
        return unchanged

    def _load_buffers(self, model: nn.Module, call: RecordedCall) -> None:
        for path, buffer in names.buffers_in(model).items():
            stored, part = call.buffers.get(path), tensors.local(buffer)
            if stored and stored.shape == list(part.shape) and part.layout == torch.strided and not holds(part, stored):
                part.copy_(self.reader.load(stored))

    def _by_ranks_names(self) -> dict[str, Tensor]:
        """Returns the optimized parameters under the names that the ranks gave them.

        A framework may wrap the model only when there are several ranks. If the names differ and the shapes agree, the
        parameters are paired by position.
        """
        own, held = self.observer.optimized, self.recorded.weights
        same_shapes = [list(parameter.shape) for parameter in own.values()] == [
            stored.whole for stored in held.values()
        ]
        return dict(zip(held, own.values(), strict=True)) if same_shapes and own.keys() != held.keys() else own

    def _prepare_for_reduction(self, optimized: Mapping[str, Tensor]) -> None:
        """Settles whether gradients that the ranks reduce inside the step count as their mean or as their sum.

        It is the sum if that lies nearer to this process's gradient, as it does for a loss that is divided by the world
        size. If the optimizer in fact does the other, the updated weights differ.
        """
        unreduced = {
            name: one for name, one in self.recorded.gradients.items() if one.is_unreduced and name in optimized
        }
        self._before_update = {name: tensors.dense(optimized[name]).clone() for name in unreduced}
        of_mean = of_sum = 0.0
        for name, stored in unreduced.items():
            if (own := optimized[name].grad) is not None and stored.whole == list(own.shape):
                mean = self.reader.load(stored)
                of_mean += difference(mean, tensors.dense(own)).error
                of_sum += difference(mean * stored.divisor, tensors.dense(own)).error
        for rank in self.compared if of_sum < of_mean else ():
            held = self.of_rank(rank).gradients
            held.update({name: stored._replace(divisor=1) for name, stored in held.items() if stored.is_unreduced})

    def _compare_gradient(self, name: str, parameter: Tensor) -> None:
        holders = [rank for rank in self.compared if _has_elements(self.of_rank(rank).weights.get(name))]
        stored = {rank: self.of_rank(rank).gradients.get(name) for rank in holders}
        found = {} if parameter.grad is None else self._differences(parameter.grad, stored)
        for rank in holders:
            comparison = self.comparison(rank)
            if rank in found:
                comparison.gradients[name] = found[rank]
                if (own := stored[rank]) and (own.sparse or own.parts):
                    comparison.summed_late.append(name)
            elif parameter.grad is not None:
                (comparison.uncompared if stored[rank] else comparison.missing).append(name)
            elif stored[rank]:
                comparison.extra.append(name)

    def _take_gradient(self, name: str, parameter: Tensor) -> None:
        # A rank's shard of a flat parameter may hold nothing of this one.
        ranks = (*self.compared, *(range(self.options.ranks) if name in self.recorded.weights else ()))
        holder = next((rank for rank in ranks if _has_elements(self.of_rank(rank).weights.get(name))), None)
        if holder is None:
            return
        stored = self.of_rank(holder).gradients.get(name)
        if stored and stored.offsets is None and parameter.grad is not None and _is_same(parameter.grad, stored):
            return
        whole = self._whole(lambda step: step.gradients.get(name), holder)
        if stored is None:
            parameter.grad = None
        elif whole is not None and whole.shape == parameter.shape:
            if stored.sparse:
                parameter.grad = whole.to(parameter.device).to_sparse(1)
            else:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                tensors.local(parameter.grad).copy_(whole)

    def _take_settings(self, optimizer: Optimizer) -> None:
        own = places.settings_of(optimizer)
        for rank in self.compared:
            theirs = self.of_rank(rank).settings
            for key in {key for group in own for key in group} if len(own) == len(theirs) else ():
                sides = [[number for group in side for number in group.get(key, ())] for side in (own, theirs)]
                if sides[0] != sides[1] and len(sides[0]) == len(sides[1]):
                    self.comparison(rank).settings[key] = sides[0], sides[1]
        for key in self.comparison(self.source).settings:
            for group, theirs_of_group in zip(optimizer.param_groups, self.recorded.settings, strict=True):
                if key in group and key in theirs_of_group:
                    self._own_settings.append((group, key, group[key]))
                    group[key] = _like(group[key], theirs_of_group[key])

    def _differences(self, own: Tensor, stored: Mapping[int, Stored | None]) -> dict[int, Difference]:
        """For each rank whose part can be placed. Replicas with the same bits are compared once."""
        whole, found = tensors.dense(own), {}
        known: dict[tuple[object, ...], Difference] = {}
        for rank, part in stored.items():
            if part and not part.opaque and part.whole == list(whole.shape):
                if (key := (part.key, *(part.offsets or ()))) not in known:
                    known[key] = self._difference(storage.part_of(whole, part), part)
                found[rank] = known[key]
        return found

    def _difference(self, own: Tensor, stored: Stored) -> Difference:
        if _is_same(own, stored) and own.is_floating_point() and math.isfinite(norm := float(tensors.fast_norm(own))):
            return Difference(error=0, reference=norm**2, own=norm**2)
        return difference(self.reader.load(stored), own)

    def _perturb(self, model: nn.Module) -> None:
        for parameter in names.parameters_in(model).values():
            part = tensors.local(parameter)
            if id(parameter) not in self._unperturbed and part.is_floating_point():
                self._unperturbed[id(parameter)] = part, part.clone()
                signs = 2.0 * torch.randint(2, part.shape, generator=self._signs, device="cpu") - 1
                part.addcmul_(part, signs.to(part), value=self.options.perturbation * torch.finfo(part.dtype).eps)

    def _measure_noise(self, gradients: Mapping[str, Tensor]) -> None:
        path = self.folder / f"unperturbed-{self.source}-step-{self.observer.step.number}.safetensors"
        own = {name: _real(tensors.dense(gradient)) for name, gradient in gradients.items()}
        if not self.options.perturbation:
            save_file(
                {name: part.to("cpu", memory_format=torch.contiguous_format, copy=True) for name, part in own.items()},
                path,
            )
        elif path.exists():
            stored: Any = safe_open(path, "pt")
            self.record.noise = {
                name: difference(own[name], stored.get_tensor(name)) for name in own.keys() & stored.keys()
            }


def difference(own: Tensor, reference: Tensor) -> Difference:
    sums = torch.zeros(3, dtype=torch.float64, device=reference.device)
    chunk = _CPU_CHUNK if reference.is_cpu else _GPU_CHUNK
    pairs = zip(_real(own).flatten().split(chunk), _real(reference).flatten().split(chunk), strict=True)
    for own_chunk, reference_chunk in pairs:
        ours, theirs = own_chunk.to(reference.device, torch.float64), reference_chunk.double()
        sums += torch.stack([vector.dot(vector) for vector in (ours - theirs, theirs, ours)])
    return Difference(*sums.tolist())


def _is_same(own: Tensor, stored: Stored) -> bool:
    """Whether it has the stored bits, so that nothing need be loaded. On a GPU, hashing would cost as much."""
    is_plain = (
        type(own) in (Tensor, nn.Parameter) and own.layout == torch.strided and tensors.device_of(own).type == "cpu"
    )
    return (
        is_plain
        and not (stored.parts or stored.sparse)
        and tensors.dtype_name(own.dtype) == stored.dtype
        and holds(own, stored)
    )


def _has_elements(stored: Stored | None) -> bool:
    return stored is not None and not (stored.flat and stored.shape == [0])


def _named_parameter(name: str, step: StepRecording) -> Stored | None:
    return step.by_name.get(name)


def _optimizers_parameter(number: int, index: int, step: StepRecording) -> Stored | None:
    held = step.optimizers[number] if number < len(step.optimizers) else []
    return held[index] if index < len(held) else None


def _like(own: Any, numbers: Sequence[float]) -> Any:
    if isinstance(own, tuple | list):
        return type(own)(_like(part, [number]) for part, number in zip(own, numbers, strict=True))
    if isinstance(own, Tensor):
        return torch.full_like(own, numbers[0])
    return int(numbers[0]) if isinstance(own, int) and numbers[0].is_integer() else numbers[0]


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
