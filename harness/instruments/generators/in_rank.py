"""Which random generators the script seeds, and which it draws from."""

from collections.abc import Iterator

from torch.optim import Optimizer

from harness.evidence.record import Kind
from harness.instruments import random_states
from harness.instruments.generators import Draws, RecordGenerators, Seeds
from harness.rank.callers import function_called_by_user
from harness.rank.hooks.listener import Listener


class GeneratorRecorder(Listener[RecordGenerators]):
    def install(self) -> None:
        self._seeds = Seeds()
        self._own: dict[str, random_states.Generator] = {}
        self._unused = self._states()  # as they were at the start, or when they were last seeded
        self._mark: dict[str, int] = {}
        self._before: dict[str, int] = {}
        self._drawn: set[str] = set()

    def on_seed(self, generator: str) -> None:
        self._seeds.given[generator] = self._unused[generator] = self._states()[generator]
        # The transformers Trainer seeds on its own, whereas set_seed and seed_everything are asked to.
        self._seeds.by_script |= "seed" in (function_called_by_user() or "seed").lower()

    def on_step_begin(self) -> None:
        if not self._mark:  # what was drawn before this built the model and the data
            self._seeds.at_first_step = dict(self._seeds.given)
            self._own = random_states.find_own()
            self._mark = self._states()
        self._before = self._states()

    def before_loading(self) -> None:
        self._catch_up()

    def after_loading(self) -> None:
        self._mark = self._mark and self._states()

    def before_step(self, optimizer: Optimizer) -> None:
        self._own |= random_states.find_own()
        self._catch_up()
        self._mark = self._mark or self._states()

    def step_records(self) -> Iterator[Kind]:
        used = {name: state for name, state in self._mark.items() if state != self._unused.get(name)}
        yield Draws(before=self._before, after=used, in_step=sorted(self._drawn))
        self._drawn, self._before = set(), {}

    def run_records(self, is_end: bool) -> Iterator[Kind]:
        yield self._seeds

    def _states(self) -> dict[str, int]:
        every = random_states.global_ones(self.observer.device) | self._own
        return {name: random_states.digest(generator) for name, generator in every.items()}

    def _catch_up(self) -> None:
        if self._mark:
            before, self._mark = self._mark, self._states()
            self._drawn.update(name for name, state in self._mark.items() if state != before.get(name))
