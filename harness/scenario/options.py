"""The base of every check's options, and field types that accept what people type."""

import shlex
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict

if TYPE_CHECKING:
    from harness.scenario.job import Job

T = TypeVar("T")


class Options(BaseModel):
    """Give each field a description: it goes into the JSON Schema."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, allow_inf_nan=False)

    def problem(self, job: "Job") -> str | None:
        """Why these options make no sense in this job, with the remedy. It becomes exit 2."""
        return None


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _as_words(value: Any) -> Any:
    try:
        return shlex.split(value) if isinstance(value, str) else value
    except ValueError:
        raise ValueError("a quote is not closed; write the arguments as a list") from None


def _lowercase(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


OneOrMany = Annotated[list[T], BeforeValidator(_as_list)]
AnyCase = Annotated[T, BeforeValidator(_lowercase)]
Arguments = Annotated[list[str], BeforeValidator(_as_words)]  # a list, or one line that is split into words
