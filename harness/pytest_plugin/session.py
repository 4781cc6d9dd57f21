"""What the tests of one pytest process share: a launcher, whose fork servers stay warm."""

import os
from dataclasses import dataclass

import pytest

from harness.launch.local import LocalLauncher


@dataclass(frozen=True)
class SessionState:
    launcher: LocalLauncher
    environment: dict[str, str]  # when it was opened


_KEY = pytest.StashKey[SessionState]()


def session_state(config: pytest.Config) -> SessionState:
    if _KEY not in config.stash:
        config.stash[_KEY] = SessionState(LocalLauncher(), dict(os.environ))
        config.add_cleanup(config.stash[_KEY].launcher.close)
    return config.stash[_KEY]
