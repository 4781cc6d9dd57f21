"""The name by which verdicts know this machine."""

import os
import platform


def host_name() -> str:
    """A container's own name says nothing of the machine to repair, so a scheduler may pass that in."""
    return os.environ.get("HARNESS_HOST") or platform.node()
