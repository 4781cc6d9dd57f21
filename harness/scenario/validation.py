"""Validates a node against a pydantic model, and words the errors for whoever wrote the file."""

import re
from typing import TYPE_CHECKING, TypeVar

from pydantic import BaseModel, ValidationError

from harness.errors import UsageError
from harness.scenario.coercion import Coercion, KeyPath, dotted
from harness.scenario.model import Scenario
from harness.scenario.node import Node, canonical, suggestion
from harness.scenario.workload import WrittenWorkload

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

ModelT = TypeVar("ModelT", bound=BaseModel)

_MOST_ERRORS = 10
_EXPECTED = {
    "int": "a whole number",
    "float": "a number",
    "finite": "a finite number",
    "bool": "true or false",
    "string": "text",
    "list": "a list",
    "tuple": "a list",
    "dict": "a mapping",
    "model": "a mapping",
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


def validate(node: Node, model: type[ModelT], path: KeyPath = ()) -> ModelT:
    """`path` is where the node stands in the scenario."""
    coercion = Coercion()
    try:
        return model.model_validate(coercion.value(node, [model], path))
    except ValidationError as error:
        located = [(_locate(details, path, coercion), details) for details in error.errors(include_url=False)]
    # Each branch of a union reports; the one that got furthest is the one that was meant.
    passed_through = {place[:length] for place, _ in located for length in range(len(place))}
    messages: dict[KeyPath, str] = {}
    for place, details in located:
        if place not in passed_through and place not in messages:
            messages[place] = str(coercion.nodes[place].error(dotted(place), _explain(details, place, coercion)))
    lines = [messages[place] for place in coercion.nodes if place in messages]
    if len(lines) > _MOST_ERRORS:
        lines[_MOST_ERRORS:] = [f"and {len(lines) - _MOST_ERRORS:,} more"]
    raise UsageError("\n".join(lines))


def _locate(details: "ErrorDetails", path: KeyPath, coercion: Coercion) -> KeyPath:
    """pydantic's path, less the parts that nobody wrote: union branches, and the list around a single value."""
    for part in details["loc"]:
        if (*path, part) in coercion.nodes:
            path = (*path, part)
    return path


def _explain(details: "ErrorDetails", place: KeyPath, coercion: Coercion) -> str:
    kind, context = details["type"], details.get("ctx", {})
    node = coercion.nodes[place]
    got = node.describe()
    if kind == "extra_forbidden":
        return _unknown_key(str(details["loc"][-1]), place, coercion.known_keys.get(place[:-1], []))
    if kind == "model_type" and place[:1] == ("checks",) and len(place) == 2:
        return f"expected options as `key: value`, got {got}; to run a check, name it, and to leave it out, remove it"
    if kind == "missing":
        return f"the key {details['loc'][-1]!r} is required"
    if kind in ("value_error", "assertion_error"):
        return str(context["error"])
    if kind in ("literal_error", "enum"):
        hint = suggestion(node.text, re.findall("'([^']*)'", context["expected"]))
        return f"expected {context['expected']}, got {got}{hint if hint.endswith('?') else ''}"
    if kind in ("too_short", "string_too_short") and context["min_length"] == 1:
        return "expected a value, got none; give one, or remove the key"
    for bound, words in _BOUNDS.items():
        if bound in context:
            return f"expected {words} {context[bound]:,.12g}, got {got}"
    if kind.endswith(("_type", "_parsing", "_from_float", "_number")) and (noun := _EXPECTED.get(kind.split("_")[0])):
        is_flat_list = "," in node.text and kind.startswith(("int", "float"))
        remedy = "; `auto` gives each GPU a rank" * (place[:1] == ("world_size",) and node.text[:1].isalpha())
        return f"expected {noun}, got {got}" + (
            "; use no comma in a number, and [a, b] for a list" * is_flat_list or remedy
        )
    return f"{details['msg'][:1].lower()}{details['msg'][1:]}, got {got}"


def _unknown_key(key: str, place: KeyPath, known: list[str]) -> str:
    if re.search("[:=]", key):
        return "unknown key; write a key, a colon, a space and then the value"
    meant = _OTHER_TOOLS_WORDS.get(canonical(key), canonical(key))
    if meant in known:
        return f"unknown key; did you mean {meant!r}?"
    if len(place) == 1 and meant in WrittenWorkload.model_fields:
        return f"unknown key; did you mean 'workload.{meant}'? It stands indented under workload"
    if place[:-1] == ("workload",) and meant in Scenario.model_fields:
        return f"unknown key; {meant} stands at the top level of the scenario"
    if not known:
        return "unknown key; this check takes no options"
    return "unknown key" + suggestion(key, known, "keys")
