"""Lets a Trainer resume on the CPU, where only the harness has put it."""

import sys
import traceback
from typing import Any

from harness.rank.hooks.observer import Observer
from harness.rank.patching import Function, Patch

_RESTORING = Patch(
    "The Trainer of transformers 4 loads its optimizer onto `cpu:0`, which torch refuses. That becomes `cpu`, unless "
    "the script itself asked for `use_cpu`.",
    "torch.serialization:default_restore_location",
    changes=True,
)


def install(observer: Observer) -> None:
    _RESTORING.wrap(_restore)


def _restore(original: Function, storage: Any, location: str) -> Any:
    return original(storage, "cpu" if location.startswith("cpu:") and _is_in_trainer_for_gpus() else location)


def _is_in_trainer_for_gpus() -> bool:
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(getattr(getattr(owner, "args", None), "use_cpu", None) is False for owner in owners)
