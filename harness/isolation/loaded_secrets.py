"""Tells the harness of the secrets that a script loads for itself, before anything can print them."""

import importlib.util
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from harness import masking
from harness.evidence.assignment import Assignment
from harness.evidence.instruments import UsesScratch
from harness.evidence.position import is_users
from harness.evidence.run import FoundSecrets
from harness.evidence.spec import Training
from harness.rank.event_sender import EventSender
from harness.rank.patching import on_audit

_SETTINGS = (".env", ".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".conf", ".properties", ".py", ".sh", ".gin")
_OF_SECRETS = ("env", "secret", "token", "key", "pass", "credential", "netrc", "config")  # parts of a file's name
_SYSTEM_FILE = re.compile(r"/proc/.*|/etc/[^/]+\.conf")  # nsswitch.conf has the line `passwd: files`
_LARGEST_FILE = 1 << 17  # a larger one holds data, and not settings
_MOST_FILES = 500  # a dataset may be many small JSON files


class SecretFinder:
    def __init__(self, sender: EventSender, assignment: Assignment) -> None:
        self._sender, program = sender, assignment.spec.program
        instruments = program.instruments.values() if isinstance(program, Training) else ()
        self._own_folders = {
            f"{assignment.scratch}/{one.folder}" for one in instruments if isinstance(one, UsesScratch)
        }
        self._read: set[str] = set()
        self._sent: set[str] = set()

    def install(self) -> None:
        on_audit(["open"], self._before_open)
        on_audit(["os.putenv"], lambda event, args: self._send(masking.in_words(["=".join(map(os.fsdecode, args))])))

    def _before_open(self, event: str, args: tuple[Any, ...]) -> None:
        if not isinstance(args[0], str | os.PathLike) or args[2] & os.O_ACCMODE != os.O_RDONLY:
            return
        path = os.fsdecode(args[0])
        if os.path.dirname(path) in self._own_folders:
            return
        with suppress(ValueError):
            path = importlib.util.source_from_cache(path) if path.endswith(".pyc") else path
        name = os.path.basename(path).lower()
        is_likely = any(part in name for part in _OF_SECRETS) or "/secrets/" in path
        is_wanted = is_likely or (name.endswith(_SETTINGS) and len(self._read) < _MOST_FILES)
        if is_wanted and path not in self._read and is_users(path) and not _SYSTEM_FILE.fullmatch(path):
            self._read.add(path)
            with suppress(OSError, ValueError):
                if os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_FILE:
                    with open(path, encoding="utf-8-sig") as file:
                        self._send(masking.in_file(name, file.read()))

    def _send(self, values: Iterable[str]) -> None:
        if new := set(values) - self._sent:
            self._sent |= new
            self._sender.send(FoundSecrets(values=sorted(new)))
