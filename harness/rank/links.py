"""Keeps a script from overwriting the user's large files through the links in its scratch view."""

import builtins
import io
import os
import shutil
from typing import Any

import torch

from harness.rank.patching import Function, wrap


def protect(view_root: str) -> None:
    """A linked file that is opened for writing becomes a file of the view's own. Linked folders stay exposed."""

    def detach(file: object, keep_contents: bool) -> None:
        if not isinstance(file, str | os.PathLike) or not os.path.islink(file) or not os.path.isfile(file):
            return
        folder = os.path.realpath(os.path.dirname(os.fsdecode(file)))
        original = os.path.realpath(os.fsdecode(file))
        if (folder + os.sep).startswith(view_root + os.sep) and not original.startswith(view_root + os.sep):
            own = os.path.join(folder, f".harness-{os.getpid()}")
            shutil.copyfile(original if keep_contents else os.devnull, own)
            os.replace(own, file)

    def open_file(original: Function, file: object, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if isinstance(mode, str) and set(mode) & set("wa+"):
            detach(file, keep_contents="w" not in mode)
        return original(file, mode, *args, **kwargs)

    def save(original: Function, obj: object, f: object, *args: Any, **kwargs: Any) -> None:
        detach(f, keep_contents=False)
        original(obj, f, *args, **kwargs)

    wrap(torch, "save", save)
    wrap((builtins, io), "open", open_file)
    # Unlike the built-in, a plain function would bind to `self` where a class keeps it as an attribute.
    builtins.open = io.open = staticmethod(builtins.open)  # type: ignore[assignment]
