"""Keys for the models, loaders and moments of a script that are the same in a rank and in one process."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import xxhash
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from torch.utils.weak import WeakIdKeyDictionary

from harness.instruments import datasets, random_states, rows
from harness.rank import names, sizes
from harness.rank.callers import users_line
from harness.rank.flat_shards import parameters_of
from harness.rank.hooks.events import Epoch, Fetch, Forward
from harness.rank.hooks.observer import Observer


class Places:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._counts: Counter[str] = Counter()
        self._models, self._loaders = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._datasets: dict[str, datasets.ByDataset[str]] = defaultdict(datasets.ByDataset)
        self._own_generators: dict[str, random_states.Generator] = {}

    def next_of(self, event: str) -> str:
        self._counts[event] += 1
        return f"{event} #{self._counts[event]}"

    def model(self, model: nn.Module) -> str:
        """Returns a key from the model's class and parameter names, which is the same with or without a wrapper."""
        model = names.unwrapped(model)
        if model not in self._models:
            paths = xxhash.xxh3_64_hexdigest(repr(sorted(names.parameters_in(model))).encode())
            kind = type(model).__name__.removeprefix("FSDP")
            self._models[model] = self.next_of(f"{kind} {paths} {self.is_optimized(model)}")
        return str(self._models[model])

    def models(self) -> Iterator[tuple[nn.Module, str]]:
        return iter(list(self._models.items()))

    def is_optimized(self, model: nn.Module) -> bool:
        """Also if the script has deleted the optimizer by now, as to make room for a last evaluation."""
        observer, known = self._observer, self._observer.names
        held = {id(parameter) for optimizer in observer.optimizers() for parameter in parameters_of(optimizer)}
        return any(
            id(parameter) in held or (parameter in known and known[parameter] in observer.ever_optimized)
            for parameter in names.parameters_in(model, masters=True).values()
        )

    def state(self, forward: Forward, model: nn.Module) -> str:
        return f"{self.model(model)} {forward.with_grad}"

    def call(self, forward: Forward, model: nn.Module) -> str:
        return f"{self.state(forward, model)} {names.unwrapped(model).training} {users_line()}"

    def begin_epoch(self, epoch: Epoch) -> None:
        site = f"{epoch.site} {torch.is_grad_enabled()}"
        self._loaders[epoch] = self._datasets[site].get(epoch.loader.dataset, lambda: self.next_of(site))

    def loader(self, epoch: Epoch) -> str:
        return str(self._loaders[epoch])

    def generators(self, search: bool = False) -> dict[str, random_states.Generator]:
        """With `search`, the script's own are looked for again."""
        if search:
            self._own_generators |= random_states.find_own()
        return random_states.global_ones(self._observer.device) | self._own_generators


def dataset_key(loader: DataLoader[Any]) -> str | None:
    size = sizes.length(loader.dataset)
    return None if size is None else f"{type(loader.dataset).__name__} {size}"


def samples_in(fetch: Fetch) -> int | None:
    if fetch.indices is not None:
        return len(fetch.indices)
    inputs = rows.inputs_in(fetch.batch)
    return min(len(inputs[0]), fetch.epoch.loader.batch_size or len(inputs[0])) if inputs else None


def settings_of(optimizer: Optimizer) -> list[dict[str, list[float]]]:
    """The numbers in each parameter group: the learning rate, the weight decay and so on."""
    return [
        {key: numbers for key, value in group.items() if key != "params" and (numbers := _numbers(value))}
        for group in optimizer.param_groups
    ]


def _numbers(value: Any) -> list[float]:
    parts = value if isinstance(value, tuple | list) else [value]
    are_numbers = all(
        (isinstance(part, int | float) and not isinstance(part, bool))
        or (isinstance(part, torch.Tensor) and part.numel() == 1)
        for part in parts
    )
    return [float(part) for part in parts] if are_numbers else []
