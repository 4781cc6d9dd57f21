"""The operators of one step, with digests of what they read and write."""

from harness.evidence.instruments import Intervention
from harness.evidence.record import Kind, Record


class TraceOperators(Intervention):
    """Hashes all that each operator of one step reads and writes. Uninitialised tensors are zeroed for that."""

    listener = "in_rank:OperatorTracer"

    step: int


class Operator(Record):
    name: str
    location: str | None = None
    module: str | None = None
    in_backward: bool = False
    in_loader: bool = False
    inputs: int = 0  # digests
    outputs: int = 0


class Operators(Kind):
    calls: list[Operator] = []  # of the traced step
    nonfinite: Operator | None = None  # the operator that produced the step's NaN or infinity
    was_given: bool = False  # no operator was seen to produce it, and `nonfinite` is the first that received it
