"""Checks a git revision out into a temporary folder. The user's work tree, index and refs are only read."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from harness.errors import Unverified, UsageError
from harness.instruments.base import Checkout
from harness.results.files import MARKER
from harness.sandbox.folders import remove_tree
from harness.scenario.spelling import quoted

_SUBMODULE = "160000"
_LINKED_PARENTS = 2  # so that a path such as ../data still leads somewhere
_MOST_ENTRIES = 10_000  # of an untracked folder that is rebuilt; a larger one is linked as a whole


class _GitFailed(Exception):
    pass


@dataclass(frozen=True)
class Revision:
    name: str  # as the user wrote it
    commit: str
    work_tree: Path

    @classmethod
    def find(cls, name: str, folder: Path) -> "Revision":
        """Raises UsageError."""
        try:
            work_tree = Path(_git(folder, "rev-parse", "--show-toplevel").removesuffix("\n"))
        except _GitFailed as error:
            remedy = "Commit the script first, or name another base: a Python, an image or other arguments."
            raise UsageError(f"no git repository was found at {folder} ({error}). {remedy}") from None
        try:
            commit = _git(work_tree, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}").strip()
        except (_GitFailed, ValueError):
            remedy = "name a commit, branch or tag, and fetch it first if this clone is shallow"
            raise UsageError(f"the repository {work_tree} has no revision {quoted(name)}; {remedy}") from None
        return cls(name, commit, work_tree.resolve())

    def __str__(self) -> str:
        return self.commit[:7] if self.commit.startswith(self.name) else f"{self.name} ({self.commit[:7]})"

    def has(self, file: Path) -> bool:
        try:
            _git(self.work_tree, "cat-file", "-e", f"{self.commit}:{file.resolve().relative_to(self.work_tree)}")
        except _GitFailed:
            return False
        return True

    @contextmanager
    def checked_out(self) -> Iterator[Checkout]:
        """What git does not track, such as data, is linked in. New Python files are not, being part of the change."""
        temporary = Path(tempfile.mkdtemp(prefix="harness-base-")).resolve()
        try:
            checkout = Checkout(work_tree=str(self.work_tree), root=str(temporary / "files"))
            tree = Path(checkout.root + checkout.work_tree)
            try:
                _export(self.work_tree, self.commit, tree, temporary / "index")
            except (_GitFailed, OSError) as error:
                hint = "Fetch what the revision needs, and point TMPDIR at a folder with room for it."
                raise Unverified("unfit_base", f"{self} could not be checked out: {error}", hint) from None
            for real, own in list(zip(self.work_tree.parents, tree.parents, strict=False))[:_LINKED_PARENTS]:
                _link_neighbours(real, own, temporary)
            yield checkout
        finally:
            remove_tree(temporary)


def _export(work_tree: Path, commit: str, target: Path, index: Path) -> None:
    """Through an index of its own, since `git archive` leaves files out and `git worktree` changes the repository."""
    target.mkdir(parents=True, exist_ok=True)
    index.unlink(missing_ok=True)
    _git(work_tree, "read-tree", "--no-sparse-checkout", "--no-recurse-submodules", commit, index=index)
    _git(work_tree, "checkout-index", "--all", f"--prefix={target}/", index=index)
    for line in _listed(work_tree, "ls-tree", "-r", "-z", commit):
        facts, _, path = line.partition("\t")
        if facts.startswith(_SUBMODULE) and (work_tree / path / ".git").exists():
            _export(work_tree / path, facts.split()[2], target / path, index)
    tracked = _listed(work_tree, "ls-files", "-z")
    new_code = _listed(work_tree, "ls-files", "-z", "--others", "--exclude-standard", "--", "*.py")
    left_out = {work_tree / path for path in (*tracked, *new_code)}
    _link_entries(work_tree, target, left_out, {parent for path in left_out for parent in path.parents})


def _link_entries(real: Path, own: Path, left_out: set[Path], holders: set[Path]) -> None:
    """`holders` are the folders that hold something which is left out, and so cannot be linked as a whole."""
    with suppress(PermissionError):
        for entry in real.iterdir():
            counterpart = own / entry.name
            if entry in left_out or entry.name == "__pycache__" or counterpart.is_symlink():
                continue
            if entry not in holders and not counterpart.exists():
                own.mkdir(parents=True, exist_ok=True)
                _link(entry, counterpart)
            elif entry.is_dir() and not counterpart.is_file():
                _link_entries(entry, counterpart, left_out, holders)


def _link(real: Path, own: Path) -> None:
    """A folder is rebuilt from links if it can be, since `os.walk` and `rglob` skip a link and `rmtree` refuses one."""
    entries = _entries_to_rebuild(real)
    if entries is None:
        own.symlink_to(real)
        return
    own.mkdir()
    for entry in entries:
        counterpart = own / os.path.relpath(entry.path, real)
        counterpart.mkdir() if entry.is_dir(follow_symlinks=False) else counterpart.symlink_to(entry.path)


def _entries_to_rebuild(folder: Path) -> list[os.DirEntry[str]] | None:
    """All below it, parents first. None if it is no plain folder, is hidden or large, or holds results."""
    if folder.is_symlink() or folder.name.startswith("."):
        return None
    found: list[os.DirEntry[str]] = []
    waiting = [str(folder)]
    try:
        while waiting:
            with os.scandir(waiting.pop()) as entries:
                for entry in entries:
                    if entry.name == MARKER or len(found) == _MOST_ENTRIES:
                        return None
                    found.append(entry)
                    if entry.is_dir(follow_symlinks=False):
                        waiting.append(entry.path)
    except OSError:
        return None
    return found


def _link_neighbours(real: Path, own: Path, left_out: Path) -> None:
    with suppress(PermissionError):
        for entry in real.iterdir():
            if entry != left_out and not os.path.lexists(own / entry.name):
                (own / entry.name).symlink_to(entry)


def _listed(folder: Path, *arguments: str) -> list[str]:
    return _git(folder, *arguments).split("\0")[:-1]


def _git(folder: Path, *arguments: str, index: Path | None = None) -> str:
    # A hook's variables would point at the user's index. These options keep git from writing beside that.
    env = {name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_INDEX_FILE")}
    env |= {"GIT_OPTIONAL_LOCKS": "0"} | ({"GIT_INDEX_FILE": str(index)} if index else {})
    settings = (
        "core.splitIndex=false",
        "core.fsmonitor=false",
        "core.sparseCheckout=false",
        f"core.hooksPath={os.devnull}",
    )
    command = ["git", *(word for setting in settings for word in ("-c", setting)), *arguments]
    try:
        done = subprocess.run(command, cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True)
    except OSError as error:
        raise _GitFailed(f"git did not start: {error.strerror}") from None
    if done.returncode:
        raise _GitFailed(os.fsdecode(done.stderr).strip().partition("\n")[0].removeprefix("fatal: "))
    return os.fsdecode(done.stdout)
