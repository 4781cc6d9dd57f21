"""The process groups that a rank joins, and how many collectives it has issued on them."""

import inspect
import os
import sys
from contextlib import nullcontext, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from harness import torch_compat
from harness.evidence.assignment import Assignment
from harness.evidence.run import Joined
from harness.rank.channel import Channel
from harness.rank.patching import Function, wrap, wrap_private
from harness.rank.resolver import without_dns

_NEEDS = (torch_compat.world, torch_compat.backend_of_group, torch_compat.sequence_number, torch_compat.flight_records)
_OWN_PROCESSES = (
    "own_processes",
    "the script starts its own training processes, which the harness cannot observe",
    "Let it run as one rank when RANK and WORLD_SIZE are set, as under torchrun.",
)


class Groups:
    def __init__(self, assignment: Assignment, channel: Channel) -> None:
        self._assignment, self._channel = assignment, channel
        # Held until the rank exits: DDP can deadlock when it drops the last reference to a gloo group.
        self._backends: dict[dist.ProcessGroup, Any] = {}
        self.members: dict[str, list[int]] = {}
        self._reported = False

    def install(self) -> None:
        torch_compat.verify(*_NEEDS)
        wrap((dist, c10d), "init_process_group", self._init)
        wrap((dist, c10d), "destroy_process_group", self._destroy)
        wrap_private(torch_compat.create_store, self._connect)
        spawn = sys.modules["torch.multiprocessing.spawn"]
        wrap((torch.multiprocessing, spawn), "start_processes", lambda *_, **__: self._channel.give_up(*_OWN_PROCESSES))

    def collectives(self) -> int:
        self._notice()
        return sum(torch_compat.sequence_number.of(backend)() for backend in list(self._backends.values()) if backend)

    def _notice(self) -> None:
        """Looks groups up instead of catching their birth, since torch makes them in many ways."""
        known = torch_compat.world.value
        for group, ranks in list(known.pg_group_ranks.items()):
            if group not in self._backends and group in known.pg_map:
                self._backends[group] = self._backend_of(group)
                self.members[group.group_name] = sorted(ranks)
        world = dist.group.WORLD
        if not self._reported and world in self._backends and self._channel.in_rank:
            self._reported = True
            name = self._backends[world].name() if self._backends[world] else str(dist.get_backend())
            self._channel.send(Joined(backend=name.lower(), world_size=world.size()))

    def _backend_of(self, group: dist.ProcessGroup) -> Any:
        for device in (self._assignment.setting.device, "cpu", "cuda"):
            with suppress(RuntimeError):
                backend: Any = torch_compat.backend_of_group.of(group)(torch.device(device))
                torch_compat.sequence_number.of(backend)()
                return backend
        return None

    def _init(self, init: Function, *args: Any, **kwargs: Any) -> None:
        if not self._channel.in_rank:
            self._channel.give_up(*_OWN_PROCESSES)
        bound = inspect.signature(init).bind(*args, **kwargs)
        call = bound.arguments
        world_size = int(self._assignment.variables["WORLD_SIZE"])
        if call.get("world_size", -1) not in (-1, None, world_size):
            self._channel.give_up(
                "other_world_size",
                f"the script asks for a world size of {call['world_size']} in a run of {world_size}",
                "Let it read WORLD_SIZE and RANK, or pass {world_size} in its arguments.",
            )
        # An address of the script's own would listen on every interface, and collide with other runs.
        os.environ.update({name: self._assignment.variables[name] for name in ("MASTER_ADDR", "MASTER_PORT")})
        if str(call.get("init_method")).startswith("tcp://") or (
            call.get("init_method") and self._assignment.spec.copies
        ):
            call["init_method"] = "env://"
        init(*bound.args, **bound.kwargs)
        self._notice()

    def _connect(self, connect: Function, host: str, *args: Any, **kwargs: Any) -> Any:
        is_numeric = host == self._assignment.variables["MASTER_ADDR"]
        with without_dns() if is_numeric else nullcontext():
            store = connect(host, *args, **kwargs)
        return dist.PrefixStore(f"copy {self._assignment.rank}", store) if self._assignment.spec.copies else store

    def _destroy(self, destroy: Function, *args: Any, **kwargs: Any) -> None:
        self._notice()
        destroy(*args, **kwargs)
