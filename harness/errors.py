"""The errors that end in a message and an exit code, never in a traceback."""


class HarnessError(Exception):
    """The harness itself cannot go on, for example on a full disk."""

    exit_code = 4


class UsageError(HarnessError):
    """The scenario or the command line is wrong. Nothing ran."""

    exit_code = 2


class Unverified(HarnessError):
    """A check applies but cannot be decided here, for example without a GPU.

    `retry` holds the command-line options with which it would get further.
    """

    exit_code = 3

    def __init__(self, reason: str, message: str, hint: str | None = None, retry: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.reason = reason
        self.message = message
        self.hint = hint
        self.retry = retry


class Interrupted(BaseException):
    """A signal asked the harness to stop."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.exit_code = 128 + signal_number
