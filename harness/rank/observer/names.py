"""Finds the model behind an optimizer, and gives its tensors the names that the user knows."""

import gc
import weakref
from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor, nn
from torch._dynamo.eval_frame import OptimizedModule
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import ActivationWrapper
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

_WRAPPERS = (DistributedDataParallel, DataParallel, OptimizedModule, ActivationWrapper, FullyShardedDataParallel)


class Names:
    """Holds nothing alive, so the script's memory behaves as it does unobserved."""

    def __init__(self) -> None:
        self._names = WeakIdKeyDictionary()
        self._taken: set[str] = set()
        self._modules = WeakIdKeyDictionary()  # -> the prefix of its tensors' names
        self._models = 0

    def parameters(self) -> dict[str, Tensor]:
        return {name: parameter for parameter, name in self._names.items()}

    def modules(self) -> dict[nn.Module, str]:
        return dict(self._modules.items())

    def buffers(self) -> dict[str, Tensor]:
        return {
            prefix + name: buffer
            for module, prefix in self._modules.items()
            for name, buffer in module._buffers.items()
            if buffer is not None and not nn.parameter.is_lazy(buffer)
        }

    def bystanders(self) -> list[Tensor]:
        """The parameters of live models that are not trained."""
        held = (parameter for module in _live_modules() for parameter in module._parameters.values())
        return [p for p in held if p is not None and p not in self._names and not nn.parameter.is_lazy(p)]

    def of(self, parameter: Tensor) -> str | None:
        name: str | None = self._names.get(parameter)
        return name

    def learn(self, optimized: Sequence[Tensor], called: Iterable["weakref.ref[nn.Module]"]) -> dict[str, Tensor]:
        """Names what an optimizer holds and all else in the same models. Returns the newly named parameters."""
        known = set(self._taken)
        models = [model for reference in called if (model := reference()) is not None]
        unnamed = {id(parameter): None for parameter in optimized if parameter not in self._names}
        if unnamed:
            whole = [model for model in models if unnamed.keys() <= set(map(id, model.parameters()))]
            for model in whole[:1] or _owners(list(unnamed)):
                self._add(model)
        for model in models:
            if _unwrapped(model) not in self._modules:
                self._add(model)
        for parameter in optimized:
            self._name(parameter, f"parameter{len(self._taken)}")
        if len(known) == len(self._taken):
            return {}
        return {name: parameter for name, parameter in self.parameters().items() if name not in known}

    def _add(self, model: nn.Module) -> None:
        model = _unwrapped(model)
        prefix = self._modules.get(model)
        if prefix is None:
            self._models += 1
            prefix = "" if self._models == 1 else f"{type(model).__name__}#{self._models}."
        for path, module in _walk(model, prefix, set()):
            self._modules.setdefault(module, path)
            for name, parameter in module._parameters.items():
                if parameter is not None and not nn.parameter.is_lazy(parameter):
                    self._name(parameter, path + name)

    def _name(self, parameter: Tensor, name: str) -> None:
        if parameter not in self._names:  # a tied weight keeps its first name
            while name in self._taken:
                name += "'"
            self._names[parameter] = name
            self._taken.add(name)


def _owners(wanted: list[int]) -> Iterator[nn.Module]:
    """The smallest live modules that hold the most of these parameters, in an order that all ranks agree on."""
    held = [(module, set(map(id, module.parameters()))) for module in _live_modules()]
    for parameter in list(wanted):
        holders = [(module, ids) for module, ids in held if parameter in ids] if parameter in wanted else []
        if holders:
            module, ids = max(holders, key=lambda pair: (len(pair[1].intersection(wanted)), -len(pair[1])))
            wanted = [other for other in wanted if other not in ids]
            yield module


def _live_modules() -> list[nn.Module]:
    return [item for item in gc.get_objects() if issubclass(type(item), nn.Module) and "_modules" in vars(item)]


def _walk(module: nn.Module, path: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    module = _unwrapped(module)
    if id(module) not in seen:
        seen.add(id(module))
        yield path, module
        for name, child in module._modules.items():
            if child is not None:
                yield from _walk(child, f"{path}{name}.", seen)


def _unwrapped(module: nn.Module) -> nn.Module:
    # Fabric's wrapper goes by its name, since importing Lightning takes seconds.
    while isinstance(module, _WRAPPERS) or type(module).__name__ == "_FabricModule":
        module = next(module.children())
    return module
