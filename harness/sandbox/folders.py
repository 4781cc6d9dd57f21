"""Which of the user's folders are protected."""

import os
import shutil
import stat
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

SHARED_MEMORY = "/dev/shm"
SHARED_MEMORY_LIST = "shared-memory"  # in a view's private folder: patterns of the names that its ranks made

_MOST_SEARCHED = 50_000  # entries, for links
_MOST_IN_A_FOLDER = 2000
_MOST_PROTECTED = 64
_INSTALLED = {".git", "node_modules", "site-packages"}
_INSTALLED_IF_HOLDING = {"pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"}
_NOT_THE_USERS = ("/dev", "/proc", "/sys", "/usr", "/bin", "/lib", "/etc")


def find_protected(folders: Iterable[str]) -> list[Path]:
    """These folders, the repositories that they lie in, and where their links lead. Real paths, none inside another."""
    own = [path for folder in folders if (path := Path(folder).resolve()).is_dir() and path != path.parent]
    found = outermost([*own, *filter(None, map(_repository_of, own))])
    waiting, searched = deque(dict.fromkeys([*own, *found])), 0
    visited = set(waiting)
    while waiting and searched < _MOST_SEARCHED and len(found) < _MOST_PROTECTED:
        inside = entries(waiting.popleft(), _MOST_IN_A_FOLDER)
        searched += len(inside)
        for entry in () if is_installed(inside) else inside:
            path = Path(os.path.realpath(entry.path) if entry.is_symlink() else entry.path)
            if entry.is_symlink() and _holds_users_data(path) and not lies_in(path, found):
                found = outermost([*found, path])
            if entry.name not in _INSTALLED and path not in visited and os.path.isdir(entry) and lies_in(path, found):
                visited.add(path)
                waiting.append(path)
    return found


def named_in(arguments: Iterable[str], folder: str) -> Iterator[Path]:
    """The folders with files in them that a script's arguments name, as `--resume /runs/7/last.pt` does."""
    for word in (argument.rpartition("=")[2] for argument in arguments):
        with suppress(OSError, ValueError):
            path = Path(folder, os.path.expanduser(word)).resolve()
            path = path.parent if path.is_file() else path
            is_everyones = Path.home().is_relative_to(path) or Path(tempfile.gettempdir()).is_relative_to(path)
            if "/" in word and _holds_users_data(path) and entries(path, 1) and not is_everyones:
                yield path


def outermost(paths: Iterable[Path]) -> list[Path]:
    distinct = list(dict.fromkeys(paths))
    return [path for path in distinct if not any(other in path.parents for other in distinct)]


def lies_in(path: str | Path, folders: Iterable[str | Path]) -> bool:
    return any(f"{path}/".startswith(f"{str(folder).rstrip('/')}/") for folder in folders)


def entries(folder: Path, most: int | None = None) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as found:
            return list(islice(found, most))
    except OSError:
        return []


def is_installed(inside: Iterable[os.DirEntry[str]], name: str = "") -> bool:
    """Whether a folder is an environment, a cache or a repository's history."""
    return name in _INSTALLED or any(entry.name in _INSTALLED_IF_HOLDING for entry in inside)


def remove_tree(folder: str | Path) -> None:
    """Also where a script, or the overlay, has left folders that their owner may not write to."""
    shutil.rmtree(folder, ignore_errors=True)
    for parent, names, _ in os.walk(folder):
        for path in (os.path.join(parent, name) for name in names):
            with suppress(OSError):
                if not os.path.islink(path):
                    os.chmod(path, stat.S_IRWXU)
    shutil.rmtree(folder, ignore_errors=True)


def remove_shared_memory(listed: Path) -> None:
    """Ranks are killed at the step limit, so they cannot remove what they made there."""
    with suppress(OSError):
        for pattern in set(map(os.fsdecode, listed.read_bytes().split(b"\0"))) - {""}:
            for path in Path(SHARED_MEMORY).glob(pattern):
                if path.is_dir() and not path.is_symlink():
                    remove_tree(path)
                else:
                    path.unlink(missing_ok=True)


def _repository_of(folder: Path) -> Path | None:
    repository = next((path for path in folder.parents if os.path.exists(path / ".git")), None)
    return None if repository is None or Path.home().is_relative_to(repository) else repository


def _holds_users_data(path: Path) -> bool:
    is_system = path == path.parent or (lies_in(path, _NOT_THE_USERS) and not lies_in(path, [SHARED_MEMORY]))
    return not is_system and (os.path.isdir(path) or os.path.isfile(path))
