"""A scenario before validation: values that remember where they stand and how they were typed."""

import difflib
import os
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from harness.errors import UsageError
from harness.scenario import limits


@dataclass(frozen=True)
class Node:
    where: str  # file:line, or the command-line option
    scalar: bool | int | float | str | None = None
    text: str = ""  # the scalar as typed
    items: "list[Node] | None" = None
    entries: "dict[str, Node] | None" = None
    # Measured with aliases expanded, without expanding them.
    depth: int = field(init=False)
    values: int = field(init=False)
    characters: int = field(init=False)

    def __post_init__(self) -> None:
        children = self.items or list((self.entries or {}).values())
        own_characters = len(self.text) + sum(map(len, self.entries or ()))
        object.__setattr__(self, "depth", 1 + max((child.depth for child in children), default=0))
        object.__setattr__(self, "values", 1 + sum(child.values for child in children))
        object.__setattr__(self, "characters", own_characters + sum(child.characters for child in children))
        if self.depth > limits.MAX_DEPTH:
            raise too_deep(self.where)
        if self.values > limits.MAX_VALUES or self.characters > limits.MAX_CHARACTERS:
            raise UsageError(
                f"{self.where}: with its aliases expanded, this is past the limit of {limits.MAX_VALUES:,} values "
                f"or {limits.MAX_CHARACTERS:,} characters; use fewer aliases"
            )

    @property
    def is_scalar(self) -> bool:
        return self.items is None and self.entries is None

    @property
    def is_null(self) -> bool:
        return self.is_scalar and self.scalar is None

    def as_list(self) -> "list[Node]":
        return [self] if self.items is None else self.items

    def key_for(self, name: str) -> str | None:
        """The key of this mapping that spells `name`, in any case and with dashes or underscores."""
        entries = self.entries or {}
        return name if name in entries else next((key for key in entries if canonical(key) == name), None)

    def get(self, name: str) -> "Node | None":
        key = self.key_for(name)
        return self.entries[key] if self.entries and key is not None else None

    def with_entry(self, key: str, value: "Node") -> "Node":
        return Node(self.where, entries={**(self.entries or {}), key: value})

    def without(self, name: str) -> "Node":
        return replace(self, entries={k: v for k, v in (self.entries or {}).items() if canonical(k) != name})

    def describe(self) -> str:
        """What stands here, for "expected X, got Y"."""
        if not self.is_scalar:
            return "a list" if self.items is not None else "a mapping"
        return "no value" if self.is_null else quoted(self.text)

    def error(self, key: str, message: str) -> UsageError:
        """As in "s.yaml:3: seed: ...". The key is left out where the option already names it."""
        if self.where in (f"--set {key}", flag_for(key)):
            key = ""
        shown = key if key.isprintable() else quoted(key)  # or a zero-width space would stay invisible
        return UsageError(": ".join(filter(None, [self.where, shown, message])))


def flag_for(key: str) -> str:
    """`--global-batch` for `workload.global_batch`."""
    return "--" + key.rpartition(".")[2].replace("_", "-")


def from_python(value: Any, where: str, depth: int = 1) -> Node:
    if depth > limits.MAX_DEPTH:
        raise too_deep(where)
    if isinstance(value, Mapping):
        return Node(where, entries={str(key): from_python(item, where, depth + 1) for key, item in value.items()})
    if isinstance(value, list | tuple | range):
        if len(value) > limits.MAX_VALUES:
            raise UsageError(f"{where}: a list of {len(value):,} values is past the limit of {limits.MAX_VALUES:,}")
        return Node(where, items=[from_python(item, where, depth + 1) for item in value])
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if value is None:
        return Node(where)
    if isinstance(value, bool):
        return Node(where, value, str(value).lower())
    if isinstance(value, int | float | str):
        return Node(where, value, checked_text(str(value), where))
    raise UsageError(f"{where}: expected text, numbers, lists and mappings only, got a {type(value).__name__}")


def checked_text(text: str, where: str) -> str:
    """Text becomes arguments, variables and JSON, and none of those can carry these characters."""
    if "\0" in text or text.encode(errors="replace").decode() != text:
        raise UsageError(f"{where}: {quoted(text)} holds a NUL or is not valid Unicode; retype it")
    return text


def too_deep(where: str) -> UsageError:
    return UsageError(f"{where}: lists and mappings nest past the limit of {limits.MAX_DEPTH} levels")


def canonical(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def quoted(text: str) -> str:
    return repr(text if len(text) <= 80 else text[:77] + "...")


def suggestion(word: str, known: Iterable[str], noun: str = "choices") -> str:
    """The tail of a message about an unknown word: the nearest known one, or else all of them."""
    spellings = {canonical(choice): choice for choice in known}
    if nearest := difflib.get_close_matches(canonical(unicodedata.normalize("NFKC", word[:200])), spellings, n=1):
        return f"; did you mean {spellings[nearest[0]]!r}?"
    choices = list(spellings.values())
    if not choices:
        return f"; there are no {noun} here"
    return f"; the {noun} are {', '.join(choices[:30])}{', ...' if len(choices) > 30 else ''}"
