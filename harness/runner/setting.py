"""Settles a job's backend and device against the hardware that is there."""

import os
from typing import Literal

from harness import wording
from harness.errors import Unverified
from harness.evidence.spec import Setting
from harness.launch.fleet import Fleet
from harness.scenario.job import Job


def resolve(job: Job, fleet: Fleet) -> Setting:
    """Raises Unverified rather than run on anything but what was asked for."""
    if job.backend == "gloo" and job.device != "cuda":
        return _setting(job, "gloo", "cpu")
    if job.backend == "auto" and (job.device == "cpu" or job.cuda_on_cpu == "on"):
        return _setting(job, "gloo", "cpu")
    setting = _setting(job, "gloo" if job.backend == "gloo" else "nccl", "cuda")
    hardware = fleet.hardware(setting)
    needed = job.world_size // job.nodes if setting.backend == "nccl" else 1
    if hardware.gpus >= needed and (hardware.nccl or setting.backend == "gloo"):
        return setting
    if job.backend == "auto" and (job.device == "auto" or hardware.gpus):
        return _setting(job, "gloo", "cpu" if job.device == "auto" else "cuda")
    if hardware.gpus >= needed:
        raise Unverified("no_nccl", f"torch {hardware.torch_version} has no NCCL", "Install a CUDA build of torch.")
    where = " on each node" if job.nodes > 1 else ""
    remedy = "--set backend=gloo" if job.device == "auto" else "--set backend=gloo --set device=cpu"
    raise Unverified(
        "too_few_gpus" if hardware.gpus else "no_gpu",
        f"this job needs {wording.count(needed, 'GPU')}{where}, and torch {hardware.torch_version} "
        f"sees {hardware.gpus or 'none'}",
        f"Run it where there are enough GPUs, or on the CPU with {remedy}.",
        retry=tuple(remedy.split()),
    )


def _setting(job: Job, backend: Literal["gloo", "nccl"], device: Literal["cpu", "cuda"]) -> Setting:
    return Setting(
        backend=backend,
        device=device,
        seed=job.seed,
        determinism=job.determinism,
        timeout=job.timeout,
        folder=str(job.folder),
        cwd=os.getcwd(),
        env=dict(job.env),
        nodes=job.nodes,
        start=job.start,
    )
