"""What `finite` asks of the ranks, and what they report."""

from harness.evidence.instruments import Intervention, Recorder
from harness.evidence.record import Kind


class RecordLocalGradients(Recorder):
    listener = "in_rank:LocalGradientRecorder"


class LocalGradients(Kind):
    """Before any reduction."""

    nonfinite: list[str] = []


class RecordEmptied(Recorder):
    listener = "emptied:EmptiedRecorder"
    in_short_epochs = False


class PoisonEmptied(Intervention):
    """Fills what `to_empty` gives with NaN."""

    listener = "emptied:EmptiedPoisoner"


class StillEmpty(Kind):
    """The tensors that `to_empty` gave, and that are unchanged when the first step begins."""

    names: list[str]
    location: str | None
