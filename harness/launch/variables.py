"""The environment variables of node processes and of ranks."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

from harness.evidence.spec import RunSpec, Setting, Training
from harness.launch.fleet import node_of, ranks_per_node

_HASH_SEEDS = ("1", "2")
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def fork_server_variables(env: Mapping[str, str], hash_seed: str, scratch: Path) -> dict[str, str]:
    """Those that are read when Python starts or torch is imported."""
    defaults = {"OMP_NUM_THREADS": "1", "TORCH_FR_BUFFER_SIZE": "2000"}  # torch 2.9's flight recorder is off without it
    defaults["TORCHINDUCTOR_CACHE_DIR"] = str(scratch / "inductor")  # which would stay behind in the temporary folder
    return {**defaults, **os.environ, **env, "PYTHONHASHSEED": hash_seed}


def hash_seeds(setting: Setting) -> tuple[str, str]:
    pinned = setting.env.get("PYTHONHASHSEED", os.environ.get("PYTHONHASHSEED", ""))
    return (pinned, pinned) if pinned.isdigit() else _HASH_SEEDS


def server_index(spec: RunSpec, rank: int) -> int:
    """A script's ranks alternate between two fork servers.

    Forks share the string hash seed, and all that an import drew from the clock or the system. One server would hide
    the faults that come from those.
    """
    if isinstance(spec.program, Training) and spec.program.is_user_script:
        return (rank + spec.program.swap_hash_seeds) % 2
    return 0


def rank_variables(spec: RunSpec, setting: Setting, rank: int, address: str, port: int) -> dict[str, str]:
    """What torchrun would set, and what makes frameworks join the job instead of training alone."""
    if spec.copies:
        return _copy_variables(spec, setting, rank, address, port)
    per_node = ranks_per_node(spec, setting)
    nodes = spec.world_size // per_node
    accelerator = "cpu" if setting.device == "cpu" else "cuda"
    frameworks = {
        f"{prefix}_{key}": value
        for prefix in ("PL_TRAINER", "LT")
        for key, value in {
            "ACCELERATOR": accelerator,
            "STRATEGY": "ddp",
            "DEVICES": per_node,
            "NUM_NODES": nodes,
        }.items()
    }
    defaults: dict[str, object] = {**frameworks, "LT_CLI_USED": 1, "TORCH_NCCL_ASYNC_ERROR_HANDLING": 1}
    if setting.device == "cpu":
        defaults |= {"ACCELERATE_USE_CPU": "true", "CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
        if "HIP_VISIBLE_DEVICES" in os.environ or "ROCR_VISIBLE_DEVICES" in os.environ:  # on ROCm, these win
            defaults["HIP_VISIBLE_DEVICES"] = ""
    if address == "127.0.0.1":
        defaults |= {"GLOO_SOCKET_IFNAME": _LOOPBACK, "NCCL_SOCKET_IFNAME": _LOOPBACK}
    torchrun = {
        "RANK": rank,
        "ROLE_RANK": rank,
        "LOCAL_RANK": rank % per_node,
        "GROUP_RANK": node_of(rank, spec, setting),
        "WORLD_SIZE": spec.world_size,
        "ROLE_WORLD_SIZE": spec.world_size,
        "LOCAL_WORLD_SIZE": per_node,
        "GROUP_WORLD_SIZE": nodes,
        "ROLE_NAME": "default",
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
        "TORCHELASTIC_RUN_ID": "harness",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_USE_AGENT_STORE": True,
    }
    if "SLURM_PROCID" in os.environ:  # a script may prefer these, and srun set them for the node as a whole
        place = {"PROCID": rank, "LOCALID": rank % per_node, "NODEID": torchrun["GROUP_RANK"], "NNODES": nodes}
        sizes: dict[str, object] = {"NTASKS": spec.world_size, "NPROCS": spec.world_size, "NTASKS_PER_NODE": per_node}
        sizes |= {"TASKS_PER_NODE": f"{per_node}(x{nodes})" if nodes > 1 else per_node, "JOB_NUM_NODES": nodes}
        defaults |= {f"SLURM_{name}": value for name, value in (place | sizes).items()}
    merged = {**defaults, **setting.env, **torchrun, "HARNESS_SEED": setting.seed}
    # Such a script starts a rank for each GPU that it sees.
    if spec.spawning and setting.device == "cuda" and not setting.shared_gpus:
        merged["CUDA_VISIBLE_DEVICES"] = gpus_of_local_node(setting, 0, per_node)
    return {name: str(value) for name, value in merged.items()}


def _copy_variables(spec: RunSpec, setting: Setting, rank: int, address: str, port: int) -> dict[str, str]:
    """Each copy is rank 0 of a world of one, on the GPU of the rank that it replays."""
    alone = spec.model_copy(update={"world_size": 1, "copies": False})
    variables = rank_variables(alone, setting, 0, address, port)
    if setting.device == "cuda":
        variables["HARNESS_GPU"] = str(rank % ranks_per_node(spec, setting))
        if spec.spawning and not setting.shared_gpus:
            variables["CUDA_VISIBLE_DEVICES"] = gpus_of_local_node(setting, 0, spec.world_size)
    return variables


def gpus_of_local_node(setting: Setting, node: int, per_node: int) -> str:
    """CUDA_VISIBLE_DEVICES for one of several nodes on one machine, so that LOCAL_RANK finds its own GPU."""
    visible = setting.env.get("CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES"))
    names = visible.split(",") if visible else [str(index) for index in range(per_node * setting.nodes)]
    return ",".join(names[node * per_node : (node + 1) * per_node])
