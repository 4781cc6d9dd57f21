"""Turns scenarios into jobs.

`loading` calls these modules in turn: sources, yaml_reader, overrides, validation, matrix and job_builder.
"""

from harness.scenario.loading import load_jobs, script_job
from harness.scenario.rerun import rerun_command, with_run_options
from harness.scenario.workload import WrittenWorkload, fill_placeholders, resolve_workload

__all__ = [
    "WrittenWorkload",
    "fill_placeholders",
    "load_jobs",
    "rerun_command",
    "resolve_workload",
    "script_job",
    "with_run_options",
]
