"""Turns what a script raised into a rank's final event."""

import os
import subprocess
import sys
import traceback
from types import ModuleType

from torch.nn.parallel import DistributedDataParallel

from harness import torch_messages
from harness.evidence.assignment import Assignment
from harness.evidence.run import Ended
from harness.rank.gpu_needs import NotOnGloo, wants_gpu

LONGEST_MESSAGE = 2000


def report(assignment: Assignment, error: BaseException) -> Ended | None:
    """Prints the exception as Python would, and returns the rank's final event. That is None for exit code 0."""
    error = _behind_exit(error)
    if not isinstance(error, SystemExit):
        if isinstance(error, subprocess.CalledProcessError) and (said := error.stderr or error.output):
            print(os.fsdecode(said), file=sys.stderr)  # the script captured it, and the exception does not show it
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
    is_exit = isinstance(error, SystemExit)
    message = f"sys.exit({error.code!r})" if isinstance(error, SystemExit) else f"{type(error).__name__}: {error}"
    return Ended(
        how="exited" if is_exit else "raised",
        message=locator.tidy(message.removesuffix(": ")[:LONGEST_MESSAGE]),
        position=position,
        wants_gpu=wants_gpu(error, frames),
        wants_nccl=any(isinstance(one, NotOnGloo) for one in (error, error.__cause__)),
        is_unavoidable=_lacks_name(error) or torch_messages.WEIGHTS_ONLY in message,
        lacks_item=any(isinstance(one, StopIteration) for one in (error, error.__cause__)),
    )


def _behind_exit(error: BaseException) -> BaseException:
    """Returns the exception that a function caught only to exit with a bare error code, as Hydra's `main` does."""
    caught = error.__context__
    is_bare_exit = isinstance(error, SystemExit) and isinstance(error.code, int) and error.code
    if not (is_bare_exit and isinstance(caught, Exception)):
        return error
    *_, (exiting, _) = traceback.walk_tb(error.__traceback__)
    return caught if caught.__traceback__ and caught.__traceback__.tb_frame is exiting else error


def _lacks_name(error: BaseException) -> bool:
    """Whether the error is about a name that does not exist, which no shortening of the data can cause.

    That is an ImportError, or an AttributeError of a Python module or of a DDP wrapper, as from `model.generate` where
    `model.module.generate` was meant. nn.Module does not set `error.obj`, so the owner is read from its frame.
    """
    if not isinstance(error, AttributeError):
        return isinstance(error, ImportError)
    *_, (raiser, _) = traceback.walk_tb(error.__traceback__)
    owner = raiser.f_locals.get("self") if raiser.f_code.co_name == "__getattr__" else error.obj
    return isinstance(owner, ModuleType | DistributedDataParallel)
