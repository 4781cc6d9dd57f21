"""What `files` asks of the ranks besides their accesses, and what they report."""

from harness.evidence.instruments import Recorder
from harness.evidence.record import Kind


class DelayBackgroundSaves(Recorder):
    """Acts as a slow disk would, which changes nothing that a correct script computes."""

    listener = "in_rank:BackgroundSaveDelayer"


class TornSave(Kind):
    step: int  # the steps taken when the save began
    tensors: int
    changed: int
    location: str | None
