"""Reads the entries of torch's flight recorder, whether they come from a rank itself or from a dump that it left."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

Entry = dict[str, Any]

_TRANSFER = re.compile(r"(?P<name>send|recv) \d+(->|<-)(?P<peer>\d+)")  # by their ranks in the group


def pending_calls(entries: Sequence[Entry], members: Mapping[str, list[int]]) -> list[dict[str, Any]]:
    """The fields of a `Pending` for each unfinished call on one of these groups."""
    found = []
    for entry in unfinished(entries):
        if (group := entry["process_group"][0]) in members:
            transfer = _TRANSFER.fullmatch(name_of(entry))
            call = {
                "name": transfer["name"] if transfer else name_of(entry),
                "group": group,
                "members": members[group],
                "peer": members[group][int(transfer["peer"])] if transfer else None,
                "sizes": entry["input_sizes"],
                "dtypes": entry["input_dtypes"],
            }
            found.append(call)
    return found


def unfinished(entries: Sequence[Entry]) -> list[Entry]:
    """NCCL never retires the parts of a batch_isend_irecv, only the `coalesced` entry that follows them."""
    found = []
    finished_batches = set()
    for entry in reversed(entries):
        batch = (entry["process_group"][0], entry.get("collective_seq_id"), entry.get("p2p_seq_id"))
        if entry["retired"] or entry["state"] == "completed":
            if name_of(entry) == "coalesced":
                finished_batches.add(batch)
        elif batch not in finished_batches:
            found.append(entry)
    return found[::-1]


def name_of(entry: Entry) -> str:
    return str(entry["profiling_name"]).partition(":")[2]
