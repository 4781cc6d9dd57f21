"""The moments of a training run that an instrument can listen to."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Generic, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from harness.evidence.instruments import Instrument
from harness.evidence.record import Kind
from harness.rank.hooks.events import Call, Epoch, Evaluation, Fetch, Forward
from harness.rank.hooks.observer import Observer
from harness.torch_compat import Private

InstrumentT = TypeVar("InstrumentT", bound=Instrument)
_EVENT_PREFIXES = ("on_", "before_", "after_", "step_", "run_")


class Listener(Generic[InstrumentT]):
    """The rank's side of an instrument. It overrides the events that it needs, and interventions hear each first."""

    needs: ClassVar[tuple[Private, ...]] = ()

    def __init_subclass__(cls) -> None:
        """A misspelled event would never be heard, and its check would pass."""
        super().__init_subclass__()
        for name in vars(cls):
            if name.startswith(_EVENT_PREFIXES) and not hasattr(Listener, name):
                raise TypeError(f"{cls.__name__}.{name} is not an event; the class Listener in {__name__} lists them")

    def __init__(self, options: InstrumentT, observer: Observer) -> None:
        self.options, self.observer = options, observer
        self.install()

    def install(self) -> None:
        """Called once, before the script starts."""

    def on_seed(self, generator: str) -> None:
        """The script has seeded this global generator."""

    def on_optimizer(self, optimizer: Optimizer) -> None:
        """The script has just built this optimizer."""

    def on_epoch(self, epoch: Epoch) -> None:
        pass

    def before_loading(self) -> None:
        """A DataLoader is about to begin an epoch or to fetch a batch."""

    def after_loading(self) -> None:
        pass

    def on_fetch(self, fetch: Fetch) -> None:
        pass

    def on_training_epoch(self, epoch: Epoch) -> None:
        """A backward pass has shown that this epoch is trained on. This event and the next two need RecordPhases."""

    def before_evaluation_forward(self, evaluation: Evaluation, model: nn.Module, call: Call) -> None:
        pass

    def after_evaluations(self) -> None:
        """The evaluations have ended, and training goes on."""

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

    def on_recompute(self, module: nn.Module) -> None:
        """This module is called inside a backward pass of one of the first steps, as activation checkpointing does."""

    def after_backward(self) -> None:
        pass

    def before_clip(self, parameters: list[Tensor]) -> None:
        pass

    def before_engine_step(self, parameters: Mapping[str, Tensor]) -> None:
        """A framework is about to clip and apply gradients that it keeps apart from the model, as DeepSpeed does.

        These tensors stand in for the parameters. What a listener leaves in their `grad` is what gets applied.
        """

    def on_scalars_logged(self, scalars: Mapping[str, Any]) -> None:
        """The script has given these to a logger, such as TensorBoard's."""

    def on_metric_named(self, name: str) -> None:
        """The script has handed a metric to a framework that will report it, as with Lightning's self.log."""

    def on_step_skipped(self) -> None:
        """GradScaler has skipped a step."""

    def before_step(self, optimizer: Optimizer) -> None:
        """The gradients are final."""

    def after_step(self, optimizer: Optimizer) -> None:
        pass

    def step_records(self) -> Iterable[Kind]:
        """Returns the records of this step. It is called once every listener has had `after_step`."""
        return ()

    def run_records(self, is_end: bool) -> Iterable[Kind]:
        """Returns the records of the run so far. It is called at every step, since a rank may die at any time."""
        return ()
