"""What the job itself can tell: the dumps of torch's flight recorder, and NCCL's status service."""

import os
import pickle
import re
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import psutil

from harness.evidence import flight_entries
from harness.evidence.run import Pending
from harness.live.diagnose.processes import RankProcess

_DUMP_VARIABLES = ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
_RAS_PORT = 28028
_MOST_BYTES = 1 << 20
_MOST_LINES = 12


class _DataOnly(pickle.Unpickler):
    """A dump holds only numbers, texts and containers, so nothing in one may name code to run."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it names {module}.{name}")


def read_dump(process: RankProcess) -> tuple[list[Pending], dict[str, int]] | None:
    """The rank's unfinished calls, and its last collective's number in each group. An older job's dump is ignored."""
    cache = process.variables.get("XDG_CACHE_HOME") or f"{process.variables.get('HOME', '/tmp')}/.cache"
    prefix = next(filter(None, map(process.variables.get, _DUMP_VARIABLES)), f"{cache}/torch/comm_lib_trace_rank_")
    path = Path(f"/proc/{process.pid}/root{os.path.join(process.cwd, prefix)}{process.rank}")
    with suppress(OSError):
        if path.is_file() and path.stat().st_mtime >= process.started:
            with path.open("rb") as file, suppress(Exception):  # unpickling a damaged file may raise anything
                return _calls_in(_DataOnly(file).load())
    return None


def _calls_in(dump: dict[str, Any]) -> tuple[list[Pending], dict[str, int]]:
    entries = dump.get("entries", [])
    members = {name: list(map(int, re.findall(r"\d+", one["ranks"]))) for name, one in dump["pg_config"].items()}
    groups = {entry["process_group"][0]: members.get(entry["process_group"][0], []) for entry in entries}
    pending = [Pending(**call) for call in flight_entries.pending_calls(entries, groups)]
    return pending[:16], {entry["process_group"][0]: int(entry["collective_seq_id"]) for entry in entries}


def ask_nccl(processes: Sequence[RankProcess], seconds: float) -> str:
    """The errors and warnings of NCCL's status service. It is asked only if one of these ranks is the one to listen."""
    for process in processes:
        with suppress(OSError, psutil.Error, ValueError):
            port = int(process.variables.get("NCCL_RAS_ADDR", str(_RAS_PORT)).rpartition(":")[2])
            if os.readlink(f"/proc/{process.pid}/ns/net") != os.readlink("/proc/self/ns/net"):
                continue  # the same address is another socket here
            owner = psutil.Process(process.pid)
            sockets = (getattr(owner, "net_connections", None) or owner.connections)("tcp")  # its name before psutil 6
            for own in sockets:
                if own.status == psutil.CONN_LISTEN and own.laddr.port == port:
                    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(own.laddr.ip, own.laddr.ip)
                    return _complaints(_status(host, port, seconds))
    return ""


def _status(host: str, port: int, seconds: float) -> str:
    deadline, answer = time.monotonic() + seconds, b""
    with socket.create_connection((host, port), timeout=seconds) as connection, suppress(TimeoutError):
        connection.sendall(b"verbose status\n")
        while len(answer) < _MOST_BYTES and (left := deadline - time.monotonic()) > 0:
            connection.settimeout(left)
            if not (chunk := connection.recv(1 << 16)):
                break
            answer += chunk
    return answer.decode(errors="replace")


def _complaints(status: str) -> str:
    lines = (line.strip() for line in status.partition("\nErrors\n")[2].splitlines())
    return "\n".join([line for line in lines if line.strip("=") and line != "Warnings"][:_MOST_LINES])
