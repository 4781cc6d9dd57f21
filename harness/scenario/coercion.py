"""Nodes to Python values, led by the type that is expected.

The type says what YAML cannot: that `1.10` is text in `args` but a number in `rtol`, and that `world-size`
is a key of ours while `MY-VAR` under `env` is the user's.
"""

from collections.abc import Iterable, Mapping, Sequence, Set
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel

from harness.scenario.node import Node, canonical

KeyPath = tuple[str | int, ...]


def dotted(path: KeyPath) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".")


class Coercion:
    """Keeps what it met at each path, for the messages about errors there."""

    def __init__(self) -> None:
        self.nodes: dict[KeyPath, Node] = {}
        self.known_keys: dict[KeyPath, list[str]] = {}

    def value(self, node: Node, annotations: Iterable[Any], path: KeyPath) -> Any:
        self.nodes[path] = node
        types = _alternatives(annotations)
        item_types = _arguments(types, (Sequence, Set))
        if node.items is not None:
            return [self.value(item, item_types or [Any], (*path, i)) for i, item in enumerate(node.items)]
        types = [kind for kind in types if not _is(kind, (Sequence, Set))] + item_types  # one value for a list
        if node.entries is None:
            return _scalar(node, types)
        if models := [kind for kind in types if isinstance(kind, type) and _is(kind, BaseModel)]:
            return self._fields(node.entries, models, path)
        if _takes_only_text(types) and [value.is_null for value in node.entries.values()] == [True]:
            return "{" + next(iter(node.entries)) + "}"  # an unquoted placeholder reads as a mapping
        value_types = _alternatives(get_args(kind)[1] for kind in types if _is(kind, Mapping) and get_args(kind))
        return {key: self.value(value, value_types or [Any], (*path, key)) for key, value in node.entries.items()}

    def _fields(self, entries: dict[str, Node], models: list[type[BaseModel]], path: KeyPath) -> dict[str, Any]:
        annotations: dict[str, list[Any]] = {}
        for model in models:
            for name, info in model.model_fields.items():
                annotations.setdefault(info.alias or name, []).append(info.annotation)
        self.known_keys[path] = list(annotations)
        fields = {}
        for key, node in entries.items():
            if key.startswith("x-"):
                continue
            name = canonical(key) if canonical(key) in annotations else key
            if first := self.nodes.get((*path, name)):
                raise node.error(dotted((*path, name)), f"duplicate key, also given at {first.where}; keep one")
            fields[name] = self.value(node, annotations.get(name, [Any]), (*path, name))
            if node.is_null and name in annotations:
                fields[name] = _emptiness(_alternatives(annotations[name]))
        return fields


def _alternatives(annotations: Iterable[Any]) -> list[Any]:
    found = []
    for annotation in annotations:
        origin = get_origin(annotation)
        if origin is Annotated:
            found += _alternatives(get_args(annotation)[:1])
        elif origin in (Union, UnionType):
            found += _alternatives(get_args(annotation))
        else:
            found.append(annotation)
    return found


def _is(annotation: Any, bases: Any) -> bool:
    kind = get_origin(annotation) or annotation
    return isinstance(kind, type) and kind is not str and issubclass(kind, bases)


def _arguments(types: list[Any], bases: Any) -> list[Any]:
    return _alternatives(part for kind in types if _is(kind, bases) for part in get_args(kind) if part is not ...)


def _takes_only_text(types: list[Any]) -> bool:
    def is_text(kind: Any) -> bool:
        literals = get_args(kind) if get_origin(kind) is Literal else [None]
        return kind in (str, Path) or all(isinstance(literal, str) for literal in literals)

    return all(is_text(kind) for kind in types if kind is not NoneType)


def _scalar(node: Node, types: list[Any]) -> Any:
    if node.is_null and (not node.text or NoneType in types):
        return None
    if _takes_only_text(types):
        return node.text
    # pydantic would take `true` for the number 1.
    if isinstance(node.scalar, bool) and {int, float} & set(types) and bool not in types:
        return node.text
    return node.scalar


def _emptiness(types: list[Any]) -> Any:
    """What a key without a value stands for, as when all its lines are commented out."""
    if NoneType in types:
        return None
    if any(_is(kind, Mapping) for kind in types):
        return {}
    return [] if any(_is(kind, (Sequence, Set)) for kind in types) else None
