"""Runs every node of a job on this machine, over loopback."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager

from harness.errors import Unverified
from harness.evidence.faults import NODE_FAULTS, Fault
from harness.evidence.spec import JobEnv, RunSpec
from harness.instruments.base import base_of
from harness.launch.fork_server_pool import ForkServerPool
from harness.launch.host import Host, SideHost
from harness.launch.node_group import Hardware, Message, NodeGroup
from harness.launch.remote.node_group import RemoteNodeGroup
from harness.scenario.job import Job


class LocalLauncher:
    """Its fork servers stay warm from job to job."""

    def __init__(self, pool: ForkServerPool | None = None) -> None:
        self._host = Host(pool)

    @contextmanager
    def node_group(self, job: Job) -> Iterator[NodeGroup]:
        refuse_container_job(job)
        try:
            with ExitStack() as until_end:
                yield _LocalNodeGroup(self._host, job, until_end)
        finally:
            self._host.end_job()

    def gpus_of_nodes(self, job: Job, job_env: JobEnv) -> list[int]:
        return [self._host.hardware(job_env, job.is_script).gpus // job.nodes] * job.nodes

    def warm(self, spec: RunSpec, job_env: JobEnv) -> None:
        """Starts the fork servers that this run will need, without waiting for them."""
        self._host.warm(spec, job_env)

    def drop_outdated_servers(self) -> None:
        self._host.pool.drop_outdated()

    def close(self) -> None:
        self._host.close()


def refuse_container_job(job: Job) -> None:
    if job.image or any(fault.kind in NODE_FAULTS for fault in job.faults):
        needs = f"the image {job.image}" if job.image else "its node faults"
        message = f"this job needs containers for {needs}"
        raise Unverified("needs_docker", message, "Add --launcher docker.", retry=("--launcher", "docker"))


class _LocalNodeGroup:
    """A base that has an image of its own is the exception: its runs go to containers."""

    shares_files = True

    def __init__(self, host: Host, job: Job, until_end: ExitStack) -> None:
        self._host, self._job, self._until_end = host, job, until_end
        self.idle_nodes: Mapping[int, str] = {}
        self._containers: RemoteNodeGroup | None = None
        self._running: Host | RemoteNodeGroup = host
        self._recorded_in_containers: set[str] = set()

    def hardware(self, job_env: JobEnv) -> list[Hardware]:
        return [self._host.hardware(job_env, self._job.is_script).model_copy(update={"nodes": job_env.nodes})]

    def start(self, spec: RunSpec, job_env: JobEnv) -> None:
        self._running = self._host
        if (base := base_of(spec)).image:
            from harness.launch.docker.base_image import base_node_group  # Docker's SDK is slow to import

            if not self._containers:
                self._containers = self._until_end.enter_context(base_node_group(self._job, job_env, base))
            self._running = self._containers
            self._recorded_in_containers.update(spec.recording_folders)
            self._containers.start(spec, job_env)
            return
        self._host.prepare(spec, job_env, range(spec.world_size))
        port = self._host.open_store(job_env, "127.0.0.1")
        self._host.start(spec, job_env, range(spec.world_size), "127.0.0.1", port)

    @contextmanager
    def side_group(self, spec: RunSpec, job_env: JobEnv) -> Iterator[NodeGroup]:
        with closing(SideHost(self._host, spec, job_env)) as host, ExitStack() as until_end:
            yield _LocalNodeGroup(host, self._job, until_end)

    def poll(self, timeout: float) -> list[Message]:
        return self._running.poll(timeout)

    def inspect(self) -> None:
        self._running.inspect()

    def abort(self, ranks: list[int]) -> None:
        self._running.abort(ranks)

    def stop(self) -> list[Message]:
        return self._running.stop()

    def lost_nodes(self) -> dict[int, str]:
        if isinstance(self._running, RemoteNodeGroup):
            return self._running.lost_nodes()
        return {0: self._host.trouble} if self._host.trouble else {}

    def inject(self, fault: Fault) -> None:
        raise AssertionError("jobs with node faults get no local node group")

    def share(self, folder: str, with_all: bool) -> None:
        """Local nodes have one scratch space."""
        if self._containers and folder in self._recorded_in_containers:
            self._containers.share(folder, with_all)
            self._containers.download(folder, self._host.scratch / folder)
