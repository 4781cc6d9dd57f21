"""A scratch view of the user's folder, so that a script neither changes it nor resumes from its own last run.

The view mirrors the folder's whole path, with links beside each ancestor, so `../data` still resolves.
"""

import os
import shutil
from collections import deque
from contextlib import suppress
from pathlib import Path

MAX_COPIED_FILE = 1 << 20
MAX_COPIED_BYTES = 64 << 20
MAX_ENTRIES = 2000
_LINKED_FOLDERS = {".git", "node_modules", "site-packages"}
_LINKED_IF_HOLDING = {"pyvenv.cfg", "conda-meta", ".harness-results", "CACHEDIR.TAG"}


def build_view(folder: Path, root: Path) -> None:
    """Afterwards `root / folder` stands for `folder`: small files are copies, and the rest are links."""
    in_view(folder, root).mkdir(parents=True)
    for ancestor in folder.parents:
        for entry in _entries(ancestor)[:MAX_ENTRIES]:
            with suppress(FileExistsError):
                (in_view(ancestor, root) / entry.name).symlink_to(entry.path)

    entries_left, bytes_left = MAX_ENTRIES, MAX_COPIED_BYTES
    waiting = deque([(folder, _entries(folder))])
    while waiting:
        source, entries = waiting.popleft()
        for entry in entries:
            target = in_view(source, root) / entry.name
            if entry.name == "__pycache__":
                continue
            if entry.is_dir(follow_symlinks=False) and not root.is_relative_to(entry.path):
                inside = _entries(Path(entry.path))
                if len(inside) <= entries_left and not _is_left_alone(entry, inside):
                    entries_left -= len(inside)
                    target.mkdir()
                    waiting.append((Path(entry.path), inside))
                    continue
            elif entry.is_file(follow_symlinks=False):
                with suppress(PermissionError, FileNotFoundError):
                    if (size := entry.stat().st_size) <= min(MAX_COPIED_FILE, bytes_left):
                        shutil.copy2(entry.path, target)
                        bytes_left -= size
                        continue
            elif entry.is_symlink():
                # A link within the folder leads to the copy, not back out to the original.
                destination = Path(os.path.realpath(entry.path))
                target.symlink_to(in_view(destination, root) if destination.is_relative_to(folder) else destination)
                continue
            target.symlink_to(entry.path)


def in_view(path: Path, root: Path) -> Path:
    return root / path.relative_to(path.anchor)


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except OSError:
        return []


def _is_left_alone(folder: os.DirEntry[str], inside: list[os.DirEntry[str]]) -> bool:
    return folder.name in _LINKED_FOLDERS or any(entry.name in _LINKED_IF_HOLDING for entry in inside)
