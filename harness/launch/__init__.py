"""Starts, watches and ends ranks."""

from __future__ import annotations

from contextlib import AbstractContextManager, closing
from typing import TYPE_CHECKING

from harness.errors import UsageError

if TYPE_CHECKING:
    from harness.launch.fleet import Launcher


def open_launcher(name: str) -> AbstractContextManager[Launcher]:
    """Each is imported only when it is asked for, since node processes import this package too."""
    if name == "local":
        from harness.launch.local import LocalLauncher

        return closing(LocalLauncher())
    if name == "docker":
        from harness.launch.docker import DockerLauncher

        return closing(DockerLauncher())
    raise UsageError(f"there is no launcher {name!r}; use 'local' or 'docker'")
