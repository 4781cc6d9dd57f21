"""Turns the inputs of action.yml into a command line, and runs it. No input passes through a shell."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from harness.cli import main as harness
from harness.cli.streams import print_error
from harness.errors import UsageError


def given(name: str) -> str:
    return os.environ.get(f"INPUT_{name.upper().replace('-', '_')}", "").strip()


def words(name: str) -> list[str]:
    try:
        return shlex.split(given(name))
    except ValueError as error:
        raise UsageError(f"the input `{name}` cannot be split into words: {str(error).lower()}") from None


def git(*arguments: str) -> str:
    """Its output, which is empty if it failed."""
    try:
        done = subprocess.run(["git", *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    except OSError:
        return ""
    return "" if done.returncode else done.stdout.strip() or "done"


def fetched(revision: str) -> str:
    """A checkout has only one commit by default. If the base cannot be fetched, the harness says that it is missing."""
    if git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}"):
        return revision
    depth = ["--depth=1"] if git("rev-parse", "--is-shallow-repository") == "true" else []
    has_fetched = git("fetch", "--no-tags", *depth, "--end-of-options", "origin", revision)
    return git("rev-parse", "FETCH_HEAD") if has_fetched else revision


def command_line() -> list[str]:
    if bool(given("scenarios")) == bool(given("script")):
        raise UsageError("give the action either the input `scenarios` or the input `script`")
    if given("script-args") and not given("script"):
        raise UsageError("the input `script-args` needs the input `script`; a scenario has `workload.args`")
    if given("base") and not given("script"):
        raise UsageError("the input `base` needs the input `script`; a scenario has the check `compare`")
    if len(given("out").splitlines()) != 1:
        raise UsageError("the input `out` must name one folder")
    options = words("options")
    if any(word.partition("=")[0] == "--out" for word in options):
        raise UsageError("give the folder as the input `out`, not among `options`, so that it is uploaded")
    options += ["--out", given("out"), *(["--job", given("job")] if given("job") else [])]
    if given("script"):
        command = ["diff", f"--base={fetched(given('base'))}"] if given("base") else ["check"]
        return [*command, *options, "--", given("script"), *words("script-args")]
    return ["run", *options, "--", *filter(None, map(str.strip, given("scenarios").splitlines()))]


def main() -> int:
    try:
        code = harness(command_line())
    except UsageError as error:
        print_error(str(error))
        code = error.exit_code
    with open(os.environ["GITHUB_OUTPUT"], "a") as outputs:
        print(f"exit-code={code}", file=outputs)
        # After a refusal the folder can only hold what an earlier run or the user put there.
        if code != UsageError.exit_code:
            print(f"results={Path(given('out')).absolute()}", file=outputs)
    return code


if __name__ == "__main__":
    sys.exit(main())
