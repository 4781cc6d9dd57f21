"""What `parity` asks of the ranks, and what they report."""

from harness.evidence.instruments import Recorder
from harness.evidence.record import Kind
from harness.instruments.replay import Replay


class RecordClipping(Recorder):
    listener = "in_rank.clipping:ClippingRecorder"

    # The rounding of a norm matters only where ranks hold shards, so it is otherwise measured only on shards.
    is_for_shards: bool = False


class RecordMicroBatches(Recorder):
    listener = "in_rank.micro_batches:MicroBatchRecorder"


class ReplayOnCopies(Replay):
    """Copy r of the script replays rank r, and the copies' gradients are averaged."""

    listener = "in_rank.copies:CopyReplayer"
    runs_on = "copies"

    weigh_as_ranks: bool = False  # instead of as one process would


class ReplayJoined(Replay):
    """One process trains on the ranks' batches, joined."""

    listener = "in_rank.joined:JoinedReplayer"
    runs_on = "one process"

    data_ranks: list[int]  # whose batches are joined; with none, it loads its own
    with_draws: bool = False  # their random numbers are joined too


class MicroBatches(Kind):
    summed_means: int = 0  # a pipeline's micro-batches, where each loss is a mean and their gradients are only summed


class UnclippedGradients(Kind):
    norms: dict[str, float] = {}
    norm_rounding: float = 0  # the share by which torch's own norm of these gradients, which clipping uses, is off
