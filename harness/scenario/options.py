"""The base classes and field types of scenario keys and of the options of checks. They accept what people type."""

import re
import shlex
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidatorFunctionWrapHandler,
    WithJsonSchema,
    WrapValidator,
    model_validator,
)

from harness.scenario import limits
from harness.scenario.spelling import canonical, quoted

if TYPE_CHECKING:
    from harness.scenario.job import Job

T = TypeVar("T")

NO_VALUE = "this key has no value; give it one, or remove it"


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
        raise ValueError("a quote is not closed; close it, or write the arguments as a list") from None


def _lowercase(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


OneOrMany = Annotated[list[T], BeforeValidator(_as_list)]
AnyCase = Annotated[T, BeforeValidator(_lowercase)]
ScriptArguments = Annotated[list[str], BeforeValidator(_as_words)]  # a list, or one line that is split into words


class Shorthand(BaseModel):
    """`workload: mlp` stands for `workload: {name: mlp}`."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, allow_inf_nan=False)

    main_key: ClassVar[str]

    @classmethod
    def key_of(cls, value: Any) -> str:
        return cls.main_key

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        if value is None:
            raise ValueError(NO_VALUE)
        return value if isinstance(value, dict | BaseModel) else {cls.key_of(value): value}


AUTO = 0  # the world size that stands for a rank on each GPU

_PRECISIONS = {
    "32-true": ("32", "fp32", "float32"),
    "64-true": ("64", "fp64", "float64"),
    "bf16-mixed": ("bf16", "bfloat16"),
    "16-mixed": ("16", "fp16", "float16"),
}
_MODES = {"strict": ("true", "yes", "on"), "off": ("false", "no")}
_UNITS = {
    **dict.fromkeys(("ms", "msec"), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hour", "hours"), 3600.0),
    **dict.fromkeys(("d", "day", "days"), 86400.0),
}
_AMOUNT = re.compile(r"(-?(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?)\s*([a-z]*)\s*")
_LAUNCHERS_OWN = re.compile(r"((LOCAL|GROUP|ROLE|NODE)_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_\w+")


def _spelled(synonyms: Mapping[str, tuple[str, ...]]) -> BeforeValidator:
    meanings = {word: meaning for meaning, words in synonyms.items() for word in (meaning, *words)}

    def meaning(value: Any) -> Any:
        word = str(value).strip().lower().replace("_", "-")
        return meanings.get(word, word)

    return BeforeValidator(meaning)


def _seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    amounts = _AMOUNT.findall(text) if len(text) <= 50 else []
    is_bare = len(amounts) == 1 and not amounts[0][1]
    if not amounts or _AMOUNT.sub("", text) or not (is_bare or all(unit in _UNITS for _, unit in amounts)):
        raise ValueError(f"this must be a time such as 90s, 2m or 1h30m, but it is {quoted(value)}")
    return sum(float(number) * _UNITS[unit or "s"] for number, unit in amounts)


def _auto_or_number(value: Any, as_number: ValidatorFunctionWrapHandler) -> Any:
    return AUTO if isinstance(value, str) and canonical(value) == "auto" else as_number(value)


def _variable_name(name: str) -> str:
    if not re.fullmatch(r"[^\s=]+", name):
        raise ValueError("a variable's name may not hold a space or '='; write it as `NAME: value`")
    if _LAUNCHERS_OWN.fullmatch(name):
        raise ValueError(
            "the harness sets this variable for each rank; remove it, and choose the ranks with world_size and nodes"
        )
    return name


def check_and_code(value: Any) -> str:
    if isinstance(value, dict) and len(value) == 1:  # YAML reads `parity: no_reference` as a mapping
        value = ":".join(map(str, *value.items()))
    parts = [canonical(part) for part in str(value).split(":")]
    if len(parts) != 2 or not all(re.fullmatch(r"\w+", part) for part in parts):
        raise ValueError(f"this must be CHECK:CODE, as in repeatable:not_seeded, but it is {quoted(str(value))}")
    return ":".join(parts)


Accepted = Annotated[str, BeforeValidator(check_and_code)]
PrecisionName = Annotated[
    Literal["32-true", "64-true", "bf16-mixed", "16-mixed"],
    _spelled(_PRECISIONS),
    WithJsonSchema({"enum": [*_PRECISIONS, *(word for words in _PRECISIONS.values() for word in words), 32, 64, 16]}),
]
DeterminismMode = Annotated[
    Literal["strict", "warn", "off", "fast"],
    _spelled(_MODES),
    WithJsonSchema({"enum": ["strict", "warn", "off", "fast", True, False]}),
]
AutoOnOff = Annotated[
    Literal["auto", "on", "off"],
    _spelled({"on": ("true", "yes"), "off": ("false", "no")}),
    WithJsonSchema({"enum": ["auto", "on", "off", True, False]}),
]
StrategyName = AnyCase[Literal["ddp", "fsdp", "tensor", "spatial"]]
BackendSetting = AnyCase[Literal["gloo", "nccl", "auto"]]
TimeSpan = Annotated[
    float,
    Field(gt=0, le=limits.MAX_SECONDS),
    BeforeValidator(_seconds),
    WithJsonSchema({"anyOf": [{"type": "number", "exclusiveMinimum": 0}, {"type": "string", "pattern": "^[0-9.]"}]}),
]
RankCount = Annotated[int, Field(ge=1, le=limits.MAX_WORLD_SIZE)]
WorldSize = Annotated[
    RankCount,
    WrapValidator(_auto_or_number),
    WithJsonSchema({"anyOf": [{"type": "integer", "minimum": 1, "maximum": limits.MAX_WORLD_SIZE}, {"const": "auto"}]}),
]
RanksPerNode = Annotated[int, Field(ge=1, le=limits.MAX_RANKS_PER_NODE)]
Seed = Annotated[int, Field(ge=0, le=2**32 - 1)]
StepNumber = Annotated[int, Field(ge=1, le=limits.MAX_STEPS)]
Index = Annotated[int, Field(ge=0)]
NonEmptyText = Annotated[str, Field(min_length=1)]
VariableName = Annotated[str, AfterValidator(_variable_name)]
