"""Gives one process the batches that the ranks took from a stream, or made without a loader."""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from harness.checks.evaluation.records import WITHOUT_LOADER, RanksInputs
from harness.instruments import rows
from harness.instruments.replay import recording, values
from harness.instruments.replay.recording import Value
from harness.instruments.replay.storage import Reader
from harness.rank import tensors
from harness.rank.hooks.events import Fetch


class RecordedInputs:
    """What cannot be given stays as it is. The judge compares the samples that went into the model."""

    def __init__(self, folder: Path, numbers: Iterable[int], wanted: RanksInputs) -> None:
        self._load, self._together = Reader(folder).load, wanted.together
        self._of_loaders: dict[str, deque[Value]] = defaultdict(deque)
        self._of_evaluations: dict[int, deque[Value]] = defaultdict(deque)
        self._latest: dict[str, Any] = {}  # each loader's own batch, which supplies the classes once it has run out
        for number in sorted(numbers):
            ranks = [rank for rank in range(wanted.ranks) if recording.path_of(folder, rank, number).exists()]
            of_ranks = [recording.read(folder, rank, number).calls for rank in ranks]
            for source in set().union(*of_ranks):
                turns = itertools.zip_longest(*(own.get(source, ()) for own in of_ranks))
                queue = self._of_evaluations[number] if source == WITHOUT_LOADER else self._of_loaders[source]
                queue.extend(one.arguments for turn in turns for one in turn if one)

    def replace_batch(self, loader: str, fetch: Fetch) -> None:
        if loader not in self._of_loaders:
            return
        own = self._latest[loader] = self._latest.get(loader) if fetch.ended else fetch.batch
        given = [values.replace_batch(own, one, self._load) for one in self._take(self._of_loaders[loader])]
        fetch.ended, fetch.batch = not given, next(iter(given), None)
        if len(given) > 1 and all(inputs := list(map(rows.inputs_in, given))):
            with suppress(values.CannotJoin):
                fetch.batch = values.join(given, [len(first) for first, *_ in inputs])

    def replace_arguments(self, number: int, own: list[Any]) -> None:
        """Writes into the script's own tensors, so that its other uses of them agree."""
        taken = self._take(self._of_evaluations[number])
        given = [rows.inputs_in(values.lay_over(own, one, self._load)) for one in taken]
        if not (given and (inputs := [one for one in tensors.leaves(own) if rows.inputs_in(one)])):
            return
        samples = len(inputs[0])
        for tensor, *parts in zip(inputs, *given, strict=False):
            with torch.inference_mode(tensor.is_inference()), suppress(RuntimeError):  # it may be expanded
                joined = torch.cat(parts) if len(tensor) == samples else parts[0]
                if joined.shape == tensor.shape:
                    tensor.copy_(joined)
                else:
                    tensor.set_(joined)

    def _take(self, queue: deque[Value]) -> list[Value]:
        return [queue.popleft() for _ in range(min(self._together, len(queue)))]
