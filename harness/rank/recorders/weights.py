"""Digests of the parameters and buffers after each step."""

from collections.abc import Iterator

from torch import Tensor, nn
from torch.optim import Optimizer

from harness.evidence.instruments import RecordPortableDigests, RecordUntrainedModels, RecordWeights
from harness.evidence.record import Kind
from harness.evidence.training import FinalWeights, PortableDigests, UntrainedModels, Weights
from harness.rank import names, tensors
from harness.rank.hooks.events import Call, Forward, Listener
from harness.rank.hooks.optimizers import parameters_of


class WeightRecorder(Listener[RecordWeights]):
    def install(self) -> None:
        self._record = Weights()
        self._last: dict[str, int] = {}
        self._collectives = 0

    def on_step_begin(self) -> None:
        # The script may have shared its weights after the step.
        if self._last and self.observer.groups.collectives() != self._collectives:
            now = tensors.digests(self.observer.names.parameters())
            self._record.settled = {name: digest for name, digest in now.items() if digest != self._last.get(name)}

    def before_step(self, optimizer: Optimizer) -> None:
        new = self.observer.new_parameters
        self._record.new |= {name: tensors.describe(parameter) for name, parameter in new.items()}
        self._record.outside_modules += [name for name in new if name in self.observer.names.outside_modules]
        self._record.initial |= tensors.digests(new)

    def step_records(self) -> Iterator[Kind]:
        observer, record, self._record = self.observer, self._record, Weights()
        self._last, record.nonfinite = tensors.digests_and_nonfinite(observer.names.parameters(), observer.optimized)
        record.parameters = self._last
        record.buffers = tensors.digests(observer.names.buffers())
        self._collectives = observer.groups.collectives()
        yield record

    def run_records(self, is_end: bool) -> Iterator[Kind]:
        if is_end:
            yield FinalWeights(parameters=self._last | tensors.digests(self.observer.names.parameters()))


class PortableDigestRecorder(Listener[RecordPortableDigests]):
    def install(self) -> None:
        self._parameters: dict[str, Tensor] = {}

    def after_step(self, optimizer: Optimizer) -> None:
        self._parameters = self.observer.names.parameters()  # the script may let go of them before it ends

    def run_records(self, is_end: bool) -> Iterator[Kind]:
        if is_end:
            yield PortableDigests(parameters={name: tensors.digest(one) for name, one in self._parameters.items()})


class UntrainedModelRecorder(Listener[RecordUntrainedModels]):
    def install(self) -> None:
        self._called: dict[int, tuple[nn.Module, str]] = {}

    def before_forward(self, forward: Forward, model: nn.Module, call: Call) -> None:
        if id(model) not in self._called and not self.observer.names.knows(model):
            self._called[id(model)] = model, self.observer.names.prefix_of(model)

    def step_records(self) -> Iterator[Kind]:
        record, known = UntrainedModels(), self.observer.names
        # A GAN's generator is called a step before it is first trained.
        optimized = {id(p) for one in self.observer.optimizers() for p in parameters_of(one)}
        while self._called:
            model, prefix = self._called.popitem()[1]
            if not known.knows(model):
                parameters = {
                    name: p
                    for name, p in names.parameters_in(model, prefix, masters=True).items()
                    if id(p) not in optimized
                }
                for digests, held in (
                    (record.parameters, parameters),
                    (record.buffers, names.buffers_in(model, prefix)),
                ):
                    digests |= tensors.digests({name: t for name, t in held.items() if not tensors.describe(t).sharded})
        yield record
