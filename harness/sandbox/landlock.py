"""Has the kernel refuse every write to the protected folders, from this thread and from all that it starts."""

import ctypes
import os
import struct
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from harness.sandbox import folders

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture
_ASK_VERSION = _PATH_BENEATH = 1
_NO_NEW_PRIVILEGES = 38
_WRITE_FILE, _REFER, _TRUNCATE = 1 << 1, 1 << 13, 1 << 14
_REMOVE_AND_MAKE = sum(1 << bit for bit in range(4, 13))


def version() -> int:
    """0 where the kernel has none."""
    return max(0, _syscall(_CREATE_RULESET, None, 0, _ASK_VERSION)) if sys.platform == "linux" else 0


def forbid_writes(protected: Sequence[Path], allowed: Sequence[Path]) -> None:
    """`allowed` folders stay writable, even inside a protected one."""
    on_files = _WRITE_FILE | _TRUNCATE * (version() >= 3)
    on_folders = on_files | _REMOVE_AND_MAKE | _REFER * (version() >= 2)
    ruleset = _checked(_syscall(_CREATE_RULESET, struct.pack("Q", on_folders), 8, 0))
    for path in (*allowed, *_all_beside(protected)):
        with suppress(OSError):
            descriptor = os.open(path, os.O_PATH)
            rights = on_folders if os.path.isdir(path) else on_files
            _syscall(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
            os.close(descriptor)
    _checked(ctypes.CDLL(None, use_errno=True).prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0))
    _checked(_syscall(_RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)


def _all_beside(protected: Sequence[Path]) -> Iterator[Path]:
    """Landlock can only allow, so it is given everything that neither is a protected folder nor holds one."""
    above = {parent for path in protected for parent in path.parents}
    for parent in above:
        for entry in folders.entries(parent):
            if not entry.is_symlink() and (path := Path(entry.path)) not in above and path not in protected:
                yield path


def _syscall(*arguments: int | bytes | None) -> int:
    words = (ctypes.c_long(argument) if isinstance(argument, int) else argument for argument in arguments)
    return int(ctypes.CDLL(None, use_errno=True).syscall(*words))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return result
