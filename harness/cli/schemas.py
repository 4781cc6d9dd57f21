"""`harness schema`."""

from typing import Any

from harness.checks import CATALOG
from harness.results.verdict import RankVerdict, Summary
from harness.scenario.schema import scenario_schema

_DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}


def schemas() -> dict[str, dict[str, Any]]:
    return {
        "scenario": _DIALECT | scenario_schema(CATALOG),
        "summary": _DIALECT | Summary.model_json_schema(mode="serialization"),
        "rank": _DIALECT | RankVerdict.model_json_schema(mode="serialization"),
    }
