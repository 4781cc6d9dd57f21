"""Finds the model behind an optimizer, and gives its tensors the names that the user knows."""

import functools
import gc
import weakref
from collections.abc import Iterator, Sequence

from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from harness import torch_compat
from harness.rank import flat_shards
from harness.rank.callers import users_frames

NEEDS = (torch_compat.compiled_module, torch_compat.checkpoint_wrapper)
# The integrations add their frameworks' wrappers by name, since importing one takes seconds.
DDP_WRAPPERS: set[str] = set()
OTHER_WRAPPERS: set[str] = set()


class Names:
    """The names of the script's parameters and modules. Its references are weak, so it keeps no tensor alive."""

    def __init__(self) -> None:
        self._names = WeakIdKeyDictionary()
        self._by_id: dict[int, tuple[weakref.ref[Tensor], str]] = {}  # the same, with cheaper lookups
        self._taken: set[str] = set()
        self._modules = WeakIdKeyDictionary()  # -> the prefix of its tensors' names
        self._models = 0
        self.outside_modules: set[str] = set()  # what an optimizer holds, and no module
        self.stages: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # of a pipeline
        self._variables = WeakIdKeyDictionary()  # a model that is not trained -> its prefix

    def parameters(self) -> dict[str, Tensor]:
        return {name: parameter for parameter, name in self._names.items()}

    def modules(self) -> dict[nn.Module, str]:
        return dict(self._modules.items())

    def buffers(self) -> dict[str, Tensor]:
        return {
            prefix + name: buffer
            for module, prefix in self._modules.items()
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
            if not nn.parameter.is_lazy(buffer)
        }

    def untrained_parameters(self) -> list[Tensor]:
        """The parameters of live models that are not trained."""
        held = (parameter for module in _live_modules() for _, parameter in _trained_of(module))
        return [p for p in held if p not in self._names and not nn.parameter.is_lazy(p)]

    def __contains__(self, parameter: Tensor) -> bool:
        return (known := self._by_id.get(id(parameter))) is not None and known[0]() is parameter

    def __getitem__(self, parameter: Tensor) -> str:
        return self._by_id[id(parameter)][1]

    def knows(self, model: nn.Module) -> bool:
        """Whether it is a trained model, or a part of one."""
        return unwrapped(model) in self._modules

    def prefix_of(self, model: nn.Module) -> str:
        """Returns the prefix of the model's tensor names. An untrained model goes by its variable, as in "teacher."."""
        model = unwrapped(model)
        if model not in self._modules and model not in self._variables:
            name = _variable_of(model) or type(model).__name__
            taken = sum(prefix.rstrip(".").partition("#")[0] == name for prefix in self._variables.values())
            self._variables[model] = f"{name}#{taken + 1}." if taken else f"{name}."
        return str(self._modules.get(model, self._variables.get(model)))

    def learn(self, optimized: Sequence[Tensor], models: Sequence[nn.Module]) -> dict[str, Tensor]:
        """Names the optimizer's parameters and all others in the same models, and returns the newly named ones.

        The model is one that was trained in this step and holds them all, or else is searched for among the live
        modules. The first model's parameters keep their paths, as in "fc.weight". Later models get a prefix, as in
        "Critic#2.fc.weight", and a tensor that is in no module is called "parameter7", say.
        """
        known = set(self._taken)
        unnamed = {id(parameter): None for parameter in optimized if parameter not in self}
        if unnamed:
            whole = [model for model in models if unnamed.keys() <= _ids_in(model)]
            for model in whole[:1] or _owners(list(unnamed)):
                self._add(next((called for called in models if model in called.modules()), model))
        for model in models:
            if unwrapped(model) not in self._modules:
                self._add(model)
        for parameter in (parameter for parameter in optimized if unnamed and parameter not in self):
            self._name(parameter, f"parameter{len(self._taken)}")
            self.outside_modules.add(self[parameter])
        if len(known) == len(self._taken):
            return {}
        return {name: parameter for name, parameter in self.parameters().items() if name not in known}

    def _add(self, model: nn.Module) -> None:
        model = unwrapped(model)
        prefix = self._modules.get(model)
        if prefix is None:
            self._models += 1
            prefix = (
                ""
                if self._models == 1 or self._continues_pipeline(model)
                else f"{type(model).__name__}#{self._models}."
            )
        for path, module in _walk(model, prefix, set()):
            self._modules.setdefault(module, path)
            for name, parameter in _trained_of(module):
                if not nn.parameter.is_lazy(parameter):
                    self._name(parameter, path + name)

    def _continues_pipeline(self, model: nn.Module) -> bool:
        """Whether this is a further pipeline stage, whose names are those of the whole model and need no prefix."""
        return model in self.stages and self._taken.isdisjoint(parameters_in(model))

    def _name(self, parameter: Tensor, name: str) -> None:
        if parameter not in self._names:  # a tied weight keeps its first name
            while name in self._taken:
                name += "'"
            self._names[parameter], self._by_id[id(parameter)] = name, (weakref.ref(parameter), name)
            self._taken.add(name)


def parameters_in(model: nn.Module, prefix: str = "", masters: bool = False) -> dict[str, Tensor]:
    """Returns the parameters by their paths without wrappers. With `masters`, the optimizer's copies stand in."""
    parts = _walk(model, prefix, set())
    held = ((path + name, p) for path, part in parts for name, p in flat_shards.own_parameters(part, masters))
    return {name: parameter for name, parameter in held if not nn.parameter.is_lazy(parameter)}


def _trained_of(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return flat_shards.own_parameters(module, masters=True)


def _ids_in(model: nn.Module) -> set[int]:
    return set(map(id, parameters_in(model, masters=True).values() if flat_shards.is_in_use() else model.parameters()))


def buffers_in(model: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    held = (
        (path + name, b) for path, part in _walk(model, prefix, set()) for name, b in part.named_buffers(recurse=False)
    )
    return {name: buffer for name, buffer in held if not nn.parameter.is_lazy(buffer)}


def _variable_of(model: nn.Module) -> str | None:
    """Returns the name of a variable, or of an attribute of `self`, that holds the model in the user's frames."""
    for frame in users_frames():
        attributes = getattr(frame.f_locals.get("self"), "__dict__", {})
        for name, value in (*frame.f_locals.items(), *attributes.items(), *frame.f_globals.items()):
            if name != "self" and issubclass(type(value), nn.Module) and unwrapped(value) is model:
                return str(name)
    return None


def _owners(wanted: list[int]) -> Iterator[nn.Module]:
    """Yields the modules that own these parameters, given by id, in an order that all ranks agree on.

    A parameter's owner is the live module that holds it with the most of the others, and the smallest of those. For
    `SGD(model.head.parameters())`, that is `model.head` and not `model`.
    """
    held = [(module, _ids_in(module)) for module in _live_modules()]
    for parameter in list(wanted):
        holders = [(module, ids) for module, ids in held if parameter in ids] if parameter in wanted else []
        if holders:
            module, ids = max(holders, key=lambda pair: (len(pair[1].intersection(wanted)), -len(pair[1])))
            wanted = [other for other in wanted if other not in ids]
            yield module


def _live_modules() -> list[nn.Module]:
    return [item for item in gc.get_objects() if issubclass(type(item), nn.Module) and "training" in vars(item)]


def _walk(module: nn.Module, path: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    module = unwrapped(module)
    if id(module) not in seen:
        seen.add(id(module))
        yield path, module
        for name, child in module.named_children():
            yield from _walk(child, f"{path}{name}.", seen)


def is_ddp_wrapper(module: nn.Module) -> bool:
    return isinstance(module, DistributedDataParallel) or type(module).__name__ in DDP_WRAPPERS


def unwrapped(module: nn.Module) -> nn.Module:
    while is_ddp_wrapper(module) or isinstance(module, _other_wrappers()) or type(module).__name__ in OTHER_WRAPPERS:
        module = next(module.children())
    return module


@functools.cache
def _other_wrappers() -> tuple[type[nn.Module], ...]:
    return DataParallel, FullyShardedDataParallel, *(private.value for private in NEEDS)
