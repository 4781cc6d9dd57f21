"""Mappings that may be written as their one main value."""

from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, model_validator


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
            raise ValueError("expected a value, got none; give one, or remove the key")
        return value if isinstance(value, dict | BaseModel) else {cls.key_of(value): value}
