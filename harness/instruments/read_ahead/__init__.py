"""The structure of the batches that lie ahead, and the means to train on one of them early."""

from harness.evidence.instruments import Intervention
from harness.evidence.record import Kind


class ReadAhead(Intervention):
    """Reads on through the training loader after the first step, and then stops the run."""

    listener = "in_rank:AheadReader"


class BatchStructures(Kind):
    first: int  # the number of the first of these batches in its epoch, from 1
    structures: list[int]  # a digest for each


class SkipBatches(Intervention):
    """After the first step, the training loader goes on with this batch of its epoch."""

    listener = "in_rank:BatchSkipper"

    to: int
