"""Run as a script: `probe.py torch` or `probe.py docker`. Prints facts as it learns them, so a crash loses few."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

MARK = "harness-facts: "  # libraries print too


def _print_facts(**facts: Any) -> None:
    print(f"\n{MARK}{json.dumps(facts)}", flush=True)


def _probe_torch() -> None:
    import torch
    import torch.distributed as dist

    _print_facts(version=str(torch.__version__), cuda=torch.version.cuda, hip=torch.version.hip)
    _print_facts(nccl=dist.is_available() and dist.is_nccl_available())
    try:
        _print_facts(gloo_sums=_gloo_sums() if dist.is_available() and dist.is_gloo_available() else None)
    except RuntimeError as error:
        _print_facts(gloo_error=str(error))
    if torch.cuda.is_available():
        torch.cuda.init()  # until then, torch counts what NVML shows
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    _print_facts(gpus=[torch.cuda.get_device_name(index) for index in gpus])
    # A build without kernels for a GPU still lists it.
    _print_facts(gpu_sums=[torch.ones(3, device=f"cuda:{index}").sum().item() for index in gpus])


def _gloo_sums() -> list[float]:
    """Two ranks, as threads, add 1 and 2 over loopback."""
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    store = dist.HashStore()

    def reduce(rank: int) -> tuple[float, object]:
        group: Any = dist.ProcessGroupGloo(store, rank, 2, timedelta(seconds=20))
        value = torch.tensor([rank + 1.0])
        group.allreduce([value]).wait()
        return value.item(), group  # a group must outlive its peer's call

    with ThreadPoolExecutor(2) as pool:
        return [total for total, _ in list(pool.map(reduce, range(2)))]


def _probe_docker() -> None:
    import docker

    client = docker.from_env(timeout=10)
    _print_facts(version=client.version()["Version"], runtimes=list(client.info().get("Runtimes") or ()))


if __name__ == "__main__":
    if sys.path[0] == os.path.dirname(__file__):
        del sys.path[0]
    {"torch": _probe_torch, "docker": _probe_docker}[sys.argv[1]]()
