"""The base of all that travels between processes, and records that are looked up by their class."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, SerializeAsAny

from harness.errors import Unverified

_KINDS: dict[str, type["Kind"]] = {}


class Record(BaseModel):
    """Travels between processes as JSON, with NaN and infinity intact."""

    model_config = ConfigDict(ser_json_inf_nan="constants", defer_build=True)


class Kind(Record):
    """A record that is filed under the name of its class."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        _KINDS[cls.__name__] = cls


K = TypeVar("K", bound=Kind)


class NotRecorded(Unverified):
    def __init__(self, kind: type[Kind]) -> None:
        message = f"the ranks did not send the record `{kind.__name__}`, which this check needs"
        super().__init__("not_recorded", message, "Read the ranks' logs. If you wrote the check, declare its recorder.")


def _typed(filed: Mapping[str, Any]) -> dict[str, Kind]:
    return {name: _KINDS[name].model_validate(record) for name, record in filed.items()}


ByKind = Annotated[dict[str, SerializeAsAny[Kind]], BeforeValidator(_typed)]


def by_kind(*records: Kind) -> dict[str, Kind]:
    """Of two of a kind, the later one counts."""
    return {type(record).__name__: record for record in records}


def find(filed: Mapping[str, Kind], kind: type[K]) -> K:
    """Raises NotRecorded, since an empty record would read as a clean one."""
    record = filed.get(kind.__name__)
    if not isinstance(record, kind):
        raise NotRecorded(kind)
    return record


def all_kinds() -> list[type[Kind]]:
    return list(_KINDS.values())
