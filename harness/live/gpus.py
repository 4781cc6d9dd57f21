"""Reads the health of this node's GPUs now and then, in a thread, since a broken GPU can make NVML hang."""

import threading
from typing import Any

from harness.evidence.nvml import read_gpus

_EVERY_SECONDS = 30


class GpuReader:
    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._due = 0.0
        self._uuids: dict[int, str] = {}  # by index, since a lost GPU no longer tells its own
        self._readings: list[dict[str, Any]] = []

    def start(self, now: float, at_once: bool = False) -> None:
        if (at_once or now >= self._due) and not (self._thread and self._thread.is_alive()):
            self._due = now + _EVERY_SECONDS
            self._thread = threading.Thread(target=self._read, daemon=True)
            self._thread.start()

    def take(self, patience: float = 0) -> dict[str, dict[str, Any]]:
        """The new readings, by UUID."""
        if self._thread:
            self._thread.join(patience)
        readings, self._readings = self._readings, []
        self._uuids |= {gpu["index"]: gpu["uuid"] for gpu in readings if gpu.get("uuid")}
        known = (gpu for gpu in readings if gpu["index"] in self._uuids and len(gpu) > 1)
        return {self._uuids[gpu["index"]]: gpu for gpu in known}

    def _read(self) -> None:
        self._readings = read_gpus()["gpus"]
