"""What the runner tells whoever is watching."""

from harness.results.verdict import JobResult


class Progress:
    """Silent. The terminal overrides it."""

    def job_started(self, name: str, number: int, total: int) -> None:
        """`number` counts from 1."""

    def check_started(self, name: str) -> None:
        pass

    def check_failed(self, name: str, message: str) -> None:
        """The other checks are still to come."""

    def run_started(self, name: str, seconds_left: float | None) -> None:
        """The ranks of one of the job's runs are about to start. The time is an estimate for the whole job."""

    def stepped(self, step: int, seconds_left: float | None) -> None:
        """A rank took this optimizer step."""

    def exposed(self) -> None:
        """A script is about to start, and the kernel cannot protect the user's files from it."""

    def job_finished(self, result: JobResult) -> None:
        pass
