"""What the ranks report of the run around its steps: epochs, evaluations and files."""

from typing import Literal

from harness.evidence.record import Kind, Record


class Loader(Record):
    size: int | None = None  # of its dataset
    batch_size: int | None = None


class TrainingLoader(Loader):
    length: int | None = None  # in batches
    is_stream: bool = False
    workers: int = 0
    replacement: bool = False
    replicas: int | None = None  # that its DistributedSampler splits the dataset among
    fingerprint: int | None = None  # of its dataset's data and settings


class Phases(Kind):
    built: list[Loader] = []  # the first loaders that the script built, in order
    training: TrainingLoader | None = None
    batches: int = 0  # that it gave; counted at the end of the run
    epochs: int = 0  # begun
    epoch_ends: int = 0
    epoch_samples: int | None = None  # in the first epoch that ended
    has_even_batches: bool = True  # all but an epoch's last have one size
    evaluations: int = 0
    saves: int = 0


class PrintedLine(Record):
    text: str
    collectives: int  # since the last forward pass


class EvaluationPass(Record):
    """Forward passes without training, over one loader or over none."""

    loader: str | None = None  # the size of its dataset, and which epoch over a dataset of that size it was
    batches: list[list[int]] = []  # their indices
    is_whole: bool = False  # the loader ran out
    rows: list[int] = []  # a digest for each sample that went into the model
    forwards: int = 0
    collectives: int = 0  # between its first and its last forward pass
    lines: list[PrintedLine] = []  # printed or logged after it


class Evaluated(Record):
    """All passes between two stretches of training."""

    kind: Literal["evaluated"] = "evaluated"
    key: str  # the same in one process
    number: int  # of its weights' recording
    step: int  # the last one before it
    location: str | None = None
    passes: list[EvaluationPass] = []
    has_weights: bool = True  # they were recorded, or in a copy loaded
    is_too_long: bool = False
    is_16_bit: bool = False
    buffers: int = 0  # a digest of them all


class FileAccess(Record):
    kind: Literal["file_access"] = "file_access"
    path: str
    how: Literal["overwrite", "rename", "read", "exists"]
    location: str | None = None
    step: int  # the steps taken before it
    collectives: dict[str, int] = {}  # issued before it, by process group
    has_waited: bool = False  # since its last collective, for another rank in some other way, or for a lock
    has_sent: bool = False  # messages to single ranks upset the count of collectives
