"""Reads torch's flight recorder. A full one takes a tenth of a second, so never poll it."""

import json
import math
import pickle
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from traceback import FrameSummary
from typing import TYPE_CHECKING, Any

from harness import torch_compat
from harness.evidence import flight_entries
from harness.torch_compat import Private

if TYPE_CHECKING:
    from harness.evidence.run import Pending

_NEW_BACKENDS = ("nccl2", "nccl-lazy")
_NARROW = {"BFloat16": "bfloat16", "Half": "float16"}


def pending(members: Mapping[str, list[int]]) -> "list[Pending]":
    from harness.evidence.run import Pending  # a job under `monitor` imports this module, and may lack pydantic

    return [Pending(**call) for call in pending_calls(members)]


def pending_calls(members: Mapping[str, list[int]]) -> list[dict[str, Any]]:
    return flight_entries.pending_calls(_entries(), members)


def stack_of_oldest_pending() -> list[FrameSummary]:
    """An NCCL call returns once it is queued, so the rank waits on a later line than the one that made it."""
    waiting = set(map(_identity, flight_entries.unfinished(_entries())))
    # Only this form has the stacks. It comes straight from this process's own torch.
    dumps = _of_nccl(torch_compat.nccl_flight_records_with_stacks, torch_compat.flight_records_with_stacks)
    entries = (
        entry
        for dump in dumps
        for entry in pickle.loads(dump(includeStackTraces=True, onlyActive=True)).get("entries", [])
    )
    frames: list[Any] = next((entry.get("frames", []) for entry in entries if _identity(entry) in waiting), [])
    return [FrameSummary(frame["filename"], frame["line"], frame["name"]) for frame in reversed(frames)]


def narrowest_reduction() -> str | None:
    """The 16-bit dtype in which more than a scalar was reduced, if any was."""
    seen = {
        dtype
        for entry in _entries()
        if "reduce" in flight_entries.name_of(entry)
        for dtype, size in zip(entry["input_dtypes"], entry["input_sizes"], strict=False)
        if math.prod(size) > 1
    }
    return next((name for dtype, name in _NARROW.items() if dtype in seen), None)


def _entries() -> list[dict[str, Any]]:
    dumps = [
        torch_compat.flight_records.value,
        *_of_nccl(torch_compat.nccl_flight_records, torch_compat.flight_records),
    ]
    entries = (entry for dump in dumps for entry in json.loads(dump()).get("entries", []))
    return list({_identity(entry): entry for entry in entries}.values())  # two names may lead to one recorder


def _of_nccl(original: Private, by_backend: Private) -> Iterator[Callable[..., Any]]:
    """Yields what dumps each of NCCL's recorders. From torch 2.15 on, `nccl` is a new backend that has its own."""
    if original.exists:
        yield original.value
    if torch_compat.flight_recorder_hook.exists and "backend" in (by_backend.value.__doc__ or ""):
        yield from (partial(by_backend.value, backend=name) for name in _NEW_BACKENDS)


def _identity(entry: dict[str, Any]) -> tuple[str, object]:
    return entry["profiling_name"], entry.get("record_id")
