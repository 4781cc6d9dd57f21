"""Runs the cases of `all_reduce` and `collectives`, and reports those that went wrong."""

import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from harness.probes import memory, peers
from harness.probes.collectives import calls
from harness.probes.collectives.exchange import Case, Exchange, Group
from harness.rank import allocator
from harness.rank.context import Context

_SECONDS_BETWEEN_REPORTS = 0.25
_SECONDS_LATE = 0.03


def probe(context: Context, options: dict[str, Any]) -> Iterator[dict[str, Any]]:
    memory.require_room(context, options["largest_buffer"], options["copies"])
    allocator.release_freed_tensors()
    cases = [Case(**case) for case in options["cases"]]
    groups = {name: _join(context, name) for name in dict.fromkeys(case.groups for case in cases)}
    yield {"kind": "torch", "version": str(torch.__version__)}
    reported = time.monotonic()
    for number, case in enumerate(cases):
        yield from run_case(Exchange(context, case, number, groups[case.groups]))
        if number + 1 == len(cases) or time.monotonic() - reported > _SECONDS_BETWEEN_REPORTS:
            yield {"kind": "progress", "cases": number + 1}
            reported = time.monotonic()


def run_case(exchange: Exchange) -> Iterator[dict[str, Any]]:
    """Yields nothing if all is well."""
    call = calls.prepare(exchange)
    is_barrier = exchange.case.function == "barrier"
    entered = peers.StoreCounter(f"barrier/{exchange.name}")
    if is_barrier:
        if exchange.rank == exchange.root:
            time.sleep(_SECONDS_LATE)
        entered.arrive()
    try:
        call()
        exchange.context.synchronize()
    except Exception as error:
        if peers.is_lost_peer(error):
            raise
        yield {"kind": "refused", "case": exchange.number, "error": f"{type(error).__name__}: {error}"}
        # The ranks are still in step only if all of them were refused.
        if not peers.StoreCounter(f"refused/{exchange.name}").all_arrive(exchange.ranks):
            raise
        return
    if is_barrier and (arrived := entered.arrivals()) < exchange.ranks:
        yield {"kind": "early", "case": exchange.number, "expected": exchange.ranks, "actual": arrived}
    if difference := exchange.difference():
        yield {"kind": "wrong", "case": exchange.number, **difference}


def _join(context: Context, name: str) -> Group:
    world = range(context.world_size)
    if name == "world":
        return Group(world)
    parts = {"alternate": (world[::2], world[1::2]), "offset": (world[:1], world[1:])}[name]
    groups = [Group(part, dist.new_group(list(part))) for part in parts]  # every rank takes part in making each
    return next(group for group in groups if context.rank in group.members)
