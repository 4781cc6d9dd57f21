"""Turns the inputs of action.yml into a command line, and runs it. No input passes through a shell."""

import os
import shlex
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


def command_line() -> list[str]:
    if bool(given("scenarios")) == bool(given("script")):
        raise UsageError("give the action either the input `scenarios` or the input `script`")
    if given("script-args") and not given("script"):
        raise UsageError("the input `script-args` needs the input `script`; a scenario has `workload.args`")
    if len(given("out").splitlines()) != 1:
        raise UsageError("the input `out` must name one folder")
    options = words("options")
    if any(word.partition("=")[0] == "--out" for word in options):
        raise UsageError("give the folder as the input `out`, not among `options`, so that it is uploaded")
    options += ["--out", given("out"), *(["--job", given("job")] if given("job") else [])]
    if given("script"):
        return ["check", *options, "--", given("script"), *words("script-args")]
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
