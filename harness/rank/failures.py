"""Turns what a script raised into a rank's final event."""

import sys
import traceback

from harness.evidence.assignment import Assignment
from harness.evidence.run import Ended
from harness.rank import protection

LONGEST_MESSAGE = 2000


def report(assignment: Assignment, error: BaseException) -> Ended | None:
    """Prints it as Python would. None for an exit with code 0."""
    if not isinstance(error, SystemExit):
        traceback.print_exception(error)
    elif error.code in (None, 0):
        return None
    else:
        print(error.code, file=sys.stderr)
    return describe(assignment, error)


def describe(assignment: Assignment, error: BaseException) -> Ended:
    locator = assignment.locator
    frames = traceback.extract_tb(error.__traceback__)
    if isinstance(error, SyntaxError) and error.filename and error.lineno:  # a line that never ran has no frame
        frames.append(traceback.FrameSummary(error.filename, error.lineno, "<module>", line=error.text))
    position = locator.locate(frames)
    if assignment.view and (refusal := protection.refused_write(assignment.view, error)):
        where = f" at {position.location}" if position.location else ""
        message = f"a write{where} was refused, to protect your files: {refusal.message[:LONGEST_MESSAGE]}"
        return Ended(how="unable", reason=refusal.reason, message=locator.tidy(message), hint=refusal.hint)
    if isinstance(error, SystemExit):
        return Ended(
            how="exited", message=locator.tidy(f"sys.exit({error.code!r})"[:LONGEST_MESSAGE]), position=position
        )
    message = f"{type(error).__name__}: {error}".removesuffix(": ")
    return Ended(how="raised", message=locator.tidy(message[:LONGEST_MESSAGE]), position=position)
