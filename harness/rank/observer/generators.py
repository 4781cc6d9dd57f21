"""The random generators that a script keeps for itself, and the states of any generator."""

import random
import sys
import traceback
from collections.abc import Iterator, Mapping
from types import ModuleType

import numpy as np
import torch
import xxhash

from harness.evidence.position import is_users
from harness.rank.observer import tensors

Generator = torch.Generator | random.Random | np.random.Generator | np.random.RandomState

_KINDS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_DEEPEST = 3


def find_own() -> dict[str, Generator]:
    """By the name of their variable: in the script's running functions, and in its own objects and modules."""
    found: dict[str, Generator] = {}
    seen: set[int] = set()
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if is_users(frame.f_code.co_filename):
            for variables in (frame.f_locals, frame.f_globals):
                found.update(_search(variables, seen, 0))
    return {f"`{name}`": generator for name, generator in found.items()}


def state(generator: Generator) -> int:
    if isinstance(generator, torch.Generator):
        return tensors.digest(generator.get_state())
    if isinstance(generator, np.random.Generator):
        return digest(generator.bit_generator.state)
    return digest(generator.getstate() if isinstance(generator, random.Random) else generator.get_state(legacy=False))


def _search(variables: Mapping[str, object], seen: set[int], depth: int) -> Iterator[tuple[str, Generator]]:
    for name, value in list(variables.items()):
        if id(value) in seen:
            continue
        seen.add(id(value))
        # By type, since a lazy proxy would answer isinstance by loading what it stands for.
        if issubclass(type(value), _KINDS) and not issubclass(type(value), random.SystemRandom):
            yield name, value  # type: ignore[misc]
        elif depth < _DEEPEST and issubclass(type(value), torch.nn.Module):
            for module in value.modules():  # type: ignore[attr-defined]
                yield from _search(vars(module), seen, _DEEPEST)
        elif depth < _DEEPEST and type(value).__dictoffset__ and _is_the_scripts(value):
            yield from _search(vars(value), seen, depth + 1)


def _is_the_scripts(value: object) -> bool:
    module = value if type(value) is ModuleType else sys.modules.get(type(value).__module__)
    return type(module) is ModuleType and is_users(vars(module).get("__file__") or "<built in>")


def digest(value: object) -> int:
    """numpy's repr cuts a long array short, so arrays go in as bytes."""
    if isinstance(value, dict):
        value = [digest(part) for part in value.values()]
    return xxhash.xxh3_64_intdigest(value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode())
