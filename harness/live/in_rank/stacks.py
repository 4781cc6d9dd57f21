"""Reads the training thread's stack."""

import sys
import threading
from types import FrameType

from harness import thread_stacks
from harness.live.protocol import is_users, with_autograd_thread
from harness.thread_stacks import StackFrame

_C10D = "torch/distributed/distributed_c10d.py"
_PHASES = (
    ("torch/autograd/graph.py", "the backward pass"),
    ("torch/utils/data/", "the data loader"),
    ("torch/nn/modules/module.py", "the forward pass"),
    ("torch/optim/", "the optimizer step"),
)


def of_thread(thread: int) -> list[StackFrame]:
    """Outermost first."""
    stacks = thread_stacks.of_other_threads()
    own = stacks.pop(thread, [])
    stacks.pop(threading.main_thread().ident or 0, None)
    return with_autograd_thread(own, stacks.values())


def caller() -> tuple[str | None, str | None]:
    """The innermost line of the user's in this thread, and the function of torch.distributed that it called."""
    frame: FrameType | None = sys._getframe(1)
    collective = None
    while frame:
        code = frame.f_code
        if is_users(code.co_filename):
            return f"{code.co_filename}:{frame.f_lineno}", collective
        if code.co_filename.endswith(_C10D) and not code.co_name.startswith(("_", "<")):
            collective = code.co_name
        frame = frame.f_back
    return None, collective


def place_of(stack: list[StackFrame]) -> str:
    """The phase, the user's innermost function and its line, on three lines. The innermost phase counts."""
    phase = next((name for file, _, _ in reversed(stack) for part, name in _PHASES if part in file), "")
    file, line, function = next((frame for frame in reversed(stack) if is_users(frame[0])), stack[-1])
    return f"{phase}\n{function}\n{file}:{line}"
