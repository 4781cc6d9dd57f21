"""What one process reports when it replays what ranks recorded."""

from typing import Literal

from harness.evidence.record import Kind, Record


class Recorded(Kind):
    """From a rank: how far its recording goes."""

    steps: int = 0
    bytes: int = 0  # an estimate for its whole node
    stopped: str | None = None  # why later steps are missing


class Difference(Record):
    """Sums of squares over a rank's part of a tensor, and over the same part of the one process's."""

    error: float
    reference: float
    own: float


class Comparison(Record):
    """One rank's step against the one process's."""

    gradients: dict[str, Difference] = {}
    missing: list[str] = []  # the one process has a gradient, and this rank none
    extra: list[str] = []
    uncompared: list[str] = []  # of another shape, or not yet reduced
    summed_late: list[str] = []  # sparse or Partial, so that the optimizer adds their parts up in its own order
    exports: dict[str, Difference] = {}
    weights: dict[str, Difference] = {}  # after the update, made with the rank's gradients and settings
    between_steps: dict[str, Difference] = {}  # weights that parted since the last update
    settings: dict[str, tuple[list[float], list[float]]] = {}  # of the optimizer: the one process's, and the rank's


class LossTerm(Record):
    """A reduction of many values to one, and what the loss does with its result."""

    # mean: it is divided by a count. sum: by none. nonlinear: a function of it enters the loss.
    # penalty: it depends on weights alone. opaque: it lies inside compiled code or a custom function.
    kind: Literal["mean", "sum", "nonlinear", "penalty", "opaque"]
    name: str
    size: int = 1  # values that are reduced
    count: float = 1  # what the reduction itself divides by
    divisors: list[float] = []
    multipliers: list[float] = []

    @property
    def weight(self) -> float:
        """Of one value in the loss."""
        weight = 1 / self.count if self.count else 0.0
        for divisor in self.divisors:
            weight = weight / divisor if divisor else 0.0
        for multiplier in self.multipliers:
            weight *= multiplier
        return weight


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
    noise: dict[str, Difference] = {}  # against its own unperturbed gradients

    def needs_repeats(self, ranks_passes: int) -> bool:
        """Whether it took a multiple of a rank's micro-batches, in a way that it must know of beforehand."""
        is_multiple = 0 < ranks_passes < len(self.passes) and len(self.passes) % ranks_passes == 0
        return is_multiple and (self.was_fed or any(factor != 1 for one in self.passes for factor in one.factors))
