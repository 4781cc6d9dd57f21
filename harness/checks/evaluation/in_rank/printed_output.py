"""Hears each line that a script prints or logs, and the text that it gives a progress bar."""

import logging
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor

from harness.rank.patching import Function, Patch

LONGEST_LINE = 4000
BAR = "progress bar: "
_WHY = "It hears printed metrics."
_STREAMS = Patch(_WHY, "sys:stdout.write", "sys:stderr.write")
_LOGGING = Patch(_WHY, "logging:Logger.callHandlers")
_POSTFIX = Patch(_WHY, "tqdm.std:tqdm.set_postfix")
_BAR_TEXT = Patch(_WHY, "tqdm.std:tqdm.set_postfix_str,set_description,set_description_str")


def as_lines(scalars: Mapping[str, Any]) -> Iterator[str]:
    """Yields a line for each number that a logger, a tracker or a progress bar was given."""
    for name, value in scalars.items():
        with suppress(TypeError, ValueError, RuntimeError):  # it is other text, or several numbers
            number = float(value.detach() if isinstance(value, Tensor) else value)
            yield f"{name} = {value.strip() if isinstance(value, str) else f'{number:.6e}'}"


class PrintedOutput:
    def __init__(self, hear: Callable[[str], None]) -> None:
        self._hear = hear
        self._unfinished: dict[int, str] = {}
        self._logging = threading.local()
        _STREAMS.wrap(self._write)
        _LOGGING.wrap(self._log)
        _POSTFIX.wrap(self._set_postfix)
        _BAR_TEXT.wrap(self._set_text)

    def _set_postfix(self, set_postfix: Function, bar: Any, /, *args: Any, **kwargs: Any) -> None:
        set_postfix(bar, *args, **kwargs)
        if not bar.disable:
            self._hear(f"{BAR}{bar.postfix}")

    def _set_text(self, set_text: Function, bar: Any, /, *args: Any, **kwargs: Any) -> None:
        set_text(bar, *args, **kwargs)
        if not bar.disable:
            self._hear(f"{BAR}{next(iter([*args, *kwargs.values()]), '')}")

    def _write(self, write: Function, text: str) -> Any:
        written = write(text)
        if not getattr(self._logging, "is_set", False):
            *lines, rest = re.split(r"[\r\n]", self._unfinished.get(id(write), "") + text)
            self._unfinished[id(write)] = rest[: LONGEST_LINE + 1]
            for line in lines:
                self._hear(line)
        return written

    def _log(self, call_handlers: Function, logger: logging.Logger, record: logging.LogRecord) -> None:
        self._logging.is_set = True
        try:
            call_handlers(logger, record)
        finally:
            self._logging.is_set = False
        with suppress(TypeError, ValueError):  # logging itself has reported a wrong format
            for line in record.getMessage().splitlines():
                self._hear(line)
