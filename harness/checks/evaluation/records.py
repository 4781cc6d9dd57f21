"""What `evaluation` asks of the ranks, and what they report."""

from harness.evidence.instruments import Intervention, Recorder, UsesScratch
from harness.evidence.record import Kind, Record

COUNTED = r"(?:tokens|samples|examples|images|sequences)"
WITHOUT_LOADER = "evaluation"  # the key of the recorded calls that no loader fed


class RecordEvaluations(Recorder, UsesScratch):
    listener = "in_rank.recorder:EvaluationRecorder"

    folder: str = "evaluations"  # for their weights


class RanksInputs(Record):
    """Where a stream or no loader feeds an evaluation, one process gets a batch of each rank in turn."""

    ranks: int  # the first so many
    together: int  # of their batches make one of its own


class EvaluationVariant(Record):
    other_weights: bool = False  # shows which numbers follow the model's outputs
    other_history: bool = False  # other clocks, random numbers and training: shows which numbers follow those
    ranks_inputs: RanksInputs | None = None
    batches: dict[str, list[list[int]]] = {}  # EvaluationPass.loader -> the indices to load in place of its own


class ReplayEvaluations(Intervention, UsesScratch):
    """Gives one process the ranks' weights whenever it evaluates."""

    listener = "in_rank.replayer:EvaluationReplayer"

    ranks: int
    numbers: dict[str, int]  # an evaluation's key -> the number of its recording
    variants: list[EvaluationVariant]  # one for each copy


class PrintedLine(Record):
    text: str
    collectives: int  # since the last forward pass
    location: str | None = None


class EvaluationPass(Record):
    """Forward passes without training, over one loader or over none."""

    loader: str | None = None  # the size of its dataset, and which epoch over a dataset of that size it was
    batches: list[list[int]] = []  # their indices
    is_whole: bool = False  # the loader ran out
    rows: list[int] = []  # a digest for each sample that went into the model
    forwards: int = 0
    collectives: int = 0  # between its first and its last forward pass
    lines: list[PrintedLine] = []  # printed or logged after it


class Evaluated(Kind):
    """All passes between two stretches of training."""

    key: str  # the same in one process
    number: int  # of its weights' recording
    step: int  # the last one before it
    location: str | None = None
    named_at: dict[str, str] = {}  # a metric's name -> where the script gave it to a framework, as with self.log
    passes: list[EvaluationPass] = []
    has_weights: bool = True  # they were recorded, or in a copy loaded
    is_too_long: bool = False
    is_16_bit: bool = False
    buffers: int = 0  # a digest of them all


class RecordCounts(Recorder):
    listener = "in_rank.counts:CountRecorder"


class ReportedCount(Record):
    step: int  # the steps taken before it
    value: float
    location: str | None


class ReportedCounts(Kind):
    """The numbers of samples or tokens that a rank has printed or logged, by their labels."""

    by_label: dict[str, list[ReportedCount]] = {}
