"""One module a check. Importing this package never imports torch."""

from importlib import import_module
from typing import Any

from harness.checks.base import Definition
from harness.scenario.checklist import Catalog

# To add a check, name its module here. The module defines CHECK. Default checks run in this order.
_MODULES: tuple[str, ...] = (
    "liveness",
    "all_reduce",
    "collectives",
    "metric_sync",
    "seeding",
    "replicas",
    "repeatable",
    "parity",
    "data",
    "finite",
    "updates",
    "randomness",
    "evaluation",
    "files",
    "resume",
    "compare",
    "throughput",
    "bandwidth",
    "compute",
    "links",
    "hosts",
    "python",
)

CHECKS: dict[str, Definition[Any]] = {
    check.name: check for check in (import_module(f"{__name__}.{module}").CHECK for module in _MODULES)
}

# What the scenario reader needs to know of the checks.
CATALOG: Catalog = CHECKS
