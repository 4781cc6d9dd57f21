"""Lets a bare `Fabric()` join the job, without breaking one that is given arguments."""

from types import ModuleType
from typing import Any

from harness.rank.patching import after_import


def accept_arguments() -> None:
    """The variables that make a bare Fabric() distributed also make it refuse arguments that differ from them."""
    for package in ("lightning.fabric", "lightning_fabric"):
        after_import(f"{package}.connector", _patch)


def _patch(module: ModuleType) -> None:
    from_variables = getattr(getattr(module, "_Connector", None), "_argument_from_env", None)
    if from_variables is None:
        return

    def choose(name: str, current: Any, default: Any) -> Any:
        if name == "strategy" and current != default:
            return current
        return from_variables(name, current if name == "precision" else default, default)

    module._Connector._argument_from_env = staticmethod(choose)
