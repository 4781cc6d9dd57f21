"""YAML text or Python data to `YamlValue`s, which remember where they stand and how they were typed."""

import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import yaml

from harness.errors import UsageError
from harness.scenario import limits
from harness.scenario.spelling import canonical, quoted
from harness.wording import size


@dataclass(frozen=True)
class YamlValue:
    where: str  # file:line, or the command-line option
    scalar: bool | int | float | str | None = None
    text: str = ""  # the scalar as typed
    items: "list[YamlValue] | None" = None
    entries: "dict[str, YamlValue] | None" = None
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

    def as_list(self) -> "list[YamlValue]":
        return [self] if self.items is None else self.items

    def key_for(self, name: str) -> str | None:
        """The key of this mapping that spells `name`, in any case and with dashes or underscores."""
        entries = self.entries or {}
        return name if name in entries else next((key for key in entries if canonical(key) == name), None)

    def get(self, name: str) -> "YamlValue | None":
        key = self.key_for(name)
        return self.entries[key] if self.entries and key is not None else None

    def with_entry(self, key: str, value: "YamlValue") -> "YamlValue":
        return YamlValue(self.where, entries={**(self.entries or {}), key: value})

    def without(self, name: str) -> "YamlValue":
        return replace(self, entries={k: v for k, v in (self.entries or {}).items() if canonical(k) != name})

    def describe(self) -> str:
        """Ends a sentence such as "this must be a number, but it is ..."."""
        if not self.is_scalar:
            return "a list" if self.items is not None else "a mapping"
        return "empty" if self.is_null else quoted(self.text)

    def error(self, key: str, message: str) -> UsageError:
        """As in "s.yaml:3: seed: ...". The key is left out where the option already names it."""
        if self.where in (f"--set {key}", flag_for(key)):
            key = ""
        shown = key if key.isprintable() else quoted(key)  # or a zero-width space would stay invisible
        return UsageError(": ".join(filter(None, [self.where, shown, message])))


def flag_for(key: str) -> str:
    """`--global-batch` for `workload.global_batch`."""
    return "--" + key.rpartition(".")[2].replace("_", "-")


def from_python(value: Any, where: str, depth: int = 1) -> YamlValue:
    if depth > limits.MAX_DEPTH:
        raise too_deep(where)
    if isinstance(value, Mapping):
        return YamlValue(where, entries={str(key): from_python(item, where, depth + 1) for key, item in value.items()})
    if isinstance(value, list | tuple | range):
        if len(value) > limits.MAX_VALUES:
            raise UsageError(
                f"{where}: a list of {len(value):,} values is past the limit of {limits.MAX_VALUES:,}; shorten it"
            )
        return YamlValue(where, items=[from_python(item, where, depth + 1) for item in value])
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if value is None:
        return YamlValue(where)
    if isinstance(value, bool):
        return YamlValue(where, value, str(value).lower())
    if isinstance(value, int | float | str):
        return YamlValue(where, value, checked_text(str(value), where))
    raise UsageError(
        f"{where}: a scenario holds only text, numbers, lists and dicts, "
        f"but this one holds a value of type {type(value).__name__}"
    )


def checked_text(text: str, where: str) -> str:
    """Text becomes arguments, variables and JSON, and none of those can carry these characters."""
    if "\0" in text or text.encode(errors="replace").decode() != text:
        raise UsageError(f"{where}: {quoted(text)} holds a NUL character or is not valid Unicode; retype it")
    return text


def too_deep(where: str) -> UsageError:
    return UsageError(
        f"{where}: lists and mappings are nested past the limit of {limits.MAX_DEPTH} levels; nest them less deeply"
    )


_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
# Unlike YAML 1.1, `1e-5` is a number, `010` is ten, and `1:30` and dates are text.
_INTEGER = re.compile(r"[-+]?[0-9]+(_[0-9]+)*")
_FLOAT = re.compile(r"[-+]?([0-9]+(_[0-9]+)*\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_HEXADECIMAL = re.compile(r"0x[0-9a-fA-F]+")
_LONGEST_NUMBER = 100
_NO_BREAK_SPACE = "there is a no-break space (U+00A0) here; use ordinary spaces, or quote the text"
_CURLY_QUOTES = ("\u2018", "\u201c", "\u201e")
_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {None, "!", *(_TAG + name for name in ("str", "int", "float", "bool", "null", "seq", "map"))}


def decode(data: bytes, name: str) -> str:
    if len(data) > limits.MAX_BYTES:
        raise UsageError(f"{name}: the file is past the limit of {size(limits.MAX_BYTES)}; split it into several")
    try:
        # YAML and JSON tell UTF-8, UTF-16 and UTF-32 apart by the same rule. A byte order mark may be doubled.
        return data.decode(json.detect_encoding(data)).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{name}:{line}: this is not {error.encoding.upper()} text; save the file as UTF-8") from None


def parse(text: str, where: Callable[[int], str]) -> YamlValue:
    """The one document in `text`; a null value if there is none."""
    first, *others = parse_all(text, where) or [YamlValue(where(1))]
    if others:
        raise others[0].error("", "this must be one value, but a second YAML document starts here; remove the `---`")
    return first


def parse_all(text: str, where: Callable[[int], str]) -> list[YamlValue]:
    """The documents in `text` that are not empty. `where` labels a line, counted from 1."""
    lines = re.split("\r\n|[\r\n\x85\u2028\u2029]", text)
    try:
        return _ValueBuilder(text, where).documents()
    except yaml.MarkedYAMLError as error:
        # An unclosed bracket or quote is noticed far from where it opens.
        unclosed = re.search("flow|quoted|simple key", error.context or "")
        mark = error.context_mark if unclosed and error.context_mark else error.problem_mark
        number = min(mark.line if mark else 0, len(lines) - 1)
        problem = _syntax_problem(error, lines[number])
        raise UsageError(f"{where(number + 1)}: {problem}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UsageError(
            f"{where(line)}: YAML does not allow the control character U+{error.character:04X}; remove it"
        ) from None
    except (ValueError, OverflowError) as error:  # an escape such as "\UFFFFFFFF"
        raise UsageError(
            f"{where(1)}: a backslash escape is not valid ({error}); put that text in single quotes"
        ) from None


def _syntax_problem(error: yaml.MarkedYAMLError, line: str) -> str:
    if "'\\t'" in (error.problem or "") or line.lstrip(" ").startswith("\t"):
        return "YAML does not allow a tab here; use spaces"
    if "\xa0" in line:
        return _NO_BREAK_SPACE
    if line.lstrip().startswith("```"):
        return "this line is a Markdown code fence; remove the lines with ```"
    problem = f"this is not valid YAML ({', '.join(filter(None, [error.context, error.problem]))})"
    if "mapping values are not allowed" in (error.problem or ""):
        return f"{problem}; check the indentation, put a space after each key's colon, and quote text that holds ': '"
    if "flow" in (error.context or "") and re.search(r"[^\s\[,\"']\{|\}[^\s\],\"']", line):
        return f'{problem}; quote text that holds braces, as in "--seed={{seed}}"'
    return f"{problem}; check the indentation, brackets and quotes"


def _plain_scalar(text: str) -> bool | int | float | str | None:
    if text in ("", "~", "null", "Null", "NULL"):
        return None
    if len(text) > _LONGEST_NUMBER:
        return text
    if _INTEGER.fullmatch(text):
        return int(text)
    if _HEXADECIMAL.fullmatch(text):
        return int(text, 16)
    if _FLOAT.fullmatch(text):
        return float(text)
    return _BOOLEANS.get(text.lower(), text)


def _refuse_typography(unquoted: str, where: str) -> None:
    """Text from a web page or a word processor looks like YAML, but reads as one long word."""
    if "\xa0" in unquoted:
        raise UsageError(f"{where}: {_NO_BREAK_SPACE}")
    if unquoted.startswith(_CURLY_QUOTES):
        raise UsageError(f"{where}: {quoted(unquoted)} starts with a curly quote; use straight quotes")


class _ValueBuilder:
    """Works on PyYAML's events. Its `compose_all` would refuse an anchor that is redefined, or that documents share."""

    def __init__(self, text: str, where: Callable[[int], str]) -> None:
        self._events = yaml.parse(text, Loader=yaml.SafeLoader)
        self._label = where
        self._anchors: dict[str, YamlValue] = {}

    def documents(self) -> list[YamlValue]:
        roots = [self._value(event, 1) for event in self._events if isinstance(event, yaml.NodeEvent)]
        return [root for root in roots if not root.is_null]

    def _value(self, event: yaml.Event, depth: int) -> YamlValue:
        assert isinstance(event, yaml.NodeEvent) and event.start_mark
        where = self._label(event.start_mark.line + 1)
        if depth > limits.MAX_DEPTH:
            raise too_deep(where)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise UsageError(
                    f"{where}: the alias *{event.anchor} refers to no earlier value; "
                    f"mark one above with &{event.anchor}, or quote text that starts with *"
                )
            return self._anchors[event.anchor]
        tag = getattr(event, "tag", None)
        if tag not in _PLAIN_TAGS:
            raise UsageError(
                f"{where}: a scenario may not use the YAML tag {quoted(str(tag))}; remove it, or quote the text"
            )
        if isinstance(event, yaml.ScalarEvent):
            text = checked_text(event.value, where)
            if not event.style:
                _refuse_typography(text, where)
            is_text = bool(event.style) if tag is None else tag in ("!", _TAG + "str")
            value = YamlValue(where, text if is_text else _plain_scalar(text), text)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = YamlValue(where, items=self._children(depth))
        else:
            value = YamlValue(where, entries=_entries(self._children(depth)))
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _children(self, depth: int) -> list[YamlValue]:
        children = []
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            children.append(self._value(event, depth + 1))
        return children


def _entries(keys_and_values: list[YamlValue]) -> dict[str, YamlValue]:
    own: dict[str, YamlValue] = {}
    merged: dict[str, YamlValue] = {}
    for key, value in zip(keys_and_values[::2], keys_and_values[1::2], strict=True):
        if not key.is_scalar:
            raise key.error("", f"a key must be text, but this one is {key.describe()}; quote text that holds braces")
        if key.text == "<<":
            # By identity, or one large anchor named many times would be copied as often.
            for source in {id(source): source for source in value.as_list()}.values():
                if source.entries is None:
                    raise key.error("<<", f"only a mapping can be merged, but this is {source.describe()}")
                merged = source.entries | merged
        elif key.text in own:
            raise key.error(key.text, f"this key is already given at {own[key.text].where}; keep only one")
        else:
            own[key.text] = replace(value, where=key.where)
    return merged | own
