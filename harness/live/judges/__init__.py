"""Judges a job while it runs. Each judge keeps a bounded state, and reports under one of the usual checks."""

from collections.abc import Iterator

from harness.judging.base import Judgement
from harness.live.protocol import Report
from harness.live.ranks import Rank, Ranks
from harness.results.verdict import Finding


class Judge:
    check: str

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks

    def note(self, rank: Rank, report: Report) -> None:
        """Called for every report of every rank, so it must be quick."""

    def judge(self, now: float, is_over: bool) -> Iterator[Finding]:
        """Called about twice a second, and once more when the job is over. A finding that it repeats is told once."""
        yield from ()

    def conclude(self) -> Judgement:
        """What the check says if there is no finding, and the job has been watched to its end."""
        raise NotImplementedError
