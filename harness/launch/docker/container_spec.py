"""What a job's containers are made of. Jobs with equal specs share containers, which stay warm."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from docker.types import DeviceRequest, LogConfig, Mount, Ulimit

from harness.launch.views import made_if_missing
from harness.scenario.job import Job, Script

CPU_IMAGE, CUDA_IMAGE = "distributed-harness:cpu", "distributed-harness:cuda"  # what compose.yaml builds

# Nodes run the judge's own copy of the package, so the two ends of a connection never differ.
_PACKAGE = Path(__file__).parents[2]
_PACKAGE_PARENT = "/opt/harness-node"
_DEPENDENCIES = "/opt/harness-dependencies/site-packages"
_AGENT = f"""\
import os, sys
own = list(filter(os.path.isdir, ["{_PACKAGE_PARENT}", "{_DEPENDENCIES}"]))
sys.path[:] = [*own, *filter(None, sys.path)]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*own, os.environ.get("PYTHONPATH")]))
from harness.launch.remote.stdio import main
main()
"""

Gpus = Literal["own", "shared", "none"]


@dataclass(frozen=True)
class ContainerSpec:
    image: str | None
    nodes: int
    folders: tuple[Path, ...]  # the user's, each at its own path
    gpus: tuple[Gpus, ...]  # the first that the engine can give
    gpus_per_node: int
    writable: tuple[Path, ...] = ()  # by `allow_write`
    packages: Path | None = None  # the harness's dependencies that the image lacks

    @classmethod
    def of(cls, job: Job) -> "ContainerSpec":
        gpus = _gpus(job)
        per_node = job.world_size // job.nodes if "own" in gpus else 0
        return cls(job.image, job.nodes, _folders(job), gpus, per_node, tuple(map(made_if_missing, job.allow_write)))

    def choices(self) -> list["ContainerSpec"]:
        """Layouts with one image and one way to get GPUs, best first."""
        return [
            replace(self, gpus=(gpus,), image=self.image or (CPU_IMAGE if gpus == "none" else CUDA_IMAGE))
            for gpus in self.gpus
        ]

    def container_options(self, node: int, rootless: bool) -> dict[str, Any]:
        mounts = {str(path): path for path in (*self.folders, *self.writable)} | {
            f"{_PACKAGE_PARENT}/harness": _PACKAGE
        }
        if self.packages:
            mounts[_DEPENDENCIES] = self.packages
        return {
            "image": self.image,
            "entrypoint": ["python3", "-c", _AGENT],
            "working_dir": "/",
            "mounts": [
                Mount(target, str(source), type="bind", read_only=source not in self.writable)
                for target, source in mounts.items()
            ],
            # /tmp may be one of the user's folders. torch asks for the name of a user whom the image does not know.
            "environment": {"TMPDIR": "/var/tmp", "HOME": "/var/tmp", "USER": "harness"},
            "init": True,
            "shm_size": "2g",
            "cap_drop": ["ALL"],
            "security_opt": ["no-new-privileges"],
            "stdin_open": True,
            "log_config": LogConfig(type="none"),  # its output is the connection to the judge
            "healthcheck": {"test": ["NONE"]},
            **self._user(rootless),
            **self._gpu_options(node, rootless),
        }

    def _user(self, rootless: bool) -> dict[str, Any]:
        """One that can read the user's files without any capability."""
        if rootless:
            return {"user": "0:0"}  # which stands for the user
        if os.getuid() == 0:
            owner = self.folders[0].stat()
            return {"user": f"{owner.st_uid}:{owner.st_gid}"}
        return {"user": f"{os.getuid()}:{os.getgid()}", "group_add": [str(group) for group in os.getgroups()]}

    def _gpu_options(self, node: int, rootless: bool) -> dict[str, Any]:
        if self.gpus[0] == "none":
            return {}
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = visible.split(",") if visible else []
        if self.gpus[0] == "own":
            indices = range(node * self.gpus_per_node, (node + 1) * self.gpus_per_node)
            names = [str(index) for index in indices] if visible is None else names[indices.start : indices.stop]
        if not names and visible is not None:
            return {}  # the runner then finds too few
        request = DeviceRequest(device_ids=names, count=0 if names else -1, capabilities=[["gpu"]])
        # NCCL pins memory. A rootless engine cannot raise that limit, and would not start the container.
        return {"device_requests": [request], "ulimits": [] if rootless else [Ulimit(name="memlock", soft=-1, hard=-1)]}


def _gpus(job: Job) -> tuple[Gpus, ...]:
    if job.backend == "nccl":
        return ("own",)
    if job.backend == "gloo" or job.device == "cpu":
        return ("shared",) if job.device == "cuda" else ("none",)
    return ("own", "shared" if job.device == "cuda" else "none")


def _folders(job: Job) -> tuple[Path, ...]:
    """The scenario's and the script's; or the project around them, if the harness was started in one."""
    wanted = [job.folder]
    if isinstance(job.workload, Script) and job.workload.script:
        wanted += [job.workload.script.parent, job.workload.script.resolve().parent]
    here = Path.cwd()
    if job.folder.is_relative_to(here) and len(here.parts) > 2 and not Path.home().is_relative_to(here):
        wanted.insert(0, here)
    return tuple(folder for folder in dict.fromkeys(wanted) if not any(other in folder.parents for other in wanted))
