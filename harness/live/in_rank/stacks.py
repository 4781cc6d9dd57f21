"""Reads the training thread's stack. No frame outlives a call, since a frame keeps the script's tensors alive."""

import gc
import sys
import threading
from types import FrameType

from harness.live.protocol import StackFrame, is_users, with_autograd_thread

_C10D = "torch/distributed/distributed_c10d.py"
_PHASES = (
    ("torch/autograd/graph.py", "the backward pass"),
    ("torch/utils/data/", "the data loader"),
    ("torch/nn/modules/module.py", "the forward pass"),
    ("torch/optim/", "the optimizer step"),
)
_DEEPEST = 1000


def of_thread(thread: int) -> list[StackFrame]:
    """Outermost first."""
    # Before Python 3.12, a garbage collection inside `_current_frames` can deadlock the process.
    must_pause = sys.version_info < (3, 12) and gc.isenabled()
    if must_pause:
        gc.disable()
    try:
        frames = sys._current_frames()
    finally:
        if must_pause:
            gc.enable()
    del frames[threading.get_ident()]  # or this frame is in a cycle with the others
    own = _walk(frames.pop(thread, None))
    frames.pop(threading.main_thread().ident or 0, None)
    return with_autograd_thread(own, map(_walk, frames.values()))


def _walk(frame: FrameType | None) -> list[StackFrame]:
    stack: list[StackFrame] = []
    while frame and len(stack) < _DEEPEST:
        stack.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return stack[::-1]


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
