"""What the tests of one pytest process share: a launcher, whose node processes stay warm."""

import os
from dataclasses import dataclass

import pytest

from harness.launch.local import LocalLauncher


@dataclass(frozen=True)
class Shared:
    launcher: LocalLauncher
    environment: dict[str, str]  # when it was opened


_KEY = pytest.StashKey[Shared]()


def shared(config: pytest.Config) -> Shared:
    if _KEY not in config.stash:
        config.stash[_KEY] = Shared(LocalLauncher(), dict(os.environ))
        config.add_cleanup(config.stash[_KEY].launcher.close)
    return config.stash[_KEY]
