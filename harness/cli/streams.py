"""The commands' own output. It imports `harness.report` only when it writes, so that `--help` answers at once."""

import contextlib

from harness.errors import HarnessError


def show(text: str) -> None:
    """Prints a line. A reader that has gone, as after `| head`, does not change the exit code."""
    from harness.report.stdout import Stdout

    Stdout().write(f"{text}\n")


def print_error(message: str, label: str = "error") -> None:
    """Prints to standard error. Users' text in the message can drive neither the terminal nor a workflow."""
    from harness.report.stdout import Stdout
    from harness.report.text import printable, without_workflow_commands

    lines = without_workflow_commands(printable(message.rstrip())).split("\n")
    with contextlib.suppress(HarnessError):
        Stdout(stderr=True).write(f"{label}: " + f"\n{' ' * (len(label) + 2)}".join(lines) + "\n")
