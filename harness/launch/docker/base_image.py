"""Runs the base of a comparison in containers, while the job's other runs stay on this machine."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.evidence.spec import JobEnv
from harness.instruments.base import RunAsBase
from harness.launch import dependencies
from harness.launch.docker.container_spec import ContainerSpec
from harness.launch.docker.engine import ENGINE_ERRORS, Engine
from harness.launch.docker.launcher import Nodes, refusal
from harness.launch.remote.node_group import RemoteNodeGroup
from harness.scenario.job import Job


@contextmanager
def base_node_group(job: Job, job_env: JobEnv, base: RunAsBase) -> Iterator[RemoteNodeGroup]:
    """The image needs only Python, torch and the script's packages. Raises Unverified."""
    spec = ContainerSpec.of(replace(job, image=base.image, backend=job_env.backend, device=job_env.device))
    if base.checkout:  # its links lead to the work tree's untracked files
        spec = replace(spec, folders=(*spec.folders, Path(base.checkout.work_tree), Path(base.checkout.root)))
    with ExitStack() as stack:
        engine = Engine()
        stack.enter_context(closing(engine.client))
        parent = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="harness-packages-")))
        nodes = Nodes(engine)
        stack.callback(nodes.remove)
        nodes.provide(replace(spec, packages=dependencies.provide(_survey(engine, spec), parent)))
        yield RemoteNodeGroup(list(nodes.peers), nodes.address, job.is_script, is_for_base=True)


def _survey(engine: Engine, spec: ContainerSpec) -> dependencies.Environment:
    options: dict[str, Any] = {"network_mode": "none", "cap_drop": ["ALL"], "labels": engine.labels, "working_dir": "/"}
    try:
        engine.client.images.get(str(spec.image))  # so that nothing is pulled
        container = engine.client.containers.create(
            str(spec.image), entrypoint=["python3", "-c", dependencies.SURVEY], **options
        )
        try:
            container.start()
            has_failed = bool(container.wait()["StatusCode"])
            output = container.logs(stdout=not has_failed, stderr=has_failed)
        finally:
            with suppress(*ENGINE_ERRORS):
                container.remove(force=True, v=True)
    except ENGINE_ERRORS as error:
        raise refusal(error, spec) from error
    return dependencies.Environment.read(f"the image {spec.image}", output.decode(errors="replace"))
