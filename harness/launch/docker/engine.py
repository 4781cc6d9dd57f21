"""The Docker engine, and the labels by which the harness knows its own containers and networks."""

import os
import secrets
import socket
from contextlib import suppress

import docker
import psutil
from docker.errors import DockerException

from harness.errors import Unverified

# The SDK lets the errors of `requests` through, which are OSErrors.
ENGINE_ERRORS = (DockerException, OSError)

_RUN, _MACHINE, _PID = (f"distributed-harness.{name}" for name in ("run", "machine", "pid"))


class Engine:
    def __init__(self) -> None:
        try:
            self.client = docker.from_env(timeout=120)
            self.rootless = any("rootless" in option for option in self.client.info().get("SecurityOptions") or ())
        except ENGINE_ERRORS as error:
            if "Permission denied" in str(error):
                remedy = "Join the group `docker` and log in again, or use a rootless engine."
                raise Unverified("no_engine", "you may not use the Docker engine's socket", remedy) from error
            where = (
                os.environ.get("DOCKER_HOST") or "the socket of the current Docker context (see `docker context ls`)"
            )
            remedy = "Start one, or point DOCKER_HOST at it. Without containers, leave out --launcher docker."
            raise Unverified("no_engine", f"no Docker engine answers at {where}", remedy) from error
        self.run = secrets.token_hex(4)
        self.labels = {_RUN: self.run, _MACHINE: _machine(), _PID: str(os.getpid())}

    def remove_own(self) -> None:
        self._remove(f"{_RUN}={self.run}", only_orphans=False)

    def remove_orphans(self) -> None:
        """What a killed harness left. Whether one lives can be told only on its own machine."""
        self._remove(f"{_MACHINE}={_machine()}", only_orphans=True)

    def _remove(self, label: str, only_orphans: bool) -> None:
        def chosen(labels: dict[str, str]) -> bool:
            return not (only_orphans and _is_alive(labels.get(_PID, "")))

        # Another run may be clearing the same orphans, and what stays is cleared by the next.
        api = self.client.api
        with suppress(*ENGINE_ERRORS):
            for container in api.containers(all=True, filters={"label": label}):
                if chosen(container["Labels"]):
                    with suppress(DockerException):
                        api.remove_container(container["Id"], v=True, force=True)
            for network in api.networks(filters={"label": label}):
                if chosen(network["Labels"]):
                    with suppress(DockerException):
                        api.remove_network(network["Id"])


def _machine() -> str:
    """Names the space in which process ids mean the same. Containers that share an engine each have their own."""
    try:
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return socket.gethostname()


def _is_alive(pid: str) -> bool:
    if not pid.isdigit():
        return True
    if not psutil.pid_exists(int(pid)):
        return False
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return True  # another user's, hidden from this one
