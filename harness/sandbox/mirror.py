"""A mirror of the user's folders in scratch space, for systems that allow no overlay.

`root / path` stands for `path`. Small files are copies, and the rest are links to the originals, which become the
mirror's own when the script is about to write to them.
"""

import ctypes
import fcntl
import os
import shutil
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from harness.sandbox import folders

MAX_COPIED_FILE = 1 << 20
MAX_COPIED_BYTES = 64 << 20
MAX_ENTRIES = 2000
_MOST_LINKS_FOLLOWED = 40
_AT_CWD, _EXCHANGE = -100, 2


class Mirror:
    def __init__(self, root: Path, protected: Sequence[Path]) -> None:
        self.root, self._protected = root, protected
        self._above = {parent for path in protected for parent in path.parents}

    def of(self, path: Path) -> Path:
        return self.root / path.relative_to(path.anchor)

    def build(self, copied: Sequence[Path], hidden: Collection[Path]) -> None:
        """Copies what it can of the `copied` folders, nearest first, and mirrors the way to all that is protected."""
        real = {path for folder in copied for path in (folder, *folder.parents)} | self._above
        for folder in real:
            self.of(folder).mkdir(parents=True, exist_ok=True)
        for folder in real.difference(copied):
            beside = [Path(entry.path) for entry in folders.entries(folder, MAX_ENTRIES)]
            for path in (*beside, *(path for path in self._protected if path.parent == folder)):
                with suppress(FileExistsError):
                    self._link(path, self.of(path))
        entries_left, bytes_left = MAX_ENTRIES, MAX_COPIED_BYTES
        waiting = deque(folders.entries(folder) for folder in dict.fromkeys(copied))
        while waiting:
            for entry in waiting.popleft():
                path = Path(entry.path)
                if entry.name == "__pycache__" or path in hidden or path in real:
                    continue
                if entry.is_dir(follow_symlinks=False) and not self.root.is_relative_to(path):
                    inside = folders.entries(path, entries_left + 1)
                    if len(inside) <= entries_left and not folders.is_installed(inside, entry.name):
                        entries_left -= len(inside)
                        self.of(path).mkdir()
                        waiting.append(inside)
                        continue
                elif entry.is_file(follow_symlinks=False):
                    with suppress(PermissionError, FileNotFoundError):
                        if (size := entry.stat().st_size) <= min(MAX_COPIED_FILE, bytes_left):
                            shutil.copy2(path, self.of(path))
                            bytes_left -= size
                            continue
                self._link(path, self.of(path))

    def make_own(self, path: Path, keep_contents: bool = True, whole_tree: bool = False) -> None:
        """Replaces each link on the way to a path in the mirror, and at its end, by a folder or file of its own."""
        current, waiting, followed = self.root, deque(path.relative_to(self.root).parts), 0
        while waiting and followed < _MOST_LINKS_FOLLOWED:
            current /= waiting.popleft()
            if (target := _target_of(current)) is None:
                continue
            if target.is_relative_to(self.root):
                waiting.extendleft(reversed(target.relative_to(self.root).parts))
                current, followed = self.root, followed + 1
            elif folders.lies_in(target, self._protected):
                self._replace(current, keep_contents)
            else:
                return
        for entry in folders.entries(current) if whole_tree else ():
            target = _target_of(Path(entry.path))
            if entry.is_dir() and not (target and target.is_relative_to(self.root)):
                self.make_own(Path(entry.path), whole_tree=True)

    def _link(self, original: Path, link: Path) -> None:
        """A link of the user's own leads to the mirror of its target, so that each file has one place."""
        target = Path(os.path.realpath(original)) if original.is_symlink() else original
        is_mirrored = target != original and (folders.lies_in(target, self._protected) or target in self._above)
        link.symlink_to(self.of(target) if is_mirrored else target)

    def _replace(self, link: Path, keep_contents: bool) -> None:
        with open(self.root.with_name("mirror.lock"), "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if (original := _target_of(link)) is None:  # another rank was first
                return
            own = self.root.with_name("mirror.next")
            if original.is_dir():
                own.mkdir()
                for entry in folders.entries(original):
                    self._link(Path(entry.path), own / entry.name)
                _exchange(own, link)
            elif original.is_file():
                shutil.copyfile(original if keep_contents else os.devnull, own)
                shutil.copymode(original, own)
                own.replace(link)


def _target_of(path: Path) -> Path | None:
    try:
        return Path(os.path.normpath(path.parent / os.readlink(path)))
    except OSError:
        return None


def _exchange(folder: Path, link: Path) -> None:
    """At one stroke where the system can, since another rank may be reading through the link."""
    exchange = getattr(ctypes.CDLL(None), "renameat2", None)
    if exchange and exchange(_AT_CWD, os.fsencode(folder), _AT_CWD, os.fsencode(link), _EXCHANGE) == 0:
        folder.unlink()
    else:
        link.unlink()
        folder.rename(link)
