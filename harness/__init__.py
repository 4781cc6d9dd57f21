"""Says whether a distributed PyTorch set-up is right, and where it first goes wrong."""

TYPE_CHECKING = False  # importing `typing` would delay the command's handling of Ctrl-C
if TYPE_CHECKING:
    from typing import Any

    from harness.api import Results, run
    from harness.errors import HarnessError, UsageError
    from harness.results import Check, Finding, JobResult, RankVerdict, Status, Summary

__all__ = [
    "Check",
    "Finding",
    "HarnessError",
    "JobResult",
    "RankVerdict",
    "Results",
    "Status",
    "Summary",
    "UsageError",
    "run",
]

_HOMES = {"run": "api", "Results": "api", "HarnessError": "errors", "UsageError": "errors"}


def __getattr__(name: str) -> "Any":
    """Imports on first use: `--help`, the fork server and every pytest run import this package."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'results')}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
