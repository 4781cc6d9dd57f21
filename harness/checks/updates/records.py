"""What `updates` asks of the ranks, and what they report."""

from typing import Literal

from harness.evidence.instruments import Intervention, Recorder
from harness.evidence.record import Kind, Record
from harness.instruments.loss_terms import LossTerm


class RecordUpdates(Recorder):
    listener = "in_rank.gradients:UpdateRecorder"
    in_second_run = True


class PoisonBackward(Intervention):
    """Makes the gradients of some backward passes NaN, to see whether they reach the weights."""

    listener = "in_rank.gradients:BackwardPoisoner"

    step: int
    passes: list[int]


class LossWeights(Record):
    """Of one backward pass."""

    location: str
    samples: int | None  # in the batch of the forward pass before it
    terms: list[LossTerm]


class Updates(Kind):
    """What became of a step's gradients."""

    unoptimized: list[str] = []  # parameters in training mode that have a gradient and are in no optimizer
    cleared: dict[int, str] = {}  # backward pass, from 1 -> its line, where its gradients were cleared before any step
    never_cleared: bool = False  # the gradients of this optimizer's last step were still there
    clipped_while_scaled: tuple[str, float] | None = None  # the line, and the loss scale
    in_eval_mode: str | None = None  # the line of the evaluation that left the model so
    plateau_metrics: dict[str, float] = {}  # what ReduceLROnPlateau was given since the last step, by line
    passes: list[LossWeights] = []  # only where there are several


class RecordPauses(Recorder):
    listener = "in_rank.pauses:PauseRecorder"


class Pause(Kind):
    """What happened to a sample of the weights between the last step and this one."""

    work: Literal["evaluation", "save"] | None = None  # the first that the script did there
    location: str | None = None
    trained: int = 0  # sampled tensors that the last step changed
    changed: list[str] = []  # of those, the ones that the pause left changed...
    changed_for_work: int = 0  # ...and how many of these were so when the work began
    is_copy_or_cast: bool = False  # of other tensors, or of themselves
    batch_norm: str | None = None  # a counter of BatchNorm that an evaluation over a loader raised


class RecordStaleWeights(Recorder):
    listener = "in_rank.stale_weights:StaleWeightRecorder"


class StaleWeights(Kind):
    step: int  # the steps taken before it
    names: list[str]
    location: str | None


class RecordRecomputation(Recorder):
    listener = "in_rank.recomputation:RecomputationRecorder"
    in_short_epochs = False


class RecomputedDifferently(Kind):
    step: int
    module: str
    location: str | None


class RecordSchedule(Recorder):
    listener = "in_rank.schedule:ScheduleRecorder"
    in_short_epochs = False


class Schedule(Kind):
    """Of a scheduler that steps at least once for each update."""

    pace: int  # its steps for each update
    lowest_at: int  # the update at which the learning rate first falls to about its lowest
    stays_low: bool  # and is not meant to rise again
    location: str | None
