"""What the rewritten conditions and loops call: one listener notes their counters, and one makes them skip ahead."""

import operator
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from harness.evidence.record import Kind
from harness.instruments.counters import (
    Counter,
    Counters,
    Form,
    Pretence,
    RecordCounters,
    SkipAhead,
    Skipped,
    importing,
)
from harness.rank.callers import users_location
from harness.rank.hooks.events import Call, Forward
from harness.rank.hooks.listener import InstrumentT, Listener

_Test = Callable[[float, float], bool]

_MOST_BOUNDS = 8  # at one site; a helper such as `every(step, n)` has several
_MOST_UPDATES = 64
_MOST_CALLS = 2000  # forward passes, or tests that are told of a limit, between two steps
_LONGEST_PAUSE = 60  # seconds between two steps


class _Handler(Listener[InstrumentT]):
    """Only whole numbers are taken for counters, and only in the thread that trains, outside of data loading."""

    update = 0
    _first_optimizer: int | None = None

    def after_step(self, optimizer: Optimizer) -> None:
        step = self.observer.step
        if step.backward_passes and self._first_optimizer is None:
            self._first_optimizer = step.optimizer
        self.update += step.optimizer == self._first_optimizer

    def divide(self, site: str, form: Form, name: str, text: str, value: Any, bound: Any) -> Any:
        if self._counts(value, bound) and bound > 1:
            value = self._dividend(site, form, text, value, bound)
        return value % bound if name == "mod" else value // bound

    def compare(self, site: str, form: Form, name: str, left: Any, right: Any) -> Any:
        test = getattr(operator, name)
        if self._counts(left, right) or self._counts(right, left):
            return self._outcome(site, form, test, left, right)
        return test(left, right)

    def loop(self, site: str, iterable: Any) -> Any:
        if torch.compiler.is_compiling() or not self._is_watching():
            return iterable
        if type(iterable) is range:
            return self._turns(site, iterable) if iterable[1:] else iterable
        is_bar = type(iterable).__module__.startswith("tqdm")
        if is_bar and type(getattr(iterable, "iterable", None)) is range:
            return self._through_bar(site, iterable)
        return iterable

    def _through_bar(self, site: str, bar: Any) -> Iterator[int]:
        whole = bar.iterable
        bar.iterable = self._turns(site, whole)
        try:
            yield from bar
        finally:
            bar.iterable = whole

    def _counts(self, value: object, bound: object) -> bool:
        if torch.compiler.is_compiling():
            return False
        return type(value) is int and type(bound) in (int, float) and self._is_watching()

    def _is_watching(self) -> bool:
        return self.observer.is_listening and not self.observer.is_loading

    def _dividend(self, site: str, form: Form, text: str, value: int, bound: float) -> int:
        raise NotImplementedError

    def _outcome(self, site: str, form: Form, test: _Test, left: float, right: float) -> bool:
        raise NotImplementedError

    def _turns(self, site: str, whole: range) -> Iterator[int]:
        raise NotImplementedError


class CounterRecorder(_Handler[RecordCounters]):
    def install(self) -> None:
        self._counters: dict[tuple[str, bool], dict[float, Counter]] = defaultdict(dict)
        importing.rewrite(self.options.files, self, self.observer.assignment)

    def run_records(self, is_end: bool) -> Iterator[Kind]:
        if is_end:
            every = (one for of_site in self._counters.values() for one in of_site.values())
            yield Counters(counters=[one for one in every if len(one.values) > 1 or one.form == "loop"])

    def _note(self, site: str, form: Form, value: int, bound: float, is_on_right: bool = False) -> Counter | None:
        of_site = self._counters[site, is_on_right]
        if bound not in of_site and len(of_site) < _MOST_BOUNDS:
            of_site[bound] = Counter(site=site, form=form, bound=bound, is_on_right=is_on_right)
        if (counter := of_site.get(bound)) and self.update <= _MOST_UPDATES:
            counter.values.setdefault(self.update, value)
        return counter

    def _dividend(self, site: str, form: Form, text: str, value: int, bound: float) -> int:
        if counter := self._note(site, form, value, bound):
            first = next(iter(counter.values.values()), value)
            is_due = value % bound == 0 if form == "multiple" else value // bound != first // bound
            counter.was_reached |= is_due and value != first
        return value

    def _outcome(self, site: str, form: Form, test: _Test, left: float, right: float) -> bool:
        outcome = test(left, right)
        for value, bound, is_on_right in ((left, right, False), (right, left, True)) if form != "guard" else ():
            is_new = bound not in self._counters[site, is_on_right]
            if type(value) is int and (counter := self._note(site, form, value, bound, is_on_right)):
                if is_new:
                    counter.outcome, counter.is_equality = outcome, test in (operator.eq, operator.ne)
                counter.was_reached |= outcome != counter.outcome
        return outcome

    def _turns(self, site: str, whole: range) -> Iterator[int]:
        length, counter = -((whole.start - whole.stop) // whole.step), None
        try:
            for index, value in enumerate(whole):
                counter = self._note(site, "loop", index, length)
                yield value
        finally:
            if counter:
                counter.was_reached = True


class CounterSkipper(_Handler[SkipAhead]):
    def install(self) -> None:
        self._pretences = {(one.site, one.bound): one for one in self.options.pretences}
        self._shifts: dict[tuple[str, float, int], int] = {}
        self._due: dict[tuple[str, int, int], int] = {}  # a counter's text, true value and update -> what it seemed
        self._due_at: int | None = None
        self._gaps: dict[tuple[float, float, int], float] = {}  # two numbers and an update -> their seeming difference
        self._last_moment = max((update for one in self.options.pretences for update in one.values), default=0)
        self._record = Skipped()
        self._calls, self._paused_at = 0, 0.0
        importing.rewrite(self.options.files, self, self.observer.assignment)

    def after_backward(self) -> None:
        self._calls = 0

    def before_forward(self, forward: Forward, model: nn.Module, call: Call) -> None:
        self._stop_in_long_pause()

    def run_records(self, is_end: bool) -> Iterator[Kind]:
        yield self._record

    def _stop_in_long_pause(self) -> None:
        """Stops the run if the script stays busy for long without training.

        An evaluation may draw 50,000 samples. Or a loop that was told to end may be started again and again by an outer
        one. That is no hang, since it fetches batches, so no timeout would end it.
        """
        if not self.update:
            return
        self._calls, now = self._calls + 1, time.monotonic()
        self._paused_at = now if self._calls == 1 else self._paused_at
        if self._calls > _MOST_CALLS or now - self._paused_at > _LONGEST_PAUSE:
            self._record.too_long_at = users_location(self.observer.assignment.locator) or "an evaluation"
            self.observer.stop_run()

    def _pretence(self, site: str, *bounds: float) -> Pretence | None:
        if self.options.until and self.observer.step.number > self.options.until + 1:
            return None
        return next((found for one in (*bounds, None) if (found := self._pretences.get((site, one)))), None)

    def _is_on(self, pretence: Pretence) -> bool:
        first, last = pretence.first, pretence.last
        return first is not None and first <= self.update and (last is None or self.update <= last)

    def _tell(self, site: str) -> None:
        if site not in self._record.sites:
            self._record.sites.append(site)

    def _dividend(self, site: str, form: Form, text: str, value: int, bound: float) -> int:
        """Returns the value that the plan gives this counter now.

        A test that no run has met yet is guarded by another, as in `if step % 100 == 0: if step % 5000 == 0: save()`.
        It sees what the other saw. At the last moment it is due in any case, unless the plan knows its interval.
        """
        if not (pretence := self._pretence(site, bound)):
            seeming = self._due.get((text, value, self.update))
            if seeming is None or form != "multiple" or not 0 < value < bound:
                return value
            is_planned = any(bound == other for _, other in self._pretences)
            return 0 if self.update >= self._last_moment and not is_planned else seeming
        if self._is_on(pretence):
            seeming = 0
        elif self.update in pretence.values:
            seeming = value + self._shifts.setdefault((site, bound, self.update), pretence.values[self.update] - value)
        else:
            return value
        if form == "remainder" or seeming % bound == 0:
            self._tell(site)
            self._due[text, value, self.update], self._due_at = seeming, self.update
        return seeming

    def _outcome(self, site: str, form: Form, test: _Test, left: float, right: float) -> bool:
        """A counter that has seemed to reach a limit seems so to every test of the same two numbers.

        Otherwise `while step <= total:` would forever restart an inner loop that `if step > total: break` leaves.
        """
        if form == "guard":
            return test(left, right) or self._due_at == self.update
        if (pretence := self._pretence(site, right, left)) and self._is_on(pretence):
            self._tell(site)
            if form == "limit":
                self._stop_in_long_pause()
                # The counter comes up to the limit, and passes it only if this test needs that.
                gaps = (left - right, 0, right - left)
                gap = next((one for one in gaps if test(one, 0) == pretence.outcome), gaps[0])
                self._gaps[left, right, self.update], self._gaps[right, left, self.update] = gap, -gap
            return pretence.outcome
        if form == "limit" and (left, right, self.update) in self._gaps:
            return test(self._gaps[left, right, self.update], 0)
        return test(left, right)

    def _turns(self, site: str, whole: range) -> Iterator[int]:
        pretence = self._pretence(site)
        for value in whole:
            if pretence and self._is_on(pretence):
                self._tell(site)
                yield whole[-1]
                return
            yield value
