"""Every Python of a monitored job runs this at its start, because the monitor puts this folder on PYTHONPATH.

It imports nothing of the harness until the process imports torch, and then runs the `sitecustomize` that it hides.
The job's Python need not be the harness's, so this file keeps to syntax that every Python 3 reads.
"""

import importlib
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))
_ALIAS = "_harness_monitor"
_IN_RANK = ".live.in_rank.hooks"


def _take_modules() -> "dict[str, Any]":
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "harness"}


def _load() -> None:
    """Imports the monitor's code and files it under another name, since the job may have a `harness` of its own."""
    from importlib import util

    theirs = _take_modules()
    try:
        spec = util.spec_from_file_location("harness", os.path.join(_PACKAGE, "__init__.py"))
        assert spec and spec.loader
        sys.modules["harness"] = util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["harness"])
        importlib.import_module("harness" + _IN_RANK)
    finally:
        for name, module in _take_modules().items():
            module.__name__ = name.replace("harness", _ALIAS, 1)
            sys.modules[module.__name__] = module
        sys.modules.update(theirs)


def _imported(name: str) -> None:
    try:
        if name == "torch":
            _load()
            sys.modules[_ALIAS + _IN_RANK].install()
        elif _ALIAS + _IN_RANK in sys.modules:
            sys.modules[_ALIAS + _IN_RANK].install_for_deepspeed(sys.modules[name])
    except Exception as error:
        print("harness: this process runs on, but cannot be watched:", repr(error), file=sys.stderr)


class _AfterImport:
    """Finds no module itself. It only learns when one of the awaited ones has been imported."""

    def __init__(self) -> None:
        self.awaited = {"torch", "deepspeed.runtime.engine"}

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in self.awaited:
            return None
        self.awaited.discard(name)  # so that the other finders answer
        try:
            spec = importlib.import_module("importlib.util").find_spec(name)
        finally:
            self.awaited.add(name)  # a program may look for torch long before it imports it
        if spec and hasattr(spec.loader, "__dict__") and hasattr(spec.loader, "exec_module"):
            execute = spec.loader.exec_module

            def exec_module(module: "Any") -> None:
                execute(module)
                if module.__name__ == name and name in self.awaited:
                    self.awaited.discard(name)
                    _imported(name)

            spec.loader.exec_module = exec_module
        return spec


def _run_hidden() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    own = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)


if os.environ.get("HARNESS_MONITOR"):
    sys.meta_path.insert(0, _AfterImport())
_run_hidden()
