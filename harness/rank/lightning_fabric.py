"""Lets a bare `Fabric()` join the job, without breaking one that is given arguments."""

from types import ModuleType
from typing import Any
from unittest import mock

from harness.rank.patching import Function, after_import, wrap


def accept_arguments() -> None:
    """The variables that make a bare Fabric() distributed also make it refuse arguments that differ from them."""
    for package in ("lightning.fabric", "lightning_fabric"):
        after_import(f"{package}.connector", _patch)
        after_import(f"{package}.fabric", _allow_launch)


def _allow_launch(module: ModuleType) -> None:
    """They also make it refuse `launch()` and an overridden `run`, which a script under torchrun may use."""

    def as_under_torchrun(method: Function, *args: Any, **kwargs: Any) -> Any:
        with mock.patch.object(module, "_is_using_cli", lambda: False, create=True):
            return method(*args, **kwargs)

    for name in ("launch", "_prepare_run_method"):
        if hasattr(module.Fabric, name):
            wrap(module.Fabric, name, as_under_torchrun)


def _patch(module: ModuleType) -> None:
    from_variables = getattr(getattr(module, "_Connector", None), "_argument_from_env", None)
    if from_variables is None:
        return

    def choose(name: str, current: Any, default: Any) -> Any:
        if name == "strategy" and current != default:
            return current
        return from_variables(name, current if name == "precision" else default, default)

    module._Connector._argument_from_env = staticmethod(choose)
