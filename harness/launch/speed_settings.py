"""The variables that turn speed-ups off. A scenario's `env` wins over the shell."""

import os
from collections.abc import Mapping

from harness.errors import UsageError


def shares_imports(env: Mapping[str, str]) -> bool:
    choice = _read("HARNESS_SHARE_IMPORTS", env) or "on"
    if choice not in ("on", "off"):
        raise UsageError(f"HARNESS_SHARE_IMPORTS is {choice!r}; use on or off")
    return choice == "on"


def parallel_runs(env: Mapping[str, str]) -> int | None:
    """None for as many as the machine has room for."""
    choice = _read("HARNESS_PARALLEL_RUNS", env) or "auto"
    if choice == "auto":
        return None
    if not (choice.isascii() and choice.isdigit() and int(choice) > 0):
        raise UsageError(f"HARNESS_PARALLEL_RUNS is {choice!r}; use auto, or a number from 1 up")
    return int(choice)


def validate(env: Mapping[str, str]) -> None:
    shares_imports(env)
    parallel_runs(env)


def _read(name: str, env: Mapping[str, str]) -> str | None:
    return env.get(name) or os.environ.get(name)
