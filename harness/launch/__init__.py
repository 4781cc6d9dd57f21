"""Starts, watches and ends ranks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from harness.errors import UsageError

if TYPE_CHECKING:
    from harness.launch.node_group import Launcher


@contextmanager
def open_launcher(name: str, early_servers: int = 0) -> Iterator[Launcher]:
    """Each is imported only when it is asked for, since fork servers import this package too.

    A local launcher starts `early_servers` fork servers before it does anything else.
    """
    if name == "local":
        from harness.launch.fork_server_pool import ForkServerPool

        with closing(ForkServerPool()) as pool:
            pool.start_early(early_servers)
            from harness.launch.local import LocalLauncher

            with closing(LocalLauncher(pool)) as local:
                yield local
    elif name == "docker":
        from harness.launch.docker import DockerLauncher

        with closing(DockerLauncher()) as docker:
            yield docker
    else:
        raise UsageError(f"there is no launcher {name!r}; use 'local' or 'docker'")
