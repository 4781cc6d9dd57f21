"""The Docker engine and the project's image, for the tests that need them."""

import os
import secrets
import subprocess
import time
from contextlib import closing, suppress
from pathlib import Path

import docker
import pytest
from docker.errors import DockerException, ImageNotFound

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="session")
def client():
    try:
        opened = docker.from_env(timeout=300)
    except DockerException:
        pytest.skip("no Docker engine answers")
    with closing(opened):
        yield opened


@pytest.fixture(scope="session")
def image(client):
    """Built from this checkout, as a user builds it. The tests pull nothing."""
    base = os.environ.get("BASE_IMAGE", "python:3.11-slim-bookworm")
    try:
        client.images.get(base)
    except ImageNotFound:
        pytest.skip(f"the engine has no image {base}: pull it, or name another in BASE_IMAGE")
    if subprocess.run(["docker", "compose", "version"], capture_output=True).returncode:
        pytest.skip("Docker has no Compose plugin")
    built = subprocess.run(["docker", "compose", "build", "harness"], cwd=ROOT, capture_output=True, text=True)
    assert built.returncode == 0, built.stdout + built.stderr
    return "distributed-harness:cpu"


@pytest.fixture
def network(client):
    """An internal network. The containers that a test creates on it go with it."""
    created = client.networks.create(f"harness-test-{secrets.token_hex(4)}", internal=True)
    yield created
    for container in client.containers.list(all=True, filters={"network": created.name}, ignore_removed=True):
        with suppress(DockerException):
            container.remove(force=True)
    created.remove()


def made_by(client, pid):
    """The containers and the networks of the harness with this process id."""
    mine = {"label": f"distributed-harness.pid={pid}"}
    containers = client.containers.list(all=True, filters=mine, ignore_removed=True)
    return sorted(containers, key=lambda container: container.name), client.networks.list(filters=mine)


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
