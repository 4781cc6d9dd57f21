"""The command that runs one check of one job again."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from harness.scenario.checklist import ALWAYS
from harness.scenario.job import Job
from harness.scenario.overrides import read_override
from harness.scenario.secrets import secrets_of
from harness.scenario.sources import STANDARD_INPUT


def with_run_options(jobs: Sequence[Job], launcher: str, baseline: Path | None) -> list[Job]:
    """Notes the options that the reader never sees, since a rerun needs them too."""
    options = ["--launcher", launcher] if launcher != "local" else []
    if baseline:
        # `results/latest` points elsewhere once this run ends.
        options += ["--baseline", str(baseline.resolve() if baseline.is_symlink() else baseline)]
    return [
        replace(job, invocation=replace(job.invocation, options=(*job.invocation.options, *options))) for job in jobs
    ]


def rerun_command(job: Job, check_name: str, further: Sequence[str] = ()) -> str:
    """For a POSIX shell, in the folder where the harness was started. `further` is added to the options."""
    asked = job.invocation
    # `liveness` has no run of its own: it watches those of the other checks.
    checks = asked.checks if check_name == ALWAYS else (check_name,)
    options = ["--checks", ",".join(checks)] if checks and asked.command == "check" else []
    given = list(asked.options)
    if "--backend" in given and any(word.startswith("backend=") for word in further):
        at = given.index("--backend")
        del given[at : at + 2]
    options += given
    if asked.strict:
        options.append("--strict")
    options += [word for entry in asked.accept for word in ("--accept", entry)]
    options += [word for path in asked.allow_write for word in ("--allow-write", path)]
    options += [word for host in asked.allow_host for word in ("--allow-host", host)]
    for override in asked.overrides:
        if not checks or read_override(override).check in (None, ALWAYS, *checks):
            options += ["--set", override]
    options += further
    if asked.among_others:
        options += ["--job", job.name]
    secrets = secrets_of(job)
    options = list(map(secrets.mask_word, options))
    if asked.script:
        if asked.is_module:
            options.append("-m")
        return shlex.join(
            ["harness", asked.command, *options, _path(asked.script[0]), *map(secrets.mask_word, asked.script[1:])]
        )
    if job.source:
        return shlex.join(["harness", "run", _path(str(job.source)), *options])
    command = shlex.join(["harness", "run", STANDARD_INPUT, *options])
    on_one_line = secrets.mask(asked.text or "").translate({ord("\\"): r"\\", ord("\n"): r"\n", ord("\r"): r"\r"})
    return f"printf %b {shlex.quote(on_one_line)} | {command}"


def _path(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path
