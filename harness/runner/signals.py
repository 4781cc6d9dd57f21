"""Ctrl-C and SIGTERM interrupt a check, but never the clearing up or the writing of verdicts."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from harness.errors import Interrupted

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Signals:
    def __init__(self) -> None:
        self.received: int | None = None
        self._may_raise = False

    @contextmanager
    def caught(self) -> Iterator[None]:
        in_main_thread = threading.current_thread() is threading.main_thread()
        # Under nohup, SIGHUP stays ignored.
        wanted = [
            number for number in _SIGNALS if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN
        ]
        earlier = {number: signal.signal(number, self._handle) for number in wanted if in_main_thread}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        self._may_raise = True
        try:
            if self.received:
                raise Interrupted(self.received)
            yield
        except Exception as error:
            if self.received:  # compiled code, such as pydantic's, may have turned the interruption into its own error
                raise Interrupted(self.received) from error
            raise
        finally:
            self._may_raise = False

    def _handle(self, number: int, frame: object) -> None:
        self.received = self.received or number
        if self._may_raise:
            self._may_raise = False
            raise Interrupted(self.received)
