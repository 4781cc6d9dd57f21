"""What a check can ask the ranks to record, or to change."""

import sys
from typing import ClassVar

from harness.evidence.record import Kind


class Instrument(Kind):
    """The options of a listener, which is the class that does the work in the rank."""

    listener: ClassVar[str]  # as in "in_rank:WeightRecorder", for a module in the folder that defines the options

    @classmethod
    def listener_path(cls) -> str:
        return f"{sys.modules[cls.__module__].__package__}.{cls.listener}"

    @property
    def needs_idle_machine(self) -> bool:
        """Whether another run at the same time would spoil what this one measures."""
        return False


class Recorder(Instrument):
    """Changes no value, draws no random number and issues no collective, so any number can share a run."""

    # A recorder of the main run also joins these, so that its check can judge them.
    in_short_epochs: ClassVar[bool] = True
    in_second_run: ClassVar[bool] = False


class Intervention(Instrument):
    """Changes what the script computes."""


class UsesScratch(Instrument):
    """A recorder of this kind gets its folder empty, and an intervention reads what a recorder left there."""

    folder: str  # in the job's scratch space
