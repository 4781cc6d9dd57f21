"""What the events of a training run carry."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.utils.data import DataLoader


@dataclass(eq=False)
class Epoch:
    """One iteration over a DataLoader."""

    loader: DataLoader[Any]
    site: str  # the user's line that began it
    length: int | None
    delivered: int = 0
    exhausted: bool = False


@dataclass
class Fetch:
    """A listener may replace the batch, and end or prolong the epoch."""

    epoch: Epoch
    batch: Any
    indices: list[int] | None
    ended: bool  # the loader had no batch left
    advance: Callable[[], None] = lambda: None  # drops this batch for the loader's next one


@dataclass(eq=False)
class Forward:
    """A call of a whole model, which is a module with parameters or buffers that no other such module called."""

    model: "weakref.ref[nn.Module]"
    with_grad: bool
    has_parameters: bool
    reached: bool = False  # by a backward pass


@dataclass(eq=False)
class Evaluation:
    """Forward passes that nothing trains on, over one epoch of a loader or over none."""

    epoch: Epoch | None
    was_training: bool = False  # it turned out to be a teacher's call on a training batch


@dataclass
class Call:
    """A listener may replace the arguments."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
