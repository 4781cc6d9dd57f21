"""What the observer sees of a training script, step by step. Digests are xxh3 of the bytes."""

from typing import Literal

from harness.evidence.record import Record


class TensorInfo(Record):
    shape: list[int]  # of the whole tensor, for a shard too
    dtype: str
    bytes: int
    shard: str = ""  # ranks with the same name and shard should hold the same bits
    group: list[int] | None = None  # the ranks that DDP keeps in step, when that is not all of them
    sharded: bool = False
    opaque: bool = False  # sharded in a way that does not say which part this is


class Batch(Record):
    """A DataLoader batch that the script trained on."""

    dataset: int  # numbered in the order that they were first trained on
    epoch: int  # passes over that dataset, from 0
    rows: list[int]
    labels: list[int] = []  # digests of the rows of its last tensor, if it has several
    indices: list[int] | None = None
    size: int | None = None  # of the dataset
    last: bool = False
    shuffled: bool = False  # the sampler says that it shuffles
    replacement: bool = False
    workers: int = 0
    fingerprint: int | None = None  # of the data that the dataset holds


class Elements(Record):
    """The model's first input as a bag of numbers, which neither padding nor layout can disguise."""

    count: int = 0
    checksum: int = 0  # the sum of the elements' hashes, modulo 2**64
    edges: list[int] = []  # the hashes of values that may be padding
    row_shapes: list[list[int]] = []


class Difference(Record):
    """Sums of squares over this rank's part of a tensor, against the same part of the reference."""

    error: float
    reference: float
    own: float


class Comparison(Record):
    """One step against the stored reference."""

    gradients: dict[str, Difference] = {}
    missing: list[str] = []  # the reference has a gradient, and this rank none
    extra: list[str] = []
    uncompared: list[str] = []  # of another shape, or not yet reduced
    exports: dict[str, Difference] = {}
    initial: dict[str, Difference] = {}  # these two only where the reference stored its weights
    weights: dict[str, Difference] = {}


class State(Record):
    """What a checkpoint has to restore, as it was before a step."""

    weights: dict[str, int] = {}
    bystanders: list[int] = []  # parameters of other live models, such as a moving average
    optimizer: int = 0
    random: dict[str, int] = {}


class Step(Record):
    kind: Literal["step"] = "step"
    number: int
    optimizer: int = 0
    learning_rates: list[float] = []
    loss: float | None = None  # the sum of the scalars that backward was called on
    evaluations: int = 1  # of a closure
    collectives: int = 0
    optimizer_communicates: bool = False
    joins: int = 0  # of DDP's join() blocks that had ended, after which the ranks are in step again
    ddp_synced: bool | None = None  # None: no forward pass went through a DDP wrapper

    tensors: dict[str, TensorInfo] = {}  # those first seen in this step...
    initial: dict[str, int] = {}  # ...and their digests before it
    weights: dict[str, int] = {}
    settled: dict[str, int] = {}  # weights that a collective changed between the last step and this one
    buffers: dict[str, int] = {}
    gradient_norms: dict[str, float] = {}
    unclipped_norms: dict[str, float] = {}
    nonfinite_gradients: list[str] = []
    nonfinite_weights: list[str] = []
    nonfinite_local: list[str] = []  # before any reduction; only with `trace_nonfinite`
    skipped: int = 0  # steps that GradScaler skipped since the last one

    samples: int = 0
    rows: list[int] = []  # a digest for each sample that went into the model
    batches: list[Batch] = []
    elements: Elements | None = None
    drew: dict[str, int] = {}  # generator -> its state after the draws; only with `anchoring` or `record_state`

    seconds: float = 0  # since the step before, without the observer's own time
    waiting_seconds: float = 0  # the part of it spent waiting for other ranks
    observer_seconds: float = 0
    flops: int | None = None

    comparison: Comparison | None = None
    state: State | None = None


class Traits(Record):
    """What holds for the whole script. Sent again whenever it changes."""

    kind: Literal["traits"] = "traits"
    data_rank: int | None = None  # ranks with the same value may train on the same samples
    communicated: bool = False
    autocast: str | None = None  # the dtype
    computed_in: str | None = None  # a 16-bit dtype that a layer gave; this and the next only with `anchoring`
    reduced_in: str | None = None  # a 16-bit dtype that carried the gradients between ranks
    batch_norm: list[str] = []
    dropout: bool = False  # it was switched off; only with `anchoring`
    ddp: bool = False
    ddp_join: bool = False  # ranks may take different numbers of steps
    added_after_wrap: list[str] = []
    never_wrapped: list[str] = []
    frozen_at_wrap: list[str] = []
    loader_length: int | None = None  # batches in an epoch
    share_sketch: list[int] = []  # the smallest digests of the samples that are due in the first epoch
    mapped_cuda: bool = False
    unapplied_steps: int = 0  # skipped by GradScaler, in all
