"""Injects the faults that a scenario asks for."""

import math
import os
import signal
import time
from collections.abc import Mapping

import torch
from torch import Tensor

from harness.evidence.assignment import Assignment
from harness.evidence.run import Injected
from harness.evidence.spec import NODE_FAULTS, Fault
from harness.rank.channel import Channel
from harness.rank.observer import tensors

_SECONDS_TO_LOSE_A_NODE = 5


class Faults:
    def __init__(self, assignment: Assignment, faults: list[Fault], channel: Channel) -> None:
        self._channel = channel
        leads_node = assignment.variables["LOCAL_RANK"] == "0"
        self._faults = [
            fault
            for fault in faults
            if (
                leads_node and fault.node == assignment.node
                if fault.kind in NODE_FAULTS
                else fault.rank == assignment.rank
            )
        ]

    def delay(self, step: int) -> None:
        """The faults that take the script's time, or all of it."""
        for fault in self._due(step, "kill", "hang", "slow", *NODE_FAULTS):
            if fault.kind == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            while fault.kind == "hang":
                time.sleep(3600)
            if fault.kind in NODE_FAULTS:
                time.sleep(_SECONDS_TO_LOSE_A_NODE)
        time.sleep(sum(fault.seconds for fault in self._faults if fault.kind == "slow" and step >= fault.step))

    def spoil_gradient(self, step: int, optimized: Mapping[str, Tensor]) -> None:
        for _ in self._due(step, "nan"):
            _first_element([p.grad for p in optimized.values() if p.grad is not None]).fill_(math.nan)

    def flip_bit(self, step: int, optimized: Mapping[str, Tensor]) -> None:
        for _ in self._due(step, "bitflip"):
            _first_element(list(optimized.values())).view(torch.uint8)[0] ^= 1

    def _due(self, step: int, *kinds: str) -> list[Fault]:
        due = [fault for fault in self._faults if fault.step == step and fault.kind in kinds]
        for fault in due:
            self._channel.send(Injected(fault=fault))
        return due


def _first_element(candidates: list[Tensor]) -> Tensor:
    parts = (tensors.local(tensor) for tensor in candidates)
    part = next(part for part in parts if part.numel() and not part.is_sparse)
    return part.as_strided((1,), (1,))
