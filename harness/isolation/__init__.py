"""Puts a rank of a user's script inside its view, so that nothing that it does outlives the check."""

from collections.abc import Sequence
from typing import Any

from harness.evidence.assignment import Assignment
from harness.evidence.run import Protected
from harness.isolation import shared_memory
from harness.isolation.http_clients import HttpGuard
from harness.isolation.loaded_secrets import SecretFinder
from harness.isolation.programs import ProgramGuard
from harness.isolation.redirects import Redirector
from harness.isolation.temporary_folder import move_temporary_folder
from harness.isolation.writes import WriteGuard
from harness.rank.event_sender import EventSender
from harness.rank.patching import Function, Patch
from harness.sandbox import landlock, overlay, system_call_filter

_guarded = False
_SPAWNING = Patch(
    "A process that the script spawns is protected too.", "multiprocessing.spawn:get_preparation_data", changes=True
)


def enter(assignment: Assignment, descriptors: Sequence[int], sender: EventSender) -> None:
    """Before the rank has a second thread. The descriptors are the system call filter's, and the namespaces."""
    view = assignment.view
    assert view
    overlay.enter(descriptors[1:])
    # Under an overlay, Landlock covers the file systems that are mounted later. Its first version forbids renames.
    if view.protection == "landlock" or (view.protection == "overlay" and landlock.version() > 1):
        landlock.allow_writes_only_to([*view.real, *view.covered, "/dev", "/proc"])
    is_filtered = system_call_filter.install(view, descriptors[0], assignment.rank)
    sender.send(Protected(protection=view.protection, filters_connections=is_filtered))
    _guard_python(assignment, sender)
    SecretFinder(sender, assignment).install()


def _guard_python(assignment: Assignment, sender: EventSender | None) -> None:
    """The kernel's restrictions pass to every child. These pass to forks, and to those that multiprocessing spawns."""
    global _guarded
    if _guarded or not (view := assignment.view):
        return
    _guarded = True
    move_temporary_folder(view)
    WriteGuard(view, sender).install()
    if view.root:  # after the guard, which then sees each path as it was redirected
        Redirector(view).install()
        ProgramGuard(view, sender).install()
        shared_memory.note_new_names(view.private)
    HttpGuard(assignment, sender).install()

    def prepare_child(get_preparation_data: Function, name: str) -> Any:
        return get_preparation_data(name) | {"harness": _GuardOnArrival(assignment)}

    _SPAWNING.wrap(prepare_child)


class _GuardOnArrival:
    """A spawned process unpickles this before it imports the script."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment

    def __reduce__(self) -> tuple[Any, ...]:
        return _guard_python, (self._assignment, None)
