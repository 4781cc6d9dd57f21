"""Reads where the other threads of this process are, without keeping their frames.

A frame keeps its function's variables alive after that function has returned. That holds on to the script's tensors,
and delays destructors that it relies on: torch.compile resets a flag in one, and fails under DDP if that comes late.
"""

import gc
import sys
import threading
from types import FrameType

StackFrame = tuple[str, int, str]  # file, line and function

_DEEPEST = 1000


def of_other_threads() -> dict[int, list[StackFrame]]:
    """Returns each thread's stack, outermost first. Nothing here waits, so those threads stand still meanwhile."""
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
    return {thread: _walk(frame) for thread, frame in frames.items()}


def _walk(frame: FrameType | None) -> list[StackFrame]:
    stack: list[StackFrame] = []
    while frame and len(stack) < _DEEPEST:
        stack.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return stack[::-1]
