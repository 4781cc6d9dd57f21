"""What a rank records of a step, so that one process can replay it: JSON that points into safetensors files."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic_core import CoreSchema, core_schema, from_json, to_json

from harness.evidence.record import Record
from harness.instruments.loss_terms import LossTerm


class Stored(NamedTuple):
    """A tensor, or a rank's part of one. Equal ones share their lists, which must not be changed.

    A step names each tensor several times, and most tensors have the same form as some other. So in JSON each is one
    string, which is decoded only once.
    """

    file: str
    start: int  # of its bytes in that file
    key: str  # a digest of its bytes
    dtype: str
    shape: list[int]
    order: list[int]  # its dimensions in memory, outermost first: kernels round otherwise in another layout
    whole: list[int]  # the shape of the tensor that it is a part of
    offsets: list[int] | None = None  # of a shard
    fused: tuple[int, int] | None = None  # a dimension that holds several matrices, and how many
    flat: bool = False  # a shard of the flattened tensor
    opaque: bool = False  # a shard whose place is unknown
    summands: list[int] = []  # of a Partial gradient: the ranks whose parts add up to it...
    divisor: int = 1  # ...and what that sum is divided by
    parts: list["Stored"] = []  # those ranks' parts, once a replay has looked them up
    sparse: bool = False
    is_unreduced: bool = False  # a gradient that the optimizer reduces itself

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> CoreSchema:
        return core_schema.json_or_python_schema(
            core_schema.no_info_plain_validator_function(_decoded),
            core_schema.is_instance_schema(cls),
            serialization=core_schema.plain_serializer_function_ser_schema(_encoded),
        )


def _encoded(stored: Stored) -> str:
    return f"{stored.file}|{stored.start}|{stored.key}|{to_json(stored[3:]).decode()}"


@functools.lru_cache(1 << 15)
def _decoded(text: str) -> Stored:
    file, start, key, form = text.split("|")
    return Stored(file, int(start), key, *_decoded_form(form))


_decoded_form = functools.lru_cache(1 << 12)(from_json)


class Value(Record):
    """A batch, or a model's arguments. `own` stands for what cannot be recorded, which a replay keeps its own of."""

    kind: Literal["tensor", "array", "plain", "items", "fields", "own"]
    tensor: Stored | None = None
    plain: Any = None
    items: list["Value"] = []
    fields: dict[str, "Value"] = {}


States = dict[str, Stored]  # of random generators, by name


class RecordedFetch(Record):
    batch: Value
    indices: list[int] | None
    samples: int | None
    random: States


class RecordedCall(Record):
    arguments: Value
    buffers: dict[str, Stored]
    random: States
    first_output: list[float] = []  # a few values, for the first sample


class RecordedLoss(Record):
    arguments: Value
    shape: list[int]  # of the prediction


class RecordedPass(Record):
    terms: list[LossTerm]
    sketch: dict[int, list[float]] = {}  # of the rank's own gradients
    unsynced: bool  # DDP kept its gradients back


class StepInputs(Record):
    """The part of a step's recording that is read ahead. Keys come from `Places`. Lists are in the order of events."""

    fetches: dict[str, list[RecordedFetch | None]] = {}  # None ends an epoch
    training_loaders: dict[str, tuple[str | None, int | None]] = {}  # each one's dataset, and its length
    passes: list[RecordedPass] = []


class StepRecording(StepInputs):
    random: dict[str, States] = {}  # at the start, after each seeding, and so on
    optimizers: list[list[Stored]] = []  # their parameters, before the step
    forward_seen: bool = False  # otherwise it ran inside a compiled function
    parameters: dict[str, dict[str, Stored]] = {}
    by_name: dict[str, Stored] = {}  # the parameters before the step
    calls: dict[str, list[RecordedCall]] = {}
    draws: dict[str, list[Stored]] = {}
    losses: dict[str, list[RecordedLoss]] = {}
    gradients: dict[str, Stored] = {}
    settings: list[dict[str, list[float]]] = []  # of each of the optimizer's groups
    weights: dict[str, Stored] = {}  # of all that the optimizer holds, after the step
    exports: dict[str, Stored] = {}


def path_of(folder: Path, rank: int, step: int) -> Path:
    return folder / f"rank-{rank}-step-{step}.json"


def read(folder: Path, rank: int, step: int) -> StepRecording:
    return StepRecording.model_validate_json(path_of(folder, rank, step).read_bytes())


def read_inputs(folder: Path, rank: int, step: int) -> StepInputs:
    return StepInputs.model_validate_json(path_of(folder, rank, step).read_bytes())


def fetches_of(folder: Path, rank: int, loader: str, steps: int) -> Iterator[RecordedFetch | None]:
    """Across the steps, since a script may fetch ahead."""
    for step in range(1, steps + 1):
        yield from read_inputs(folder, rank, step).fetches.get(loader, ())
