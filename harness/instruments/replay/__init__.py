"""Record and replay: ranks store what each step was given and what it computed, and another run is held to that."""

import math
from typing import ClassVar, Literal, NamedTuple

from harness.evidence.instruments import Intervention, Recorder, UsesScratch
from harness.evidence.record import Kind, Record
from harness.instruments.loss_terms import LossTerm


class RecordForReplay(Recorder, UsesScratch):
    listener = "recorder:ReplayRecorder"

    max_bytes: int | None = None  # on each node; at most half of the free space in any case
    with_draws: bool = False  # of random numbers; that slows every operator down
    # If the gradients and updated weights would take more than this, only checksums are kept of them, apart from the
    # first step's gradients. That serves a replay for as long as it gets the same bits.
    checksums_above: int | None = None


class LacksTensors(Kind):
    """From a replay that has stopped, because it needs a tensor of which only the checksum was kept."""


class Part(Record):
    """Where a tensor of a model that is split by hand lies in the model of one process."""

    name: str  # in one process
    whole: list[int]
    dim: int | None = None  # None if the rank holds all of it
    start: int = 0
    size: int = 0
    fused: int = 1  # the tensor is this many matrices, and the rank has its share of each


class Replay(Intervention, UsesScratch):
    """Gives a run what ranks recorded, and compares its gradients and weights with theirs."""

    # copies: as many processes as there were ranks, each of which runs the script as a world of one.
    runs_on: ClassVar[Literal["ranks", "copies", "one process"]]

    ranks: int
    has_stages: bool = False  # the ranks hold a pipeline, so each has only some of the parameters
    parts: dict[int, dict[str, Part]] = {}  # by rank, and by the tensor's name there
    repeats: int = 1  # one process takes this many times a rank's micro-batches in a step
    perturbation: float = 0  # rounding units by which the weights are changed while gradients are computed
    perturbation_seed: int = 0
    measures_noise: bool = False  # an unperturbed run then stores its gradients, for perturbed ones to compare with


class ReplayRanks(Replay):
    """Each rank gets the weights, batches and random states that it had itself."""

    listener = "rank_replayer:RankReplayer"
    runs_on = "ranks"


class Recorded(Kind):
    """From a rank: how far its recording goes."""

    steps: int = 0
    bytes: int = 0  # an estimate for its whole node
    stopped: str | None = None  # why later steps are missing


class Difference(NamedTuple):
    """Sums of squares over a rank's part of a tensor, and over the same part of the one process's."""

    error: float
    reference: float
    own: float

    @property
    def relative(self) -> float:
        """The norm of the difference, over that of the recorded tensor."""
        return math.sqrt(self.error / self.own) if self.own else math.inf if self.error else 0.0


class Comparison(Record):
    """One rank's step against the one process's."""

    gradients: dict[str, Difference] = {}
    missing: list[str] = []  # the one process has a gradient, and this rank none
    extra: list[str] = []
    uncompared: list[str] = []  # of another shape, or not yet reduced
    summed_late: list[str] = []  # sparse or Partial, so that the optimizer adds their parts up in its own order
    exports: dict[str, Difference] = {}
    # After the update, made with the rank's gradients and settings. Identical ones may be left out.
    weights: dict[str, Difference] = {}
    # Sums of squares of the one process's update and of the rank's, where ranks reduce only inside optimizer.step().
    updates: dict[str, tuple[float, float]] = {}
    between_steps: dict[str, Difference] = {}  # weights that parted since the last update
    settings: dict[str, tuple[list[float], list[float]]] = {}  # of the optimizer: the one process's, and the rank's


class BackwardPass(Record):
    terms: list[LossTerm] = []
    rank_terms: list[LossTerm] = []
    factors: list[float] = []  # by which the copy's terms were scaled, so that the copies' mean is the global one
    samples: int = 0
    ratio: float | None = None  # of the rank's own gradient, before any reduction, to the copy's
    residual: float | None = None  # the part of the rank's own gradient that this ratio leaves unexplained
    compares_samples: bool = False  # the loss holds products of pairs of samples


class Replayed(Kind):
    ranks: dict[int, Comparison] = {}
    unmatched: list[str] = []  # got a gradient here, and no replayed rank holds it
    passes: list[BackwardPass] = []
    batch_ratio: float = 1  # of the batch that the one process would have taken by itself to a rank's
    was_fed: bool = False  # it was given the ranks' DataLoader batches
    inputs_replaced: bool = False  # its model was given other inputs than it had made
    other_targets: bool = False  # a rank paired the one process's own inputs with other labels
    same_elements: bool = False  # its model's inputs were the ranks', but for padding and layout
    replayed_generators: list[str] = []  # every draw from these gave it the ranks' numbers
    mixes_samples: bool = False  # the model's output for a sample changed with the other samples in the batch
    noise: dict[str, Difference] = {}  # against its own unperturbed gradients

    def needs_repeats(self, ranks_passes: int) -> bool:
        """Whether the replay must start again, with each of the rank's micro-batches given several times.

        That is so if one process accumulates a multiple of the rank's backward passes, such as 8 for 2, and it is fed
        the rank's batches or has its loss terms reweighted.
        """
        is_multiple = 0 < ranks_passes < len(self.passes) and len(self.passes) % ranks_passes == 0
        return is_multiple and (self.was_fed or any(factor != 1 for one in self.passes for factor in one.factors))
