"""One call that readies a user's program: group, device, mesh, seeds and determinism."""

import os
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from harness.seeding._generators import checked_integer, seed_everything
from harness.seeding._modes import Determinism, set_determinism

_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class Setup(NamedTuple):
    """What `setup` chose for this rank."""

    device: torch.device
    mesh: DeviceMesh | None  # dimensions "data" and "model"; None without a launcher
    should_log: bool  # true on one rank in the world


def setup(
    seed: int | None,
    *,
    determinism: str | Determinism = "strict",
    model_parallel_size: int = 1,
    backend: str | None = None,
) -> Setup:
    """Join the launcher's process group if there is one, pick the device, build the mesh, and seed.

    Neighbouring ranks form the model-parallel groups. The seed is offset by the data-parallel rank, so streams
    agree within such a group and differ between groups. `backend` is `nccl` (a GPU a rank) or `gloo` (the CPU);
    None follows a group that already exists, and otherwise means `nccl` where there is CUDA.
    """
    if seed is not None:
        checked_integer("seed", seed)  # before joining, so that a refusal leaves no group behind
    joined = dist.is_initialized()
    launched = joined or _has_launcher()
    world_size = dist.get_world_size() if joined else int(os.environ["WORLD_SIZE"]) if launched else 1
    if world_size % checked_integer("model_parallel_size", model_parallel_size, lowest=1):
        raise ValueError(
            f"model_parallel_size {model_parallel_size} does not divide the world size, {world_size}. "
            f"Start a multiple of {model_parallel_size} ranks: torchrun --nproc-per-node {model_parallel_size} ..."
        )
    backend = _checked_backend(backend)

    set_determinism(determinism)  # before CUDA starts and reads its variables
    backend = backend or ("nccl" if torch.cuda.is_available() else "gloo")
    device = torch.device("cpu")
    if backend == "nccl":
        device = _claim_gpu()
        set_determinism(determinism)  # `fast` also tunes the GPU that is now current

    if not launched:
        seed_everything(seed)
        return Setup(device, mesh=None, should_log=True)
    if not joined:
        dist.init_process_group(backend, device_id=device if backend == "nccl" else None)
    shape = (world_size // model_parallel_size, model_parallel_size)
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=("data", "model"))
    seed_everything(seed, data_parallel_rank=mesh.get_local_rank("data"))
    return Setup(device, mesh, should_log=dist.get_rank() == 0)


def _has_launcher() -> bool:
    missing = [name for name in _LAUNCHER_VARIABLES if not os.environ.get(name)]
    # Half a launch must not become independent copies that each think they are alone.
    if missing and (os.environ.get("WORLD_SIZE") or "1") != "1":
        raise RuntimeError(
            f"WORLD_SIZE is set, but not {', '.join(missing)}. Start the program with torchrun, or set them."
        )
    return not missing


def _checked_backend(backend: str | None) -> str | None:
    if backend is not None:
        if str(backend).lower() not in ("gloo", "nccl"):
            raise ValueError(f"backend must be 'gloo', 'nccl' or None, not {backend!r}")
        backend = backend.lower()
    if not dist.is_initialized():
        return backend
    in_use = dist.get_backend_config()  # such as "cpu:gloo,cuda:nccl"
    if backend is not None and backend not in in_use:
        raise ValueError(f"backend is {backend!r}, but the process group already uses {in_use}. Leave backend out.")
    return backend or ("nccl" if "nccl" in in_use else "gloo")


def _claim_gpu() -> torch.device:
    visible = torch.cuda.device_count()
    # Without LOCAL_RANK, ranks are taken to fill each node's GPUs in order.
    rank = dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK") or 0)
    index = int(os.environ.get("LOCAL_RANK") or rank % max(visible, 1))
    needed = max(index + 1, int(os.environ.get("LOCAL_WORLD_SIZE") or 1))
    if needed > visible:
        raise RuntimeError(
            f"nccl needs a GPU for each rank, so {needed} on this node, but torch sees {visible}. "
            "Start fewer ranks, or pass backend='gloo' to run on the CPU."
        )
    device = torch.device("cuda", index)
    torch.cuda.set_device(device)
    return device
