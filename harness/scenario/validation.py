"""Validates a YAML value against a pydantic model, and words the errors for whoever wrote the file.

The model's types say what YAML cannot: that `1.10` is text in `args` but a number in `rtol`, and that `world-size`
is a key of ours while `MY-VAR` under `env` is the user's.
"""

import re
from collections.abc import Iterable, Mapping, Sequence, Set
from pathlib import Path
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError

from harness.errors import UsageError
from harness.scenario.model import Scenario
from harness.scenario.options import NO_VALUE
from harness.scenario.spelling import canonical, nearest, suggestion
from harness.scenario.workload import WrittenWorkload
from harness.scenario.yaml_reader import YamlValue
from harness.wording import count

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

ModelT = TypeVar("ModelT", bound=BaseModel)

_MOST_ERRORS = 10
_TYPE_NAMES = {
    "int": "a whole number",
    "float": "a number",
    "finite": "a finite number",
    "bool": "true or false",
    "string": "text",
    "list": "a list",
    "tuple": "a list",
    "dict": "a mapping of keys to values",
    "model": "a mapping of keys to values",
}
_OTHER_TOOLS_WORDS = {
    **dict.fromkeys(("nproc", "nprocs", "num_processes", "ranks", "devices", "gpus"), "world_size"),
    **dict.fromkeys(("nnodes", "num_nodes"), "nodes"),
    **dict.fromkeys(("batch", "batch_size"), "global_batch"),
    **dict.fromkeys(("nproc_per_node", "gpus_per_node", "ntasks_per_node"), "ranks_per_node"),
    "max_steps": "steps",
    "environment": "env",
}
_BOUNDS = {"ge": "at least", "gt": "more than", "le": "at most", "lt": "less than"}


KeyPath = tuple[str | int, ...]


def dotted(path: KeyPath) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".")


class Coercion:
    """Keeps what it met at each path, for the messages about errors there."""

    def __init__(self) -> None:
        self.written: dict[KeyPath, YamlValue] = {}
        self.known_keys: dict[KeyPath, list[str]] = {}

    def value(self, written: YamlValue, annotations: Iterable[Any], path: KeyPath) -> Any:
        self.written[path] = written
        types = _alternatives(annotations)
        item_types = _arguments(types, (Sequence, Set))
        if written.items is not None:
            return [self.value(item, item_types or [Any], (*path, i)) for i, item in enumerate(written.items)]
        types = [kind for kind in types if not _is(kind, (Sequence, Set))] + item_types  # one value for a list
        if written.entries is None:
            return _scalar(written, types)
        if models := [kind for kind in types if isinstance(kind, type) and _is(kind, BaseModel)]:
            return self._fields(written.entries, models, path)
        if _takes_only_text(types) and [value.is_null for value in written.entries.values()] == [True]:
            return "{" + next(iter(written.entries)) + "}"  # an unquoted placeholder reads as a mapping
        value_types = _alternatives(get_args(kind)[1] for kind in types if _is(kind, Mapping) and get_args(kind))
        return {key: self.value(value, value_types or [Any], (*path, key)) for key, value in written.entries.items()}

    def _fields(self, entries: dict[str, YamlValue], models: list[type[BaseModel]], path: KeyPath) -> dict[str, Any]:
        annotations: dict[str, list[Any]] = {}
        for model in models:
            for name, info in model.model_fields.items():
                annotations.setdefault(info.alias or name, []).append(info.annotation)
        self.known_keys[path] = list(annotations)
        fields = {}
        for key, written in entries.items():
            if key.startswith("x-"):
                continue
            name = canonical(key) if canonical(key) in annotations else key
            if first := self.written.get((*path, name)):
                raise written.error(dotted((*path, name)), f"this key is already given at {first.where}; keep only one")
            fields[name] = self.value(written, annotations.get(name, [Any]), (*path, name))
            if written.is_null and name in annotations:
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


def _scalar(written: YamlValue, types: list[Any]) -> Any:
    if written.is_null and (not written.text or NoneType in types):
        return None
    if _takes_only_text(types):
        return written.text
    # pydantic would take `true` for the number 1.
    if isinstance(written.scalar, bool) and {int, float} & set(types) and bool not in types:
        return written.text
    return written.scalar


def _emptiness(types: list[Any]) -> Any:
    """What a key without a value stands for, as when all its lines are commented out."""
    if NoneType in types:
        return None
    if any(_is(kind, Mapping) for kind in types):
        return {}
    return [] if any(_is(kind, (Sequence, Set)) for kind in types) else None


def validate(written: YamlValue, model: type[ModelT], path: KeyPath = ()) -> ModelT:
    """`path` is where the value stands in the scenario."""
    coercion = Coercion()
    try:
        return model.model_validate(coercion.value(written, [model], path))
    except ValidationError as error:
        located = [(_locate(details, path, coercion), details) for details in error.errors(include_url=False)]
    # Each branch of a union reports; the one that got furthest is the one that was meant.
    passed_through = {place[:length] for place, _ in located for length in range(len(place))}
    messages: dict[KeyPath, str] = {}
    for place, details in located:
        if place not in passed_through and place not in messages:
            messages[place] = str(coercion.written[place].error(dotted(place), _explain(details, place, coercion)))
    lines = [messages[place] for place in coercion.written if place in messages]
    if len(lines) > _MOST_ERRORS:
        lines[_MOST_ERRORS:] = [f"This list leaves out {count(len(lines) - _MOST_ERRORS, 'more error')}."]
    raise UsageError("\n".join(lines))


def _locate(details: "ErrorDetails", path: KeyPath, coercion: Coercion) -> KeyPath:
    """pydantic's path, less the parts that nobody wrote: union branches, and the list around a single value."""
    for part in details["loc"]:
        if (*path, part) in coercion.written:
            path = (*path, part)
    return path


def _explain(details: "ErrorDetails", place: KeyPath, coercion: Coercion) -> str:
    kind, context = details["type"], details.get("ctx", {})
    written = coercion.written[place]
    if kind == "extra_forbidden":
        return _unknown_key(str(details["loc"][-1]), place, coercion.known_keys.get(place[:-1], []))
    if kind == "missing":
        return f"the key {details['loc'][-1]!r} is missing; add it"
    if kind in ("value_error", "assertion_error"):
        return str(context["error"])
    if kind in ("too_short", "string_too_short") and context["min_length"] == 1:
        return NO_VALUE

    def must_be(what: str, remedy: str = "") -> str:
        return f"this must be {what}, but it is {written.describe()}" + (f"; {remedy}" if remedy else "")

    if kind == "model_type" and place[:1] == ("checks",) and len(place) == 2:
        remedy = "to run a check, write its name alone, and to leave it out, remove it"
        return must_be("the check's options, each as `key: value`", remedy)
    if kind in ("literal_error", "enum"):
        meant = nearest(written.text, re.findall("'([^']*)'", context["expected"]))
        return must_be(context["expected"], f"did you mean {meant!r}?" if meant else "")
    for bound, words in _BOUNDS.items():
        if bound in context:
            return must_be(f"{words} {context[bound]:,.12g}")
    if kind.endswith(("_type", "_parsing", "_from_float", "_number")) and (noun := _TYPE_NAMES.get(kind.split("_")[0])):
        if "," in written.text and kind.startswith(("int", "float")):
            return must_be(noun, "write a number without commas, and a list as [a, b]")
        return must_be(f"{noun} or auto" if place[:1] == ("world_size",) else noun)
    return f"{details['msg'][:1].lower()}{details['msg'][1:]}, but it is {written.describe()}"


def _unknown_key(key: str, place: KeyPath, known: list[str]) -> str:
    unknown = "there is no such key"
    if re.search("[:=]", key):
        return f"{unknown}; write a key, a colon, a space and then the value"
    meant = _OTHER_TOOLS_WORDS.get(canonical(key), canonical(key))
    if meant in known:
        return f"{unknown}; did you mean {meant!r}?"
    if len(place) == 1 and meant in WrittenWorkload.model_fields:
        return f"{unknown} at the top level; did you mean 'workload.{meant}'? In a file, indent it under `workload:`"
    if place[:-1] == ("workload",) and meant in Scenario.model_fields:
        return f"{unknown} under `workload`; put {meant} at the top level of the scenario"
    if not known:
        return "this check takes no options; remove the key"
    return unknown + suggestion(key, known, "keys")
