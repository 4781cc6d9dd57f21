"""What `compare` asks of the ranks when it replays a base, and what they report."""

from typing import Literal

from harness.evidence.instruments import Intervention, Recorder, UsesScratch
from harness.evidence.record import Kind, Record

# In the order in which a step meets them. `weights` are those with which it begins.
Quantity = Literal["weights", "input", "output", "target", "loss", "unclipped", "gradient", "update", "buffer"]


class RecordBase(Recorder, UsesScratch):
    listener = "in_rank.recorder:BaseRecorder"


class ReplayBase(Intervention, UsesScratch):
    """Begins each step with the base's weights, and makes each update with its gradients."""

    listener = "in_rank.replayer:BaseReplayer"

    feeds_inputs: bool = False  # and gives it the base's inputs, targets and random states
    perturbation: float = 0  # rounding units by which those weights and gradients are changed
    perturbation_seed: int = 0


class AlignRandomness(Intervention):
    """Takes away what makes equal models draw different random numbers."""

    listener = "in_rank.randomness:RandomnessAligner"


class TraceValues(Intervention):
    """Notes a sample of each value of one step's forward pass, and of its gradient. Nothing is compiled."""

    listener = "in_rank.tracer:ValueTracer"

    step: int


class DropoutUsed(Kind):
    was_used: bool = False


class Gap(Record):
    """A rank's part of a tensor against the base's, as sums of squares."""

    quantity: Quantity
    tensor: str  # its name in the base
    error: float
    reference: float  # of the base's value or, for an update, of what that changed
    weights: float = 0  # for an update, of the updated weights
    unit: float  # of rounding; 0 for integers
    shard: str = ""  # as in TensorInfo
    only_in: Literal["base", "workload"] | None = None  # the other has no gradient


class Setting(Record):
    """A hyperparameter of the optimizer that differs."""

    name: str
    tensor: str
    own: list[float]
    base: list[float]
    count: int  # of the parameters for which it differs; 0 for all

    @property
    def of_some(self) -> str:
        others = f" and {self.count - 1} more" if self.count > 1 else ""
        return f" of {self.tensor}{others}" if self.count else ""


class Compared(Kind):
    """One step against the base's."""

    gaps: list[Gap] = []
    settings: list[Setting] = []
    optimizers: tuple[str, str] = ("", "")  # its class here, and in the base
    is_fused: bool = False  # on either side
    has_other_random_state: bool = False
    uncompared: list[str] = []  # sharded in ways that cannot be laid over each other
    began_late: bool = False  # the forward pass was hidden, so it ran before the base's weights could be loaded


class Pairs(Kind):
    """Which of the workload's tensors stand for which of the base's."""

    renamed: dict[str, str] = {}  # by the base's name
    missing: dict[str, list[int]] = {}  # with their shapes
    extra: dict[str, list[int]] = {}
    missing_buffers: list[str] = []
    extra_buffers: list[str] = []


class Traced(Record):
    """One floating-point result of a torch function."""

    operator: str
    location: str | None
    module: str | None
    inputs: list[int]  # earlier entries
    parameter: str | None  # the first one that it read
    size: int
    values: list[float]
    gradient: list[float] | None = None
    is_view: bool = False
    stops_gradient: bool = False  # an input requires a gradient, and the result does not


class Trace(Kind):
    entries: list[Traced] = []
    losses: list[int] = []  # the entries on which backward was called
