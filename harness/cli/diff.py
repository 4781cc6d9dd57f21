"""What `harness diff` does once its arguments are read. It is the check `compare`, with a base."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.cli.running import execute
from harness.cli.streams import print_error
from harness.errors import HarnessError, Unverified, UsageError

if TYPE_CHECKING:
    from harness.scenario.job import Job

_SKIP_COMMIT, _ABORT_BISECT = 125, 128  # what `git bisect run` takes these for; 1 to 124 all mean "bad"


def diff(
    script: str,
    args: Sequence[str],
    base: Mapping[str, str | None],
    overrides: Sequence[str],
    out: Path | None,
    watch: bool,
    **options: Any,
) -> int:
    """`base` holds the options of `compare` that have a flag, and `options` are those of `script_job`."""
    given = {key: value for key, value in base.items() if value is not None}
    if not given and not any(
        override.startswith("checks.compare.") and _names_base(override) for override in overrides
    ):
        given = {"base": "HEAD"}

    def load() -> Sequence[Job]:
        from harness.checks.catalog import CHECKS
        from harness.scenario import script_job

        # JSON is YAML, and keeps a revision such as 1e5 from being read as a number.
        keys = [f"checks.compare.{key}={json.dumps(value, ensure_ascii=False)}" for key, value in given.items()]
        keys += ["checks.compare.match=rounding", "checks.liveness.short_epochs=false"]  # those have no base
        flags = [f"{_flag(key)}={value}" for key, value in given.items()]
        try:
            jobs = script_job(script, args, CHECKS, checks=["compare"], overrides=[*keys, *overrides], **options)
        except UsageError as error:
            raise UsageError(_in_own_words(str(error))) from None
        return [_as_diff(job, flags, overrides) for job in jobs]

    def run() -> int:
        return execute(load, out, "local", None, watch, early_servers=2)

    is_module = bool(options.get("is_module"))
    return _for_bisect(run, is_module or os.path.exists(script)) if _is_bisecting() else run()


def _names_base(override: str) -> bool:
    return override.removeprefix("checks.compare.").startswith(("base", "against"))


def _in_own_words(message: str) -> str:
    """Drops the scenario keys that the flags were turned into, which the user never typed."""
    message = re.sub(r"^--(set checks\.compare\.\w+|checks): checks\.compare: ", "", message)
    return re.sub(r"^--set checks\.compare\.base\w*", lambda key: _flag(key[0].rpartition(".")[2]), message)


def _flag(key: str) -> str:
    return f"--{key.replace('_', '-')}"


def _as_diff(job: Job, flags: Sequence[str], overrides: Sequence[str]) -> Job:
    options = (*flags, *job.invocation.options)
    return replace(job, invocation=replace(job.invocation, command="diff", options=options, overrides=tuple(overrides)))


def _is_bisecting() -> bool:
    """git tells the command that it runs nothing, so this looks for the file that `git bisect start` leaves."""
    if not shutil.which("git"):
        return False
    found = subprocess.run(["git", "rev-parse", "--git-path", "BISECT_START"], capture_output=True)
    return not found.returncode and os.path.exists(found.stdout.removesuffix(b"\n"))


def _for_bisect(run: Callable[[], int], has_script: bool) -> int:
    """Only a change may mark a commit as bad. One that cannot be judged is skipped, and a mistake ends the search."""
    try:
        code = run()
    except HarnessError as error:
        print_error(str(error))
        code = error.exit_code if has_script else Unverified.exit_code
    if code == Unverified.exit_code:
        print_error(f"git bisect is in progress, so the exit code is {_SKIP_COMMIT}, which skips this commit", "note")
        return _SKIP_COMMIT
    return _ABORT_BISECT if code in (UsageError.exit_code, HarnessError.exit_code) else code
