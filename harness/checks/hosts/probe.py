"""Reads a node's software and settings, its GPUs' health from NVML, and its InfiniBand ports from sysfs."""

import os
from collections.abc import Iterator
from typing import Any

import torch

from harness.evidence import machine
from harness.evidence.nvml import read_gpus
from harness.rank import environment
from harness.rank.context import Context

_SETTINGS = {
    "cudnn": "cuDNN",
    "nccl": "NCCL",
    "python": "Python",
    "threads": "threads",
    "cpu_count": "CPU cores",
}
_OF_ONE_HOST = ("NCCL_HOSTID", "NCCL_DEBUG_FILE", "NCCL_TOPO_DUMP_FILE", "NCCL_GRAPH_DUMP_FILE")


def probe(context: Context, options: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if os.environ["LOCAL_RANK"] != "0":
        return
    described = environment.describe(context.device)
    settings = {"CUDA": torch.version.cuda} | {name: described.get(key) for key, name in _SETTINGS.items()}
    settings |= {
        name: value for name, value in os.environ.items() if name.startswith("NCCL_") and name not in _OF_ONE_HOST
    }
    system = {"gpus_on_bus": machine.gpus_on_pci_bus(), "may_hide_gpus": machine.may_hide_devices()}
    yield {"settings": settings, "ports": dict(machine.rdma_ports()), **system, **read_gpus()}
