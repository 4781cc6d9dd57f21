"""Starts a job's containers on a network of their own, and removes them."""

import itertools
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from docker.errors import APIError, ImageNotFound

from harness.errors import HarnessError, Unverified
from harness.evidence.faults import Fault
from harness.evidence.spec import JobEnv, RunSpec
from harness.launch.docker.container import ContainerPeer
from harness.launch.docker.container_spec import CPU_IMAGE, CUDA_IMAGE, ContainerSpec
from harness.launch.docker.engine import ENGINE_ERRORS, Engine
from harness.launch.node_group import NodeGroup
from harness.launch.remote.node_group import RemoteNodeGroup, call
from harness.scenario.job import Job

_SECONDS_TO_GREET = 300
_ABOUT_GPUS = re.compile(r"device driver|nvidia|\bgpu\b|\bCDI\b", re.IGNORECASE)
_NUMBERS = itertools.count(1)


class DockerLauncher:
    def __init__(self) -> None:
        self._nodes: Nodes | None = None
        self._gpus: dict[str | None, int] = {}  # by image

    @contextmanager
    def node_group(self, job: Job) -> Iterator[NodeGroup]:
        nodes = self._nodes = self._nodes or Nodes(Engine())
        node_group = _DockerNodeGroup(nodes, ContainerSpec.of(job), job.is_script)
        try:
            yield node_group
        finally:
            node_group.end_job()

    def gpus_of_nodes(self, job: Job, job_env: JobEnv) -> list[int]:
        """One container with all the GPUs counts them. Where it cannot start, the job itself will say why."""
        if job.image not in self._gpus:
            self._gpus[job.image] = 0
            with (
                suppress(Unverified),
                self.node_group(replace(job, nodes=1, backend="gloo", device="cuda")) as node_group,
            ):
                self._gpus[job.image] = node_group.hardware(job_env)[0].gpus
        return [self._gpus[job.image] // job.nodes] * job.nodes

    def close(self) -> None:
        if self._nodes:
            self._nodes.remove()
            self._nodes.engine.client.close()


class Nodes:
    """The containers that are up."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.peers: list[ContainerPeer] = []
        self.network = self.address = ""
        self._container_spec: ContainerSpec | None = None
        engine.remove_orphans()

    def provide(self, container_spec: ContainerSpec) -> None:
        if container_spec == self._container_spec and not any(
            peer.fate or peer.examine(at_once=True) for peer in self.peers
        ):
            return
        *preferred, last = container_spec.choices()
        for choice in preferred:
            with suppress(Unverified):
                self._start(choice)
                break
        else:
            self._start(last)
        self._container_spec = container_spec

    def remove(self) -> None:
        self._container_spec = None
        self.engine.remove_own()
        while self.peers:
            self.peers.pop().connection.close()

    def _start(self, container_spec: ContainerSpec) -> None:
        self.remove()
        client, labels = self.engine.client, self.engine.labels
        self.network = f"harness-{self.engine.run}-{next(_NUMBERS)}"
        try:
            client.images.get(str(container_spec.image))
            client.networks.create(self.network, driver="bridge", internal=True, labels=labels)
            for node in range(container_spec.nodes):
                container = client.containers.create(
                    name=f"{self.network}-node-{node}",
                    hostname=f"node-{node}",
                    network=self.network,
                    labels=labels,
                    **container_spec.container_options(node, self.engine.rootless),
                )
                self.peers.append(ContainerPeer(node, container, self.network))
            call(self.peers, "greet", _SECONDS_TO_GREET)
            self.address = self.peers[0].address
        except ENGINE_ERRORS as error:
            raise refusal(error, container_spec) from error
        if lost := next((peer for peer in self.peers if peer.fate), None):
            if lost.last_error:
                raise _unfit(container_spec, lost.last_error)
            raise Unverified("node_lost", f"node {lost.node} {lost.fate} before any rank started")


class _DockerNodeGroup(RemoteNodeGroup):
    def __init__(self, nodes: Nodes, container_spec: ContainerSpec, is_script: bool) -> None:
        nodes.provide(container_spec)
        super().__init__(list(nodes.peers), nodes.address, is_script)
        self._nodes, self._container_spec = nodes, container_spec
        self._struck = False

    def start(self, spec: RunSpec, job_env: JobEnv) -> None:
        # A node fault is meant for one run. Any other loss stands, so that it cannot go unreported.
        if self._struck:
            self._struck = False
            self._nodes.provide(self._container_spec)
            super().__init__(list(self._nodes.peers), self._nodes.address, self._is_script)
        super().start(spec, job_env)

    def inject(self, fault: Fault) -> None:
        """The loss is then found as any other is."""
        self._struck = True
        container = self._nodes.peers[fault.node or 0].container
        try:
            if fault.kind == "stop_node":
                container.kill()
            else:
                self._nodes.engine.client.api.disconnect_container_from_network(str(container.id), self._nodes.network)
        except ENGINE_ERRORS as error:
            if not self.lost_nodes():
                raise HarnessError(f"cannot inject {fault.kind} into node {fault.node}: {error}") from error


def refusal(error: Exception, container_spec: ContainerSpec) -> Unverified:
    said = str(error.explanation if isinstance(error, APIError) else error).strip()
    if isinstance(error, ImageNotFound):
        services = {CPU_IMAGE: "harness", CUDA_IMAGE: "harness-cuda"}
        remedy = (
            f"Build it with `docker compose build {services[container_spec.image]}` in the harness's repository, "
            "or name another with the key `image`."
            if container_spec.image in services
            else f"Build it, or fetch it with `docker pull {shlex.quote(str(container_spec.image))}`."
        )
        return Unverified("no_image", f"the Docker engine has no image {container_spec.image}", remedy)
    if container_spec.gpus != ("none",) and _ABOUT_GPUS.search(said):
        remedy = "Install the NVIDIA Container Toolkit, or run on the CPU with --set backend=gloo --set device=cpu."
        message = f"the Docker engine cannot give the nodes their GPUs: {said}"
        return Unverified("no_gpu_runtime", message, remedy, retry=("--set", "backend=gloo", "--set", "device=cpu"))
    if "python3" in said:
        return _unfit(container_spec, "it has no python3 on its PATH")
    remedy = "The engine must run on this machine, since it mounts your files. See `harness doctor`."
    return Unverified("engine_refused", f"the Docker engine did not start {container_spec.image}: {said}", remedy)


def _unfit(container_spec: ContainerSpec, why: str) -> Unverified:
    command = f"docker build --build-arg BASE_IMAGE={shlex.quote(str(container_spec.image))} --tag NAME ."
    remedy = f"It needs the harness's dependencies. In the harness's repository, add them with `{command}`"
    return Unverified("unfit_image", f"the image {container_spec.image} cannot be a node: {why}", remedy)
