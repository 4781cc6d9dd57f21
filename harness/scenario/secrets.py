"""Finds the secrets that a job is given, by the names of its variables and arguments, and masks them in all output."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel

from harness.scenario.job import Job

MASK = "***"

T = TypeVar("T")

_SECRET_NAME = re.compile(
    r"(?i)(secret|password|passwd|passphrase|credentials?|apikey|(^|[-_.])(auth|pat)"
    r"|(?<!pad.)(?<!eos.)(?<!bos.)(?<!unk.)(?<!sep.)(?<!cls.)(?<!mask.)(?<!stop.)(?<!start.)(?<!end.)(?<!per.)token"
    r"|(api|access|secret|private|license|wandb|comet|openai|account|client|auth|hf)[-_.]?key([-_]id)?)$"
)
_PASSWORD_IN_URL = re.compile(r"://[^/\s:@]*:([^/\s@]+)@")
_NO_SECRET = re.compile(r"(?i)true|false|none|null|yes|no|on|off|\d{0,7}|[<\[{].*[>\]}]")
_SHORTEST = 5  # a shorter value is masked only where it is given, since it may be any word


class Secrets:
    def __init__(self, values: Iterable[str] = ()) -> None:
        self._given = {value for value in values if not _NO_SECRET.fullmatch(value)}
        self._values = sorted((value for value in self._given if len(value) >= _SHORTEST), key=len, reverse=True)

    @classmethod
    def of(cls, job: Job) -> "Secrets":
        variables = [f"{name}={value}" for name, value in (*os.environ.items(), *job.env.items())]
        arguments = list(_arguments_in([job.workload, *job.checks.values()]))
        return cls([*secrets_in(variables), *(value for words in arguments for value in secrets_in(words))])

    def mask(self, text: str) -> str:
        for value in self._values:
            text = text.replace(value, MASK)
        return text

    def mask_word(self, word: str) -> str:
        """One of a command line, before it is quoted."""
        name, equals, value = word.partition("=")
        is_given = (value if equals else name) in self._given and (not equals or bool(_SECRET_NAME.search(name)))
        return f"{name}={MASK}" if is_given and equals else MASK if is_given else self.mask(word)

    def mask_stream(self, output: bytes) -> tuple[bytes, bytes]:
        """What may be written, and an end that may be the start of a secret."""
        encoded = [os.fsencode(value) for value in self._values]
        for value in encoded:
            output = output.replace(value, MASK.encode())
        starts = (size for value in encoded for size in range(1, len(value)) if output.endswith(value[:size]))
        cut = len(output) - max(starts, default=0)
        return output[:cut], output[cut:]

    def mask_record(self, value: T) -> T:
        """Every text in it, but for the names and words that programs match on."""
        masked: T = self._masked(value) if self._values else value
        return masked

    def _masked(self, value: Any) -> Any:
        if isinstance(value, BaseModel):
            fields = {name: self._masked(part) for name, part in value if name not in _MATCHED_ON}
            return value.model_copy(update=fields)
        if isinstance(value, dict):
            return {key: self._masked(part) for key, part in value.items()}
        if isinstance(value, list):
            return list(map(self._masked, value))
        return self.mask(value) if isinstance(value, str) else value


_MATCHED_ON = ("name", "job", "status", "reason", "code", "severity", "backend", "series", "metrics", "ranks")


def secrets_in(words: Sequence[str]) -> Iterator[str]:
    """The values in `NAME=VALUE` and `--name VALUE` whose names say that they are secret, and passwords in URLs."""
    for word, following in zip(words, [*words[1:], "-"], strict=False):
        name, equals, value = word.partition("=")
        if _SECRET_NAME.search(name) and (equals or (name.startswith("-") and not following.startswith("-"))):
            yield value if equals else following
        yield from _PASSWORD_IN_URL.findall(word)


def _arguments_in(holders: Iterable[object]) -> Iterator[Sequence[str]]:
    for holder in holders:
        yield getattr(holder, "args", ())
        if against := getattr(holder, "against", None):
            yield against.args
