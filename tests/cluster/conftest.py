import os

from engine import client, image, network  # noqa: F401 (fixtures)

# Building Slurm's image downloads packages, so that test runs only on request.
collect_ignore = [] if os.environ.get("HARNESS_TEST_SLURM") else ["test_slurm.py"]
