"""Hears each line that a script prints or logs, and each scalar for TensorBoard or Lightning's CSV logger."""

import logging
import re
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import ModuleType
from typing import Any

from torch import Tensor

from harness.rank.patching import Function, after_import, wrap

LONGEST_LINE = 4000


class PrintedOutput:
    def __init__(self, hear: Callable[[str], None]) -> None:
        self._hear = hear
        self._unfinished: dict[int, str] = {}
        self._logging = threading.local()
        for stream in (sys.stdout, sys.stderr):
            wrap(stream, "write", self._write)
        wrap(logging.Logger, "callHandlers", self._log)
        for name in ("torch.utils.tensorboard.writer", "tensorboardX.writer"):
            after_import(name, lambda module: wrap(module.SummaryWriter, "add_scalar", self._add_scalar))
        after_import("lightning.fabric.loggers.csv_logs", self._watch_csv_logger)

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

    def _add_scalar(self, add: Function, writer: object, /, tag: str, scalar_value: Any, *args: Any, **kw: Any) -> Any:
        self._hear_scalars({tag: scalar_value})
        return add(writer, tag, scalar_value, *args, **kw)

    def _watch_csv_logger(self, module: ModuleType) -> None:
        def log(original: Function, logger: object, /, metrics: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
            self._hear_scalars(metrics)
            return original(logger, metrics, *args, **kwargs)

        wrap(module.CSVLogger, "log_metrics", log)

    def _hear_scalars(self, scalars: Mapping[str, Any]) -> None:
        for name, value in scalars.items():
            with suppress(TypeError, ValueError, RuntimeError):
                self._hear(f"{name} = {float(value.detach() if isinstance(value, Tensor) else value):.6e}")
