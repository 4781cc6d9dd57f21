"""Jobs -> the runs that their checks need -> evidence -> verdicts."""

from harness.runner.job import run_job
from harness.runner.session import run_jobs

__all__ = ["run_job", "run_jobs"]
