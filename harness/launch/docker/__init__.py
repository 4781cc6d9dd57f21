"""A container for each node. The judge stays outside, so that it outlives any of them."""

from harness.launch.docker.launcher import DockerLauncher

__all__ = ["DockerLauncher"]
