"""Sees the writes that a script makes through Python, ahead of the kernel.

It prepares a mirror for them, notes those that reach unprotected places, and lists what is made in shared memory.
"""

import errno
import glob
import os
import posixpath
import shutil
import threading
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from harness.evidence.assignment import View
from harness.rank.patching import Function, after_import, on_audit, wrap
from harness.sandbox.folders import SHARED_MEMORY, SHARED_MEMORY_LIST, lies_in
from harness.sandbox.mirror import Mirror

WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_NO_FILES = ("/dev", "/proc", "/sys")
# Audit event -> the places of its paths, each with that of the descriptor which it is relative to.
_CHANGING_A_FOLDER = {
    "os.remove": [(0, 1)],
    "os.rename": [(0, 2), (1, 3)],
    "os.mkdir": [(0, 2)],
    "os.symlink": [(1, 2)],
    "os.link": [(1, 3)],
}
_CHANGING_ITSELF = {"os.truncate", "os.chmod", "os.utime", "os.rmdir", "sqlite3.connect"}
_EVENTS = {"open", "shutil.rmtree", "os.chdir", *_CHANGING_A_FOLDER, *_CHANGING_ITSELF}


class WriteWatcher:
    def __init__(self, view: View, scratch: str, on_outside: Callable[[str], None]) -> None:
        """`scratch` holds all of the harness's own files. `on_outside` is told each real path that is not protected."""
        self._view, self._scratch, self._on_outside = view, scratch, on_outside
        self._mirror = Mirror(Path(view.root), list(map(Path, view.protected))) if view.root else None
        self._realpath = os.path.realpath
        self._busy = threading.local()

    def install(self) -> None:
        on_audit(_EVENTS, self._audit)
        before_native_save(lambda file: self._before_write(file, keep_contents=False))
        for name in ("rename", "replace"):
            wrap(os, name, _rename)
        if self._mirror:
            wrap(posixpath, "realpath", self._resolve_in_mirror)
        after_import("_posixshmem", lambda module: wrap(module, "shm_open", self._open_shared_memory))
        after_import("multiprocessing.synchronize", self._watch_semaphores)
        self._note_process()
        os.register_at_fork(after_in_child=self._note_process)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            if args[2] & WRITING_FLAGS:
                self._before_write(args[0], keep_contents=not args[2] & os.O_TRUNC)
        elif event in _CHANGING_A_FOLDER:
            for path, folder in _CHANGING_A_FOLDER[event]:
                self._before_write(args[path], args[folder], only_its_name=True, makes=event == "os.mkdir")
        elif event == "os.chdir":
            self._before_write(args[0], only_enters=True)
        elif event != "sqlite3.connect" or not str(args[0]).startswith((":memory:", "file:")):
            self._before_write(args[0], args[1] if event == "os.rmdir" else None, whole_tree=event == "shutil.rmtree")

    def _before_write(self, file: object, folder: int | None = None, **how: bool) -> None:
        if not isinstance(file, str | bytes | os.PathLike) or not file or getattr(self._busy, "is_set", False):
            return
        self._busy.is_set = True
        try:
            base = "" if folder is None or folder < 0 else self._realpath(f"/proc/self/fd/{folder}")
            self._examine(os.path.abspath(os.path.join(base, os.fsdecode(file))), **how)
        finally:
            self._busy.is_set = False

    def _examine(
        self,
        path: str,
        keep_contents: bool = True,
        only_its_name: bool = False,
        whole_tree: bool = False,
        only_enters: bool = False,
        makes: bool = False,
    ) -> None:
        if "__pycache__" in path or (makes and os.path.lexists(path)):
            return
        followed, name = os.path.split(path) if only_its_name else (path, "")
        if self._mirror and lies_in(followed, [self._view.root]):
            self._mirror.make_own(Path(followed), keep_contents, whole_tree)
        real = os.path.normpath(os.path.join(self._realpath(followed), name))
        if only_enters or lies_in(real, [self._scratch]):
            return
        is_protected = lies_in(real, self._view.protected) and not lies_in(real, self._view.writable)
        # A link that lay too deep to be found beforehand leads out of the protection.
        escapes = not is_protected and lies_in(path.removeprefix(self._view.root), self._view.protected)
        if lies_in(real, _NO_FILES) and not is_protected:
            if os.path.dirname(real) == SHARED_MEMORY and not os.path.lexists(real):
                self._note_shared_memory(glob.escape(os.path.basename(real)))
        elif (is_protected and self._view.protection == "none") or (escapes and not lies_in(real, self._view.writable)):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
        elif not is_protected:
            self._on_outside(real)

    def _resolve_in_mirror(self, realpath: Function, path: Any, **options: Any) -> Any:
        """A resolved path must not lead back to the original."""
        real = realpath(path, **options)
        is_mirrored = isinstance(real, str) and lies_in(os.path.abspath(path), [self._view.root])
        leaves = is_mirrored and lies_in(real, self._view.protected) and not lies_in(real, [self._scratch])
        return self._view.root + real if leaves else real

    def _open_shared_memory(self, shm_open: Function, name: str, flags: int, *args: Any, **kwargs: Any) -> Any:
        descriptor = shm_open(name, flags, *args, **kwargs)
        if flags & os.O_EXCL:
            self._note_shared_memory(glob.escape(name.lstrip("/")))
        return descriptor

    def _watch_semaphores(self, module: ModuleType) -> None:
        def init(original: Function, lock: Any, *args: Any, **kwargs: Any) -> None:
            original(lock, *args, **kwargs)
            if name := vars(lock)["_semlock"].name:
                self._note_shared_memory(f"sem.{glob.escape(name.lstrip('/'))}")

        wrap(module.SemLock, "__init__", init)

    def _note_process(self) -> None:
        self._note_shared_memory(f"torch_{os.getpid()}_*")

    def _note_shared_memory(self, pattern: str) -> None:
        with open(os.path.join(self._view.private, SHARED_MEMORY_LIST), "ab") as listed:
            listed.write(os.fsencode(pattern) + b"\0")


def before_native_save(notify: Callable[[object], None]) -> None:
    """These write from C++ or Rust, which raises no audit event. `notify` is told the path or the open file."""

    def save(original: Function, *args: Any, **kwargs: Any) -> Any:
        notify(args[1] if len(args) > 1 else kwargs.get("f", kwargs.get("filename")))
        return original(*args, **kwargs)

    wrap((torch, torch.serialization), "save", save)
    for kind in (torch.jit.ScriptFunction, torch.ScriptModule):
        wrap(kind, "save", save)
    after_import("safetensors.torch", lambda module: wrap(module, "save_file", save))


def _rename(rename: Function, /, src: Any, dst: Any, **folders: Any) -> None:
    """Without privileges, an overlay cannot rename a folder that was there before, nor old Landlock move a file."""
    try:
        rename(src, dst, **folders)
    except OSError as error:
        places = (os.stat(os.path.dirname(os.path.abspath(path))).st_dev for path in (src, dst))
        if error.errno != errno.EXDEV or folders or len(set(places)) > 1:
            raise
        if os.path.isdir(src):
            shutil.copytree(src, dst, symlinks=True, dirs_exist_ok=os.path.isdir(dst) and not os.listdir(dst))
            shutil.rmtree(src)
        else:
            shutil.copy2(src, dst)
            os.remove(src)
