"""The `checks` key."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Literal, Protocol

from harness.errors import UsageError
from harness.scenario.options import Options
from harness.scenario.spelling import canonical, quoted, suggestion
from harness.scenario.yaml_reader import YamlValue

ALWAYS = "liveness"  # it runs in every job, whatever the scenario lists

WorkloadKind = Literal["script", "built_in"]


class CatalogEntry(Protocol):
    """What the scenario reader needs of a check's Definition, which lies in a higher layer."""

    @property
    def options(self) -> type[Options]: ...

    @property
    def default_for(self) -> tuple[WorkloadKind, ...]: ...


Catalog = Mapping[str, CatalogEntry]


def known_check(word: str, catalog: Collection[str], where: str) -> str:
    if canonical(word) not in catalog:
        raise UsageError(f"{where}: unknown check {quoted(word)}{suggestion(word, catalog, 'checks')}")
    return canonical(word)


def read_checklist(written: YamlValue, catalog: Catalog) -> dict[str, YamlValue]:
    """Each check's options as written; an empty mapping where it has none."""
    checks: dict[str, YamlValue] = {}
    for word, options in _pairs(written):
        name = known_check(word, catalog, f"{options.where}: checks")
        if name in checks:
            raise options.error(f"checks.{name}", f"listed twice, first at {checks[name].where}; keep one")
        checks[name] = replace(options, entries={}) if options.is_null else options
    if not checks:
        raise written.error("checks", "expected at least one check, got none; list some, or remove the key")
    return checks


def default_checks(is_script: bool, catalog: Catalog) -> list[str]:
    return [name for name, check in catalog.items() if ("script" if is_script else "built_in") in check.default_for]


def default_checklist(is_script: bool, catalog: Catalog, where: str) -> dict[str, YamlValue]:
    return {name: YamlValue(where, entries={}) for name in default_checks(is_script, catalog)}


def split_names(words: Sequence[str]) -> list[str]:
    return [name.strip() for word in words for name in word.split(",") if name.strip()]


def _pairs(written: YamlValue) -> list[tuple[str, YamlValue]]:
    if written.entries is not None:
        return list(written.entries.items())
    if written.is_scalar:
        return [(name, YamlValue(written.where)) for name in split_names([] if written.is_null else [written.text])]
    pairs = []
    for item in written.as_list():
        if item.is_scalar and not item.is_null:
            pairs.append((item.text, YamlValue(item.where)))
        elif item.entries and len(item.entries) == 1:
            pairs += item.entries.items()
        elif item.entries:
            first, second, *_ = item.entries
            raise item.entries[second].error(
                "checks",
                f"{quoted(second)} stands beside {quoted(first)}; "
                "indent an option further than its check's name, and start another check with a dash",
            )
        else:
            raise item.error("checks", f"this must be the name of a check, but it is {item.describe()}")
    return pairs
