"""What `resume` asks of the ranks, and what they report."""

from typing import Literal

from harness.evidence.instruments import Intervention, Recorder
from harness.evidence.record import Kind, Record

PATH = "{checkpoint}"


class RecordState(Recorder):
    listener = "in_rank.state:StateRecorder"

    with_squares: bool = False


class KeepBucketOrder(Intervention):
    listener = "in_rank.state:BucketOrderKeeper"


class State(Kind):
    """What a checkpoint has to restore, as it was before a step."""

    weights: dict[str, int] = {}
    untrained: list[int] = []  # parameters of other live models, such as a moving average
    optimizer: dict[int, int] = {}  # by the position of each parameter that has state
    loss_scale: float | None = None  # GradScaler's, when this step was first tried
    scheduler_steps: int = 0  # of all of torch's schedulers together
    steps_at_scale: int = 0  # since GradScaler last changed its scale
    optimizer_number: int = 0  # in the order in which the optimizers were built
    # The sums of squares of each weight and of its optimizer's state, which add up over shards of any size.
    squares: dict[str, tuple[float, float]] = {}


class LastState(Kind):
    """As it was when the run ended. A rank that another's kill takes with it has only that after its last step."""

    is_final: bool
    weights: dict[str, int]
    untrained: list[int]
    optimizers: list[dict[int, int]]


class RecordSaves(Recorder):
    listener = "in_rank.saves:SaveRecorder"

    with_digests: bool = False


class Save(Record):
    """All that a rank saved between two steps."""

    step: int  # the steps taken before it
    location: str | None
    has: set[Literal["optimizer", "scheduler", "scaler"]] = set()  # whose state_dict the script took
    scheduler_steps: int = 0  # of the schedulers among those
    digests: set[int] = set()  # of its tensors
    rounded: dict[int, int] = {}  # for each weight that it holds only in 16 bits: its digest -> that once loaded


class Saves(Kind):
    saves: list[Save] = []


class RecordCheckpointFiles(Recorder):
    """Lets background saves finish when the run is stopped, and looks for the script's option to resume."""

    listener = "in_rank.files:CheckpointFileRecorder"


class Write(Record):
    step: int
    path: str
    fills_file: bool  # it is no rename or removal


class SavedFile(Record):
    path: str
    step: int
    size: int


class ResumeOption(Record):
    """Arguments that may make the script resume. `{checkpoint}` stands for the saved path."""

    words: list[str]
    is_explicit: bool  # its name says "resume", and not merely "checkpoint" or "load"

    @property
    def takes_path(self) -> bool:
        return PATH in "".join(self.words)


class CheckpointFiles(Kind):
    writes: list[Write] = []  # since the first step
    files: list[SavedFile] = []
    options: list[ResumeOption] = []


class WatchLoading(Recorder):
    listener = "in_rank.files:LoadingWatcher"

    paths: list[str]


class OtherLoaded(Kind):
    """A file that is named like the saved one apart from its numbers, and so is an earlier checkpoint."""

    path: str


class Loaded(Kind):
    path: str
    location: str | None


class KillDuringSave(Intervention):
    """Stops a rank dead at one of the writes that follow a step."""

    listener = "in_rank.files:SaveKiller"

    rank: int
    step: int
    write: int  # from 0
    in_middle: bool  # half of that file is written, and otherwise none of it


class Killed(Kind):
    path: str
