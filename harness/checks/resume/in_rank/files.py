"""Follows the files of a checkpoint: how they are written, and whether a restart reads them."""

import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from harness import thread_stacks
from harness.checks.resume.in_rank.options import find_options
from harness.checks.resume.records import (
    CheckpointFiles,
    KillDuringSave,
    Killed,
    Loaded,
    OtherLoaded,
    RecordCheckpointFiles,
    SavedFile,
    WatchLoading,
    Write,
)
from harness.evidence.position import Locator, is_library
from harness.evidence.record import Kind
from harness.isolation.native_files import before_native_access
from harness.rank.callers import users_location
from harness.rank.hooks.listener import InstrumentT, Listener
from harness.rank.patching import on_audit

_NO_CHECKPOINTS = re.compile(r"^/(dev|proc|sys)/|/__pycache__/|/torchinductor_|/\.triton/|\.(lock|log|so|py)$")
_NUMBERS = re.compile(r"\d+")
_PASSING_ON = re.compile(r"upload|copyfile|sha256|push_to")
_SAVING = re.compile(r"(?i)save|write|checkpoint")
_WAITING = ("/threading.py", "/queue.py", "/selectors.py", "/connection.py", "/futures/thread.py")
_LONGEST_SAVE = 60  # seconds
_MOST_WRITES = 5000


class _WriteListener(Listener[InstrumentT]):
    """Hears every file that the rank fills, renames or removes after its first step, in any thread."""

    def install(self) -> None:
        self._busy = threading.local()
        on_audit(("open", "os.rename", "os.remove", "shutil.rmtree"), self._audit)
        before_native_access(lambda path, access: self._hear(path, access == "overwrite"), writes_only=True)

    def writes(self, path: str, fills_file: bool, renamed_from: str | None) -> None:
        raise NotImplementedError

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            if args[2] & (os.O_TRUNC | os.O_EXCL):
                self._hear(args[0], fills_file=True)
        elif args[-1] in (None, -1):  # the path is not relative to a descriptor
            *source, path = args[:2] if event == "os.rename" else args[:1]
            self._hear(path, False, *source)

    def _hear(self, file: object, fills_file: bool, source: Any = None) -> None:
        observer = self.observer
        is_own = observer.boundary.inside and threading.get_ident() in observer.threads
        if is_own or getattr(self._busy, "is_set", False) or not (observer.has_stepped and observer.sender.in_rank):
            return
        self._busy.is_set = True
        try:
            if isinstance(file, str | bytes | os.PathLike):
                resolve = _real if fills_file else _entry
                path = resolve(file, observer.assignment.locator)
                if not (_NO_CHECKPOINTS.search(path) or is_library(path)):
                    self.writes(path, fills_file, source and _entry(source, observer.assignment.locator))
        finally:
            self._busy.is_set = False


class CheckpointFileRecorder(_WriteListener[RecordCheckpointFiles]):
    def install(self) -> None:
        super().install()
        self._record = CheckpointFiles()
        self._steps: dict[str, int] = {}  # path -> the step after which it was filled

    def writes(self, path: str, fills_file: bool, renamed_from: str | None) -> None:
        step = self.observer.step.number - 1
        if len(self._record.writes) < _MOST_WRITES:
            self._record.writes.append(Write(step=step, path=path, fills_file=fills_file))
        if fills_file:
            self._steps[path] = step
        elif renamed_from:
            for old in [one for one in self._steps if f"{one}/".startswith(f"{renamed_from}/")]:
                self._steps[path + old.removeprefix(renamed_from)] = self._steps.pop(old)

    def run_records(self, is_end: bool) -> Iterator[Kind]:
        if not is_end:
            return
        if not self.observer.program.instrument(KillDuringSave):
            _wait_for_background_saves()
        root = view.root if (view := self.observer.assignment.view) else ""
        for path, step in list(self._steps.items()):
            if found := next(filter(os.path.isfile, [root + path, path]), None):
                self._record.files.append(SavedFile(path=path, step=step, size=os.path.getsize(found)))
        self._record.options = find_options() if self.observer.assignment.rank == 0 else []
        yield self._record


class SaveKiller(_WriteListener[KillDuringSave]):
    """A file that is to be cut short is left to be written, and halved just before the rank does anything further."""

    def install(self) -> None:
        super().install()
        self._count = 0
        self._to_halve: str | None = None

    def writes(self, path: str, fills_file: bool, renamed_from: str | None) -> None:
        self.on_step_begin()
        if (self.observer.assignment.rank, self.observer.step.number - 1) == (self.options.rank, self.options.step):
            self._count += 1
            if self._count > self.options.write and not self.options.in_middle:
                self._kill(path)
            self._to_halve = path if self._count > self.options.write else None

    def on_step_begin(self) -> None:
        if path := self._to_halve:
            root = view.root if (view := self.observer.assignment.view) else ""
            with suppress(OSError):
                os.truncate(root + path, os.path.getsize(root + path) // 2)
            self._kill(path)

    def _kill(self, path: str) -> None:
        self.observer.note(Killed(path=self.observer.assignment.locator.display(path)))
        self.observer.stop_run()


class LoadingWatcher(Listener[WatchLoading]):
    """A read counts only before training begins, and not if it serves to copy or upload the file."""

    _has_trained = False

    def after_backward(self) -> None:
        self._has_trained = True

    def install(self) -> None:
        self._read: set[str] = set()
        self._started = time.time()
        self._forms = {_NUMBERS.sub("", path) for path in self.options.paths}
        on_audit(["open"], lambda event, args: self._hear(args[0]) if args[2] & os.O_ACCMODE == os.O_RDONLY else None)
        before_native_access(lambda path, access: self._hear(path) if access == "read" else None)

    def _hear(self, file: object) -> None:
        if not isinstance(file, str | bytes | os.PathLike) or self.observer.is_loading or self._has_trained:
            return
        locator = self.observer.assignment.locator
        if (path := _real(file, locator)) not in self._read and _NUMBERS.sub("", path) in self._forms:
            if any(_PASSING_ON.search(frame.f_code.co_name) for frame, _ in traceback.walk_stack(sys._getframe())):
                return
            self._read.add(path)
            if path in self.options.paths:
                self.observer.note(Loaded(path=path, location=users_location(locator)))
            elif os.path.exists(file) and os.path.getmtime(file) < self._started:  # it may test a save at step 0
                self.observer.note(OtherLoaded(path=locator.display(path)))


def _real(file: Any, locator: Locator) -> str:
    return locator.tidy(os.path.realpath(os.fsdecode(file)))


def _entry(file: Any, locator: Locator) -> str:
    """A rename or a removal acts on a link itself, and not on the file that it leads to."""
    folder, name = os.path.split(os.path.abspath(os.fsdecode(file)))
    return os.path.join(_real(folder, locator), name)


def _wait_for_background_saves() -> None:
    """Returns once no other thread has been at work in a function that saves, three times in a row."""
    deadline, idle = time.monotonic() + _LONGEST_SAVE, 0
    while idle < 3 and time.monotonic() < deadline:
        time.sleep(0.02)
        working = (stack for stack in thread_stacks.of_other_threads().values() if not stack[-1][0].endswith(_WAITING))
        idle = 0 if any(_SAVING.search(function) for stack in working for _, _, function in stack) else idle + 1
