"""Scenario keys that the command line sets: `--set KEY=VALUE`, and options such as `--steps`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from harness.errors import UsageError
from harness.scenario import limits
from harness.scenario.checklist import Catalog, known_check
from harness.scenario.model import WrittenDeterminism, WrittenExpectation
from harness.scenario.options import Shorthand
from harness.scenario.spelling import canonical, quoted
from harness.scenario.workload import WrittenWorkload
from harness.scenario.yaml_reader import YamlValue, checked_text, flag_for, from_python, parse, too_deep
from harness.wording import count

_SHORTHANDS: dict[str, type[Shorthand]] = {
    "workload": WrittenWorkload,
    "against": WrittenWorkload,
    "determinism": WrittenDeterminism,
    "expect": WrittenExpectation,
}


@dataclass(frozen=True)
class Override:
    keys: tuple[str, ...]
    value: YamlValue

    @property
    def check(self) -> str | None:
        """The check that it addresses by name."""
        return canonical(self.keys[1]) if len(self.keys) > 1 and canonical(self.keys[0]) == "checks" else None


def read_override(text: str) -> Override:
    key, equals, written = checked_text(text, "--set").partition("=")
    keys = tuple(part.strip() for part in key.split("."))
    if not equals or not all(keys):
        raise UsageError(f"--set: this must be KEY=VALUE, as in workload.steps=5, but it is {quoted(text)}")
    where = f"--set {key[:80]}"
    if len(keys) > limits.MAX_DEPTH:
        raise too_deep(where)
    if canonical(keys[0]) == "env" and len(keys) > 1:
        # A variable's value is text, whatever YAML would make of it.
        is_quoted = written[:1] in ("'", '"') and written[0] == written[-1]
        value = parse(written, lambda _: where) if is_quoted else YamlValue(where, written, written)
        return Override(("env", ".".join(keys[1:])), value)
    return Override(keys, parse(written, lambda _: where))


def flag_overrides(values: Mapping[str, object]) -> list[Override]:
    """For the dotted keys that have an option of their own. None stands for an option that was not given."""
    given = {key: value for key, value in values.items() if value is not None}
    return [Override(tuple(key.split(".")), from_python(value, flag_for(key))) for key, value in given.items()]


def assign(current: YamlValue, keys: Sequence[str], value: YamlValue, parent: str = "") -> YamlValue:
    """A copy of `current` with `value` at `keys`. Values are never changed in place, since aliases share them."""
    if not keys:
        return value
    key, rest = keys[0], keys[1:]
    if current.items is not None:
        return replace(current, items=_assign_in_list(current.items, keys, value, parent))
    if current.is_scalar and not current.is_null:
        if parent not in _SHORTHANDS:
            raise value.error(
                "", f"{parent} is the single value {current.describe()}, with no keys under it; set {parent} itself"
            )
        current = YamlValue(current.where, entries={_SHORTHANDS[parent].key_of(current.scalar): current})
    if parent != "env":
        key = current.key_for(canonical(key)) or key
    child = (current.entries or {}).get(key, YamlValue(value.where))
    return current.with_entry(key, assign(child, rest, value, canonical(key)))


def assign_option(checks: dict[str, YamlValue], override: Override, catalog: Catalog) -> dict[str, YamlValue]:
    """Sets an option of the check that the override names, and adds the check if it is not listed."""
    value = override.value
    name = known_check(override.keys[1], catalog, value.where)
    options = checks.get(name, YamlValue(value.where))
    if options.is_scalar and not options.is_null and (fields := catalog[name].options.model_fields):
        options = YamlValue(options.where, entries={next(iter(fields)): options})
    options = assign(options, override.keys[2:], value, name)
    return checks | {name: YamlValue(value.where, entries={}) if options.is_null else options}


def _assign_in_list(items: list[YamlValue], keys: Sequence[str], value: YamlValue, parent: str) -> list[YamlValue]:
    if not (keys[0].isdecimal() and len(keys[0]) < 10):
        return [assign(item, keys, value, parent) for item in items or [YamlValue(value.where)]]
    index = int(keys[0])
    if index >= len(items):
        raise value.error("", f"{parent} has no item {index}; it has {count(len(items), 'item')}, numbered from 0")
    return [*items[:index], assign(items[index], keys[1:], value, parent), *items[index + 1 :]]
