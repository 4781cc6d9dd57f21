"""Finds the files that hold a script's training loop, so that only those need to be rewritten in later runs."""

import cProfile
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType

from torch.optim import Optimizer

from harness.evidence.position import is_library, is_users
from harness.evidence.record import Kind
from harness.instruments.counters import LoopFiles, RecordLoopFiles
from harness.rank.callers import is_torch_or_harness
from harness.rank.hooks.listener import Listener

_STEPS_WATCHED = 3


class LoopFileRecorder(Listener[RecordLoopFiles]):
    """Takes the files that are on the stack at a step, or whose code runs before the next forward pass.

    Of installed packages, only those count that are on that stack. For example, a Trainer calls the optimizer, so its
    callbacks count, but a progress bar does not.
    """

    def install(self) -> None:
        self._files: set[str] = set()
        self._packages: set[str] = set()
        self._profile: cProfile.Profile | None = None

    def before_step(self, optimizer: Optimizer) -> None:
        self._stop_watching()
        if self.observer.step.number <= _STEPS_WATCHED:
            on_stack = {frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())}
            self._files |= on_stack
            self._packages |= {_package_of(one) for one in on_stack if is_library(one) and not is_torch_or_harness(one)}

    def step_records(self) -> Iterator[Kind]:
        if self.observer.step.number <= _STEPS_WATCHED and not sys.getprofile():
            with suppress(ValueError):  # the script has a profiler of its own running
                (profile := cProfile.Profile(builtins=False)).enable()
                self._profile = profile
        return iter(())

    def on_step_begin(self) -> None:
        self._stop_watching()

    def before_loading(self) -> None:
        if self._profile:  # a worker that is forked now would inherit it
            self._profile.disable()

    def after_loading(self) -> None:
        if self._profile:
            with suppress(ValueError):
                self._profile.enable()

    def run_records(self, is_end: bool) -> Iterator[Kind]:
        if is_end:
            self._stop_watching()
            wanted = (one for one in self._files if is_users(one) or _package_of(one) in self._packages)
            tidy = self.observer.assignment.locator.tidy
            yield LoopFiles(paths=sorted(tidy(os.path.abspath(one)) for one in wanted if one.endswith(".py")))

    def _stop_watching(self) -> None:
        if profile := self._profile:
            profile.disable()
            codes = (entry.code for entry in profile.getstats())
            self._files.update(code.co_filename for code in codes if isinstance(code, CodeType))
            self._profile = None


def _package_of(filename: str) -> str:
    return filename.rpartition("-packages/")[2].partition("/")[0]
