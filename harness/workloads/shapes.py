"""The sizes of the built-in workloads, and which of them can be split how. Imports no torch."""

import math
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

__all__ = [
    "NAMES",
    "PRECISIONS",
    "STRATEGIES",
    "Shape",
    "Sizes",
    "arguments",
    "data_parallel_size",
    "default_global_batch",
    "problem",
    "sizes",
]

NAMES = ("mlp", "convnet", "transformer")
STRATEGIES = ("ddp", "fsdp", "tensor", "spatial")
PRECISIONS = ("32-true", "64-true", "bf16-mixed", "16-mixed")

Halo = Literal["send_recv", "all_gather"]
MemoryFormat = Literal["contiguous", "channels_last"]

# The strategies whose model group shares one batch, and the workloads that each can split.
_SPLITS = {"tensor": ("mlp", "transformer"), "spatial": ("convnet",)}
_KNOB_OWNERS = {"heads": "transformer", "image_size": "convnet", "memory_format": "convnet", "halo": "convnet"}


class Shape(BaseModel):
    """What a scenario may say about a built-in workload. None stands for the workload's default."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    width: int | None = Field(default=None, ge=1, description="Features of a layer (48), or channels of convnet (8).")
    depth: int | None = Field(default=None, ge=1, description="Number of residual blocks (2; convnet: 1).")
    heads: int | None = Field(default=None, ge=1, description="Attention heads of transformer (12).")
    image_size: int | None = Field(default=None, ge=1, description="Height and width of convnet's images (12).")
    memory_format: MemoryFormat | None = Field(
        default=None, description="Layout of convnet's images and feature maps (contiguous)."
    )
    halo: Halo | None = Field(default=None, description="How strategy spatial exchanges border rows (send_recv).")


class Sizes(BaseModel):
    """A shape with the defaults filled in. They divide by 2, 3, 4 and 6 wherever a strategy splits them."""

    model_config = ConfigDict(frozen=True)

    width: int = 48
    depth: int = 2
    heads: int = 12
    image_size: int = 12
    memory_format: MemoryFormat = "contiguous"
    halo: Halo = "send_recv"


def sizes(name: str, shape: Shape) -> Sizes:
    defaults = {"width": 8, "depth": 1} if name == "convnet" else {}
    return Sizes.model_validate(defaults | _knobs(shape))


def data_parallel_size(strategy: str, world_size: int, model_parallel_size: int) -> int:
    """The number of shares that a global batch is cut into. Under fsdp every rank has its own."""
    return max(1, world_size // model_parallel_size) if strategy in _SPLITS else world_size


def default_global_batch(data_parallel_size: int) -> int:
    """48 where that divides, so that common world sizes train alike; always 4 samples or more a share."""
    return data_parallel_size * max(4, math.ceil(48 / data_parallel_size))


def arguments(name: str, strategy: str, shape: Shape, precision: str) -> list[str]:
    """The arguments of `harness.workloads.train` that a job and its one-process reference share."""
    words = [name, "--strategy", strategy, "--precision", precision]
    for knob, value in _knobs(shape).items():
        words += [f"--{knob.replace('_', '-')}", str(value)]
    return words


def problem(
    name: str, strategy: str, shape: Shape, world_size: int, model_parallel_size: int, global_batch: int
) -> str | None:
    """Why this workload cannot run as asked and what to change, or None if it can."""
    return (
        _combination_problem(name, strategy, shape)
        or _mesh_problem(strategy, world_size, model_parallel_size)
        or _batch_problem(global_batch, data_parallel_size(strategy, world_size, model_parallel_size))
        or _layer_problem(name, strategy, sizes(name, shape), model_parallel_size)
    )


def _knobs(shape: Shape) -> dict[str, object]:
    # By Shape's own fields, since a subclass may add keys such as `steps`.
    return shape.model_dump(include=set(Shape.model_fields), exclude_none=True)


def _combination_problem(name: str, strategy: str, shape: Shape) -> str | None:
    if name not in NAMES:
        return f"there is no built-in workload {name!r}; choose from {', '.join(NAMES)}"
    if strategy not in STRATEGIES:
        return f"there is no strategy {strategy!r}; choose from {', '.join(STRATEGIES)}"
    if name not in _SPLITS.get(strategy, NAMES):
        fitting = [other for other in STRATEGIES if name in _SPLITS.get(other, NAMES)]
        return (
            f"strategy {strategy} cannot split {name}; use workload {' or '.join(_SPLITS[strategy])}, "
            f"or strategy {' or '.join(fitting)}"
        )
    for knob in _knobs(shape):
        if _KNOB_OWNERS.get(knob, name) != name:
            return f"{knob} applies to {_KNOB_OWNERS[knob]}, not to {name}; remove it"
    if shape.halo is not None and strategy != "spatial":
        return f"halo applies to strategy spatial, not to {strategy}; remove it, or use strategy spatial"
    return None


def _mesh_problem(strategy: str, world_size: int, parts: int) -> str | None:
    if parts < 1:
        return f"model_parallel_size is {parts}; use 1 or more"
    if strategy == "ddp" and parts > 1:
        return (
            f"strategy ddp keeps the whole model on every rank, so model_parallel_size {parts} has no meaning; "
            "remove it, or use strategy fsdp, tensor or spatial"
        )
    if world_size % parts:
        return (
            f"world_size {world_size} does not divide by model_parallel_size {parts}; "
            f"use a world_size of {_multiples_near(world_size, parts)}"
        )
    if strategy in _SPLITS and parts == 1 and world_size > 1:
        # It would run as plain data parallelism, and pass without testing the strategy.
        return (
            f"strategy {strategy} with model_parallel_size 1 splits nothing; "
            f"set model_parallel_size to {world_size} or another divisor of the world size, or use strategy ddp"
        )
    return None


def _batch_problem(global_batch: int, shares: int) -> str | None:
    if global_batch < 1 or global_batch % shares:
        return (
            f"global_batch {global_batch} does not divide among {shares} data-parallel ranks; "
            f"use {_multiples_near(global_batch, shares)}, or leave it out"
        )
    return None


def _layer_problem(name: str, strategy: str, size: Sizes, parts: int) -> str | None:
    if strategy == "spatial" and size.image_size % parts:
        return (
            f"the image height {size.image_size} does not divide by model_parallel_size {parts}; "
            f"set image_size to {_multiples_near(size.image_size, parts)}"
        )
    if strategy == "tensor" and size.width % parts:
        step = math.lcm(parts, size.heads) if name == "transformer" else parts
        return (
            f"width {size.width} does not divide by model_parallel_size {parts}; "
            f"set width to {_multiples_near(size.width, step)}"
            + (f", and heads to {parts}" if name == "transformer" and size.heads % parts else "")
        )
    if name != "transformer":
        return None
    if strategy == "tensor" and size.heads % parts:
        return (
            f"{size.heads} heads do not divide by model_parallel_size {parts}; "
            f"set heads to {parts}, or another multiple of it that divides width {size.width}"
        )
    if size.width % size.heads:
        return (
            f"width {size.width} does not divide among {size.heads} heads; "
            f"set width to {_multiples_near(size.width, size.heads)}, or heads to a divisor of {size.width}"
        )
    return None


def _multiples_near(value: int, step: int) -> str:
    below = max(0, value) // step * step
    return f"{below} or {below + step}" if below else str(step)
