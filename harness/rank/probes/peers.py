"""What a rank can learn about the others without trusting a collective."""

import re
import time

import torch.distributed as dist

_LOST_PEER = re.compile(r"gloo/transport/|Connection (closed|reset) by peer|ncclRemoteError|communicator was aborted")


def is_lost_peer(error: BaseException) -> bool:
    """Whether this error only says that another rank has gone. Such a rank is a victim, not a culprit."""
    return isinstance(error, dist.DistNetworkError) or (
        isinstance(error, RuntimeError) and _LOST_PEER.search(str(error)) is not None
    )


def arrive(place: str) -> None:
    _store().add(f"probe/{place}", 1)


def arrivals(place: str) -> int:
    return _store().add(f"probe/{place}", 0)


def all_arrive(place: str, ranks: int) -> bool:
    """Arrive, and say whether this many ranks do so soon."""
    arrive(place)
    deadline = time.monotonic() + 2 + ranks / 4
    while arrivals(place) < ranks:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.002 * ranks)
    return True


def _store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()
