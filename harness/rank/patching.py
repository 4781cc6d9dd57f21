"""Wraps torch's functions inside a rank. A rank serves one run, so nothing is ever unwrapped."""

import functools
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Function = Callable[..., Any]


def wrap(owners: object, name: str, wrapper: Function) -> None:
    """Calls to `name`, on one owner or a tuple of those that export it, become `wrapper(original, ...)`."""
    owners = owners if isinstance(owners, tuple) else (owners,)
    original = getattr(owners[0], name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    for owner in owners:
        setattr(owner, name, wrapped)


def after_import(name: str, patch: Callable[[ModuleType], None]) -> None:
    """Patches a module once the script has imported it, without importing it for the script."""
    if name in sys.modules:
        patch(sys.modules[name])
    else:
        sys.meta_path.insert(0, _ImportWatch(name, patch))


class _ImportWatch(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, patch: Callable[[ModuleType], None]) -> None:
        self._name: str | None = name
        self._patch = patch

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        self._name = None
        spec = importlib.util.find_spec(name)
        if spec and spec.loader:
            wrap(spec.loader, "exec_module", self._execute)
        return spec

    def _execute(self, execute: Function, module: ModuleType) -> None:
        execute(module)
        self._patch(module)
