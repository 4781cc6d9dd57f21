"""The counters by which a script decides when to log, evaluate, save and end, and the means to bring those forward.

Time is counted in updates, which are the steps of the script's first optimizer. What a script does between its third
update and its fourth happens at update 3.
"""

from typing import Literal

from harness.evidence.instruments import Intervention, Recorder
from harness.evidence.record import Kind, Record

# multiple:  `step % 100 == 0`, and `not step % 100`
# remainder: `step % 100 == 99`, and `tokens // 4096 > last`
# guard:     `step > 100` in `step > 100 and step % 1000 == 0`
# threshold: `if tokens >= next_save:`, where the body moves `next_save` on
# limit:     `while step < 40_000`, and `if step >= total: break`
# loop:      `for epoch in range(30)`
Form = Literal["multiple", "remainder", "guard", "threshold", "limit", "loop"]


class RecordLoopFiles(Recorder):
    listener = "loop_files:LoopFileRecorder"
    in_short_epochs = False


class LoopFiles(Kind):
    """The files of the script, and of the frameworks that drive its steps, whose code runs between two steps."""

    paths: list[str] = []


class RecordCounters(Recorder):
    listener = "in_rank:CounterRecorder"

    files: list[str]


class Counter(Record):
    """One condition or loop of the script, with one bound."""

    site: str  # file:line:column
    form: Form
    bound: int | float  # the interval, the limit or the length of the range
    is_on_right: bool = False  # as in `total > step`
    is_equality: bool = False
    values: dict[int, int] = {}  # update -> the counter's first value there
    outcome: bool = False  # of a comparison, so far
    was_reached: bool = False


class Counters(Kind):
    counters: list[Counter] = []


class Pretence(Record):
    """What one counter is to seem to be."""

    site: str
    bound: int | float | None  # None for any, since a limit may follow the length of a dataset
    values: dict[int, int] = {}  # of a division: update -> the counter's first value there
    first: int | None = None  # from this update on, a comparison gives `outcome`, or a loop skips to its last turn
    last: int | None = None
    outcome: bool = False


class SkipAhead(Intervention):
    """Makes conditions see later values of their counters. The script's own variables keep their true values."""

    listener = "in_rank:CounterSkipper"

    files: list[str]
    pretences: list[Pretence]
    until: int | None = None  # the last step, of any optimizer, after which they hold


class Skipped(Kind):
    sites: list[str] = []  # at which the script was told that the moment had come
    too_long_at: str | None = None  # the line of an evaluation or the like, for which the run was stopped
