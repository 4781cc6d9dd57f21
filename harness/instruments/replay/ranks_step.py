"""All ranks' recordings of one step, with each tensor as one process would know it."""

import functools
from pathlib import Path

from harness.instruments.replay import Part, Replay, recording
from harness.instruments.replay.recording import StepRecording, Stored


class RanksStep:
    def __init__(self, folder: Path, options: Replay, number: int) -> None:
        self._folder, self._options, self._number = folder, options, number
        # Under DDP, which reduces before the step, a node has only its own ranks' recordings.
        self._at_hand = [rank for rank in range(options.ranks) if recording.path_of(folder, rank, number).exists()]
        self._placed = functools.cache(self._read)
        self.of_rank = functools.cache(self._with_summands)

    def _read(self, rank: int) -> StepRecording:
        step = recording.read(self._folder, rank, self._number)
        if parts := self._options.parts.get(rank):
            step.weights, step.gradients, step.by_name = (
                dict(_placed(name, stored, parts.get(name)) for name, stored in held.items())
                for held in (step.weights, step.gradients, step.by_name)
            )
        return step

    def _with_summands(self, rank: int) -> StepRecording:
        step = self._placed(rank)
        gradients = dict(step.gradients)
        for name, gradient in step.gradients.items():
            if not (ranks := gradient.summands) and (ranks := self._reducing_in_step(rank, name)):
                gradient = gradient._replace(divisor=len(ranks), is_unreduced=True)
            if ranks:
                parts = [part for other in ranks if (part := self._placed(other).gradients.get(name))]
                gradients[name] = gradient._replace(parts=parts)
        return step.model_copy(update={"gradients": gradients})

    def _reducing_in_step(self, rank: int, name: str) -> list[int]:
        """Returns the ranks whose optimizers reduce this gradient themselves, as distributed Muon does.

        That is so if the ranks bring different gradients to the step, and leave it with the same weights.
        """
        own = self._placed(rank)
        if own.gradients[name].offsets is not None:
            return []
        weight = _key(own.weights.get(name))
        alike = (one for one in self._at_hand if one != rank and _key(self._placed(one).weights.get(name)) == weight)
        neighbour = next(alike, None)
        if neighbour is None or _key(self._placed(neighbour).gradients.get(name)) == own.gradients[name].key:
            return []
        return sorted([rank, neighbour, *alike])


def _key(stored: Stored | None) -> str | None:
    return stored.key if stored else None


def _placed(name: str, stored: Stored, part: Part | None) -> tuple[str, Stored]:
    if part is None or part.dim is None:
        return part.name if part else name, stored
    offsets = [part.start if dim == part.dim else 0 for dim in range(len(part.whole))]
    fused = (part.dim, part.fused) if part.fused > 1 else None
    return part.name, stored._replace(whole=part.whole, offsets=offsets, fused=fused)
