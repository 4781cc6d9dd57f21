"""What a checkpoint has to restore, before each step."""

from collections.abc import Iterator

import xxhash
from torch import Tensor
from torch.optim import Optimizer

from harness.evidence.instruments import RecordState
from harness.evidence.record import Kind
from harness.evidence.training import State
from harness.rank import tensors
from harness.rank.hooks.events import Listener


class StateRecorder(Listener[RecordState]):
    def before_step(self, optimizer: Optimizer) -> None:
        names = self.observer.names
        self._record = State(
            weights=tensors.digests(names.parameters()),
            untrained=sorted(map(tensors.digest, names.untrained_parameters())),
            optimizer=self._digest_of_state(optimizer),
        )

    def step_records(self) -> Iterator[Kind]:
        yield self._record

    def _digest_of_state(self, optimizer: Optimizer) -> int:
        state = getattr(optimizer, "optim", optimizer).state  # ZeRO keeps it in its inner optimizer
        parts = [
            (key, tensors.digest(value) if isinstance(value, Tensor) else value)
            for parameter in self.observer.optimized.values()
            for key, value in sorted(state.get(parameter, {}).items())
            if isinstance(value, Tensor | int | float)
        ]
        return xxhash.xxh3_64_intdigest(repr(parts).encode())
