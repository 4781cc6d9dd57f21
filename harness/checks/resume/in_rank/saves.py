"""Notes when a script saves, and whose state it takes for that."""

import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from harness.checks.resume.records import RecordSaves, Save, Saves
from harness.evidence.record import Kind
from harness.instruments.saving import before_save
from harness.rank import tensors
from harness.rank.callers import users_location
from harness.rank.hooks.listener import Listener
from harness.rank.patching import Function, Patch

_WHY = "It sees which state goes into a checkpoint."
_SCHEDULERS = ("LRScheduler", "LambdaLR", "SequentialLR", "ChainedScheduler", "MultiplicativeLR")
_STATE_DICTS = {
    "optimizer": Patch(_WHY, "torch.optim:Optimizer.state_dict"),
    "scheduler": Patch(_WHY, *(f"torch.optim.lr_scheduler:{name}.state_dict" for name in _SCHEDULERS)),
    "scaler": Patch(_WHY, "torch.amp:GradScaler.state_dict"),
}
_MOST_SAVES = 16


class SaveRecorder(Listener[RecordSaves]):
    def install(self) -> None:
        self._saves: dict[int, Save] = {}
        self._taken: dict[int, set[Any]] = {}
        self._scheduler_steps: dict[int, dict[int, int]] = {}
        before_save(self.observer, self._note_save)
        for what, patch in _STATE_DICTS.items():
            patch.wrap(functools.partial(self._take_state, what))

    def run_records(self, is_end: bool) -> Iterator[Kind]:
        for save in (saves := list(self._saves.values())):
            save.has = set(self._taken.get(save.step, ()))
            save.scheduler_steps = sum(self._scheduler_steps.get(save.step, {}).values())
        yield Saves(saves=saves)

    def _take_state(self, what: str, state_dict: Function, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        state, step = state_dict(owner, *args, **kwargs), self.observer.step.number - 1
        if state and not self.observer.boundary.inside:
            self._taken.setdefault(step, set()).add(what)
            self._scheduler_steps.setdefault(step, {})[id(owner)] = max(0, int(getattr(owner, "last_epoch", 0)))
        return state

    def _note_save(self, held: list[Tensor]) -> None:
        """A background thread writes the state that was last taken, however far training has gone since."""
        step = self.observer.step.number - 1
        if threading.get_ident() not in self.observer.threads:
            step = max(self._taken, default=0) or step
        if step in self._saves or len(self._saves) < _MOST_SAVES:
            save = self._saves.setdefault(
                step, Save(step=step, location=users_location(self.observer.assignment.locator))
            )
            if self.options.with_digests:
                held = [one for one in held if not _is_sharded_tensor(one)]
                save.digests = save.digests | set(map(tensors.digest, held))
                for dtype in {one.dtype for one in held} & {torch.float16, torch.bfloat16}:
                    save.rounded = save.rounded | dict(self._saved_as(dtype, save.digests))

    def _saved_as(self, dtype: torch.dtype, saved: set[int]) -> Iterator[tuple[int, int]]:
        names = self.observer.names
        for weight in map(tensors.local, (*names.parameters().values(), *names.untrained_parameters())):
            if weight.dtype == torch.float32 and not tensors.is_freed(weight):
                exact, narrow = tensors.digest(weight), weight.detach().to(dtype)
                if exact not in saved and tensors.digest(narrow) in saved:
                    yield exact, tensors.digest(narrow.float())


def _is_sharded_tensor(tensor: Tensor) -> bool:
    """FSDP1's ShardedTensor has no data of its own. Its shards are saved one by one afterwards."""
    return type(tensor).__name__ == "ShardedTensor"
