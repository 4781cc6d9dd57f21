"""Seeds, determinism modes and one-call set-up for a distributed program.

Importing this starts neither CUDA nor a thread, so it is safe before a fork.
"""

from harness.seeding._flags import read_settings
from harness.seeding._generators import seed_everything, seed_worker
from harness.seeding._modes import Determinism, allow_nondeterminism, determinism, set_determinism
from harness.seeding._setup import Setup, setup

__all__ = [
    "Determinism",
    "Setup",
    "allow_nondeterminism",
    "determinism",
    "read_settings",
    "seed_everything",
    "seed_worker",
    "set_determinism",
    "setup",
]
