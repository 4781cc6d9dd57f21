"""How a signal ends the work that it interrupts."""

import signal

import pytest

from harness.errors import Interrupted
from harness.runner.signals import Signals


def test_an_interruption_that_a_library_turns_into_an_error_stays_one():
    signals = Signals()
    with signals.caught(), pytest.raises(Interrupted), signals.interruptible():
        try:
            signal.raise_signal(signal.SIGINT)
        except BaseException:
            raise ValueError("could not build the validator") from None
