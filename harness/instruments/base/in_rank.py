"""Keeps a base from using the work tree's files, with which it would only be compared with itself."""

import filecmp
import os
import sys
import threading
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from torch.optim import Optimizer

from harness.instruments.base import Checkout, RunAsBase
from harness.rank.hooks.listener import Listener
from harness.rank.patching import on_audit


class WorkTreeGuard(Listener[RunAsBase]):
    def install(self) -> None:
        if checkout := self.options.checkout:
            self._checkout, self._is_comparing = checkout, False
            sys.path[:] = map(checkout.path_of, sys.path)
            sys.meta_path.insert(0, _RevisionFinder(checkout))
            on_audit(["open"], self._refuse_changed_file)

    def after_step(self, optimizer: Optimizer) -> None:
        if self.options.checkout and self.observer.step.number == 1:
            modules = (module for module in list(sys.modules.values()) if type(module) is ModuleType)
            if not any(self._checkout.root in str(vars(module).get("__file__")) for module in modules):
                message = "the base runs no code from its revision, since the module comes from elsewhere"
                hint = "Run the harness in the folder that holds the module, or install it with `pip install -e`."
                self.observer.sender.give_up("unfit_base", message, hint)

    def _refuse_changed_file(self, event: str, args: tuple[Any, ...]) -> None:
        path, _, flags = args
        if self._is_comparing or isinstance(path, int) or flags & (os.O_WRONLY | os.O_RDWR):
            return
        view = self.observer.assignment.view
        path = os.path.realpath(os.fsdecode(path)).removeprefix(view.root if view else "")
        own = self._checkout.path_of(path)
        if own == path or not (os.path.isfile(own) and os.path.isfile(path)):
            return
        self._is_comparing = True
        try:
            is_same = filecmp.cmp(own, path)
        finally:
            self._is_comparing = False
        if not is_same:
            message = f"the base reads {path} from the work tree, and that file is different in the revision"
            hint = "Name the file relative to the script or to the current folder, or pass its path as an argument."
            self.observer.sender.give_up("reads_work_tree", message, hint)


class _RevisionFinder:
    """Imports from the revision what would come from the work tree, as it does after `pip install -e .`."""

    def __init__(self, checkout: Checkout) -> None:
        self._checkout = checkout
        self._searching: set[tuple[int, str]] = set()  # other finders may start the search again

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        search = threading.get_ident(), name
        if search in self._searching or name.partition(".")[0] == "harness":
            return None
        self._searching.add(search)
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self._searching.discard(search)
        if not (spec and spec.origin and spec.has_location) or self._checkout.path_of(spec.origin) == spec.origin:
            return spec
        folder = os.path.dirname(spec.origin)
        folder = folder if spec.submodule_search_locations is None else os.path.dirname(folder)
        if found := PathFinder.find_spec(name, [self._checkout.path_of(folder)]):
            return found
        raise ModuleNotFoundError(f"No module named {name!r} in the base's revision", name=name)
