"""Puts a rank inside its view, and tells a write that the view refused from a fault of the script."""

import errno
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from harness.errors import Unverified
from harness.evidence.assignment import REFUSAL_HINT, Assignment, View
from harness.evidence.run import Protected, WroteOutside
from harness.rank.event_sender import EventSender
from harness.rank.file_writes import WriteWatcher
from harness.sandbox import landlock, overlay

_MOST_LISTED = 100
_LONGEST_TEMPORARY_FOLDER = 72  # multiprocessing makes sockets below it, and their paths hold 107 bytes
_REFUSAL = re.compile(
    r"Permission denied|Read-only file system|readonly database|unable to open database|Value too large for defined"
    r"|File .* cannot be opened|Invalid cross-device link"
)


def enter(assignment: Assignment, view: View, namespaces: Sequence[int], sender: EventSender) -> None:
    """Before the rank has a second thread."""
    scratch = Path(assignment.scratch).parent
    sender.send(Protected(protection=view.protection, folders=view.protected))
    overlay.enter(namespaces)
    if view.protection == "landlock":
        landlock.forbid_writes(list(map(Path, view.protected)), [scratch, Path("/dev"), *map(Path, view.writable)])
    if len(temporary := os.path.join(view.private, "tmp")) <= _LONGEST_TEMPORARY_FOLDER:
        os.environ["TMPDIR"], tempfile.tempdir = temporary, None
    listed: set[str] = set()

    def note(path: str) -> None:
        if path not in listed and len(listed) < _MOST_LISTED:
            listed.add(path)
            sender.send(WroteOutside(path=path))

    WriteWatcher(view, str(scratch), note).install()


def refused_write(view: View, error: BaseException) -> Unverified | None:
    """An overlay refuses almost nothing, so there only its own errors count."""
    for cause in _chain(error):
        file = getattr(cause, "filename", None)
        if isinstance(cause, OSError) and cause.errno == errno.EACCES and isinstance(file, str | bytes | os.PathLike):
            place = file if os.path.exists(file) else os.path.dirname(os.path.abspath(file))
            is_ours = os.access(place, os.W_OK)  # which knows nothing of the protection
        elif view.protection == "overlay":
            is_ours = isinstance(cause, OSError) and cause.errno == errno.EOVERFLOW
        else:
            is_ours = bool(_REFUSAL.search(f"{cause} {getattr(cause, 'stderr', '')}"))
        if is_ours:
            return Unverified("write_refused", f"{type(cause).__name__}: {cause}", REFUSAL_HINT)
    return None


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
