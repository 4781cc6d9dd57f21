"""What the user has asked of the monitor."""

import functools
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness import masking


@dataclass(frozen=True)
class Settings:
    command: Sequence[str]
    out: Path | None = None
    timeout: float = 300
    aborts_on_hang: bool = False
    on_finding: str | None = None
    metrics: tuple[str, int] | None = ("127.0.0.1", 0)
    flops_per_step: float | None = None
    peak_flops: float | None = None

    @functools.cached_property
    def _secret_values(self) -> list[str]:
        words = [*self.command, *(part for word in [*self.command, self.on_finding or ""] for part in word.split())]
        return [*masking.in_environment(), *masking.in_words(words)]

    @property
    def secrets(self) -> masking.Secrets:
        """A new one each time, since it remembers every text that it has masked."""
        return masking.Secrets(self._secret_values)

    @functools.cached_property
    def shown_command(self) -> str:
        return shlex.join(map(self.secrets.mask_word, self.command))
