"""Reads torch's flight recorder. A full one takes a tenth of a second, so never poll it."""

import json
import math
from collections.abc import Mapping
from typing import Any

from harness import torch_compat
from harness.evidence.run import Pending

_NARROW = {"BFloat16": "bfloat16", "Half": "float16"}


def pending(members: Mapping[str, list[int]]) -> list[Pending]:
    return [
        Pending(
            name=_name(entry),
            group=group,
            members=members[group],
            sizes=entry["input_sizes"],
            dtypes=entry["input_dtypes"],
        )
        for entry in _entries()
        if not entry["retired"] and entry["state"] != "completed" and (group := entry["process_group"][0]) in members
    ]


def narrowest_reduction() -> str | None:
    """The 16-bit dtype in which more than a scalar was reduced, if any was."""
    seen = {
        dtype
        for entry in _entries()
        if "reduce" in _name(entry)
        for dtype, size in zip(entry["input_dtypes"], entry["input_sizes"], strict=False)
        if math.prod(size) > 1
    }
    return next((name for dtype, name in _NARROW.items() if dtype in seen), None)


def _entries() -> list[dict[str, Any]]:
    entries: list[dict[str, Any]] = []
    for dump in (torch_compat.flight_records, torch_compat.nccl_flight_records):
        if dump.exists:
            entries += json.loads(dump.value()).get("entries", [])
    return entries


def _name(entry: dict[str, Any]) -> str:
    return str(entry["profiling_name"]).partition(":")[2]
