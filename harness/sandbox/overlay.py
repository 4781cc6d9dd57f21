"""Mounts an overlay over each protected folder, in a mount namespace that a run's ranks then enter.

The script sees its real paths, and all that it writes there lands in scratch space. This file also runs as a program,
since only a process with a single thread may make a user namespace.
"""

import ctypes
import json
import os
import re
import stat
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_BIND, _RECURSIVE, _PRIVATE = 1 << 12, 1 << 14, 1 << 18
_CAPABILITY_VERSION = 0x20080522


def mount(
    folders: Sequence[Path], optional: Sequence[Path], hidden: Sequence[Path], layers: Path, keep: Path
) -> tuple[list[int], list[str]] | None:
    """The namespaces to enter and the folders that they protect. None if this system does not allow it.

    `hidden` paths are absent in the overlay. `keep` stays the real folder, even inside a protected one.
    """
    if sys.platform != "linux":
        return None
    request = json.dumps([folders, optional, hidden, layers, keep], default=str)
    command = [sys.executable, "-I", "-S", __file__, request]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as holder:
        assert holder.stdout
        if not (answer := holder.stdout.readline()):
            return None
        kinds, mounted = json.loads(answer)
        return [os.open(f"/proc/{holder.pid}/ns/{kind}", os.O_RDONLY) for kind in kinds], mounted


def enter(namespaces: Sequence[int]) -> None:
    """Before the process has a second thread."""
    for descriptor in namespaces:
        _call("setns", descriptor, 0)
        os.close(descriptor)
    if len(namespaces) > 1:  # a user namespace grants every capability, and the script should have none
        _call("capset", (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)())


def _hold(folders: list[str], optional: list[str], hidden: list[str], layers: str, keep: str) -> None:
    kinds = _unshare()
    _call("mount", None, b"/", None, _RECURSIVE | _PRIVATE, None)
    real_keep, real_layers = (f"/proc/self/fd/{os.open(path, os.O_PATH)}" for path in (keep, layers))
    mounted = []
    for number, folder in enumerate([*folders, *optional]):
        try:
            _mount_one(folder, f"{real_layers}/{number}", hidden, is_privileged="user" not in kinds)
            mounted.append(folder)
        except OSError:
            if folder in folders:
                raise
    if any(Path(keep).is_relative_to(folder) for folder in mounted):
        _call("mount", real_keep.encode(), os.fsencode(keep), None, _BIND, None)
    print(json.dumps([kinds, mounted]), flush=True)
    sys.stdin.read()


def _unshare() -> list[str]:
    with suppress(PermissionError):
        _call("unshare", _NEW_MOUNTS)
        return ["mnt"]
    user, group = os.geteuid(), os.getegid()
    _call("unshare", _NEW_USER | _NEW_MOUNTS)
    for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
        Path("/proc/self", name).write_text(text)
    return ["user", "mnt"]


def _mount_one(folder: str, layer: str, hidden: list[str], is_privileged: bool) -> None:
    facts = os.stat(folder)
    # An overlay hides the mounts below it, and without privileges it cannot copy another owner's folder.
    is_own = (facts.st_uid, facts.st_gid) == (os.geteuid(), os.getegid())
    if any(Path(folder) in point.parents for point in _mount_points()) or not (is_privileged or is_own):
        raise OSError(f"{folder} does not suit an overlay")
    os.makedirs(f"{layer}/work")
    _copy_folder(folder, f"{layer}/upper")
    for path in (Path(path).relative_to(folder) for path in hidden if Path(path).is_relative_to(folder)):
        for parent in reversed(path.parents[:-1]):
            _copy_folder(f"{folder}/{parent}", f"{layer}/upper/{parent}")
        with suppress(OSError):
            os.mknod(f"{layer}/upper/{path}", stat.S_IFCHR)  # the overlay's mark for a deleted entry
    lower = f"/proc/self/fd/{os.open(folder, os.O_PATH)}"  # so that no name needs escaping
    options = f"lowerdir={lower},upperdir={layer}/upper,workdir={layer}/work,volatile"
    options += ",redirect_dir=on" if is_privileged else ",userxattr"
    _call("mount", b"overlay", os.fsencode(folder), b"overlay", 0, options.encode())


def _copy_folder(original: str, copy: str) -> None:
    """Without what is in it."""
    facts = os.stat(original)
    os.makedirs(copy, exist_ok=True)
    with suppress(OSError):
        os.chown(copy, facts.st_uid, facts.st_gid)
    os.chmod(copy, stat.S_IMODE(facts.st_mode) | stat.S_IRWXU)


def _mount_points() -> list[Path]:
    points = (line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    unescaped = (re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), point) for point in points)
    return [Path(os.fsdecode(point)) for point in unescaped]


def _call(name: str, *arguments: Any) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


if __name__ == "__main__":
    _hold(*json.loads(sys.argv[1]))
