"""The sbatch example on a real Slurm: two slurmd nodes in one container. Its image needs Debian's packages."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from engine import ROOT

pytestmark = pytest.mark.slow

IMAGE = "distributed-harness:slurm-test"


def test_the_sbatch_example(client, image, network, tmp_path):
    options = ["--build-arg", f"BASE_IMAGE={image}", "--network", os.environ.get("BUILD_NETWORK", "default")]
    subprocess.run(["docker", "build", *options, "--tag", IMAGE, Path(__file__).parent / "slurm"], check=True)
    shutil.copytree(ROOT / "examples" / "cluster", tmp_path, dirs_exist_ok=True)
    container = client.containers.run(
        IMAGE,
        ["sbatch", "--wait", "harness.sbatch", "cluster.yaml"],
        network=network.name,
        environment={"MASTER_ADDR": "127.0.0.1"},  # the nodes' names are Slurm's own, and no host's
        volumes={str(tmp_path): {"bind": "/work"}},
        init=True,
        detach=True,
    )
    code = container.wait(timeout=600)["StatusCode"]
    assert code == 0, container.logs().decode() + "".join(path.read_text() for path in tmp_path.glob("*.out"))
    results = tmp_path / "results" / "slurm-1"
    (job,) = json.loads((results / "summary.json").read_text())["jobs"]
    assert (job["nodes"], {check["status"] for check in job["checks"]}) == (2, {"pass"})
    assert sorted(path.name for path in results.glob("node-1/cluster/rank-*.json")) == ["rank-2.json", "rank-3.json"]
