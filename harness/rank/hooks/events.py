"""The moments of a training run that an instrument can listen to."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from harness.evidence.instruments import Instrument
from harness.evidence.record import Kind
from harness.torch_compat import Private

if TYPE_CHECKING:
    from harness.rank.hooks.observer import Observer

InstrumentT = TypeVar("InstrumentT", bound=Instrument)
_EVENT_PREFIXES = ("on_", "before_", "after_", "step_", "run_")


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


class Listener(Generic[InstrumentT]):
    """The rank's side of an instrument. It overrides the events that it needs, and interventions hear each first."""

    needs: ClassVar[tuple[Private, ...]] = ()

    def __init_subclass__(cls) -> None:
        """A misspelled event would never be heard, and its check would pass."""
        super().__init_subclass__()
        for name in vars(cls):
            if name.startswith(_EVENT_PREFIXES) and not hasattr(Listener, name):
                raise TypeError(f"{cls.__name__}.{name} is not an event; the class Listener in {__name__} lists them")

    def __init__(self, options: InstrumentT, observer: "Observer") -> None:
        self.options, self.observer = options, observer
        self.install()

    def install(self) -> None:
        """Before the script starts."""

    def on_seed(self, generator: str) -> None:
        """The script has seeded this global generator."""

    def on_optimizer(self, optimizer: Optimizer) -> None:
        """It has just been built."""

    def on_epoch(self, epoch: Epoch) -> None:
        pass

    def before_loading(self) -> None:
        """A DataLoader is about to begin an epoch or to fetch a batch."""

    def after_loading(self) -> None:
        pass

    def on_fetch(self, fetch: Fetch) -> None:
        pass

    def on_training_epoch(self, epoch: Epoch) -> None:
        """A backward pass has shown that it is trained on. This and the next two need RecordPhases."""

    def before_evaluation_forward(self, evaluation: Evaluation, model: nn.Module, call: Call) -> None:
        pass

    def after_evaluations(self) -> None:
        """Training goes on."""

    def on_step_begin(self) -> None:
        """The first call of a model with gradients on since the last step is about to be made."""

    def before_forward(self, forward: Forward, model: nn.Module, call: Call) -> None:
        pass

    def after_forward(self, forward: Forward, model: nn.Module, call: Call, output: object) -> None:
        pass

    def before_loss(self, name: str, call: Call) -> None:
        """A loss of torch.nn.functional is called outside any model, on a prediction that has a gradient."""

    def before_backward(self, roots: list[Tensor]) -> None:
        pass

    def after_backward(self) -> None:
        pass

    def before_clip(self, parameters: list[Tensor]) -> None:
        pass

    def before_engine_step(self, model: nn.Module) -> None:
        """DeepSpeed is about to clip and apply the gradients, which it keeps apart from the parameters."""

    def on_step_skipped(self) -> None:
        """By GradScaler."""

    def before_step(self, optimizer: Optimizer) -> None:
        """The gradients are final."""

    def after_step(self, optimizer: Optimizer) -> None:
        pass

    def step_records(self) -> Iterable[Kind]:
        """Once every listener has heard `after_step`."""
        return ()

    def run_records(self, is_end: bool) -> Iterable[Kind]:
        """Asked for at every step, since a rank may die at any time."""
        return ()
