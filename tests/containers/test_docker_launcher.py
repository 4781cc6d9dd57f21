"""`--launcher docker`, on a real engine."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import yaml
from engine import ROOT, made_by, wait_for

from harness.checks.catalog import CHECKS
from harness.launch import open_launcher
from harness.launch.docker.container_spec import ContainerSpec
from harness.progress import Progress
from harness.results.folder import ResultsFolder
from harness.runner import run_jobs
from harness.scenario import load_jobs

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples" / "containers"
TWO_BY_TWO = {"world_size": 4, "nodes": 2}
ENDLESS = {**TWO_BY_TWO, "workload": {"name": "mlp", "steps": 100_000}, "checks": ["replicas"]}

# Trains until the test asks one rank, through the mounted folder, to take more memory than its node may have.
HOG = """
    import os, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    while True:
        if os.path.exists(os.path.join(os.environ["ORDERS"], f"hog-{dist.get_rank()}")):
            hoard = b"x" * (2 << 30)
        optimizer.zero_grad()
        model(torch.randn(2, 4)).sum().backward()
        optimizer.step()
"""


class AtStep(Progress):
    def __init__(self, step, action):
        self._step, self._action = step, action

    def stepped(self, step, seconds_left):
        if step == self._step and self._action:
            action, self._action = self._action, None
            action()


@pytest.fixture
def write(tmp_path, monkeypatch):
    """write(scenario, train="source") puts them in a new working folder, and returns the scenario's path."""
    folder = tmp_path / "my projekt é"
    folder.mkdir()
    monkeypatch.chdir(folder)

    def write_files(scenario, **scripts):
        for name, source in scripts.items():
            (folder / f"{name}.py").write_text(textwrap.dedent(source))
        (folder / "test.yaml").write_text(yaml.safe_dump(scenario))
        return folder / "test.yaml"

    return write_files


@pytest.fixture
def in_docker(client, image, tmp_path):
    """Runs a scenario file, and sees to it that every rank has a verdict and that nothing is left."""

    def run_file(path, *overrides, progress=None):
        jobs = load_jobs([path], CHECKS, overrides=overrides)
        with open_launcher("docker") as launcher:
            summary, out = run_jobs(jobs, out=tmp_path / "out", launcher=launcher, progress=progress)
        assert made_by(client, os.getpid()) == ([], [])
        for job in summary.jobs:
            assert [verdict.rank for verdict in ResultsFolder(out).read_job(job.name)] == list(range(job.world_size))
        return summary

    return run_file


def lost_node(summary):
    check = summary.jobs[0].check("liveness")
    assert (summary.exit_code, check.status, check.reason) == (1, "fail", "node_lost"), check.message
    (finding,) = check.findings
    return finding


def test_two_containers_of_two_ranks_pass(in_docker, client, tmp_path):
    seen = []
    look = AtStep(1, lambda: seen.extend(made_by(client, os.getpid())))
    summary = in_docker(EXAMPLES / "two-nodes.yaml", progress=look)

    (job,) = summary.jobs
    assert {check.name: check.status for check in job.checks} == dict.fromkeys(
        ["liveness", "all_reduce", "parity", "throughput"], "pass"
    )
    places = [
        (rank.environment["host"], *map(rank.environment["variables"].get, ["RANK", "LOCAL_RANK", "GROUP_RANK"]))
        for rank in ResultsFolder(tmp_path / "out").read_job(job.name)
    ]
    assert places == [(f"node-{rank // 2}", str(rank), str(rank % 2), str(rank // 2)) for rank in range(4)]

    containers, (network,) = seen
    assert network.attrs["Internal"]
    assert len(containers) == 2
    for container in containers:
        settings = container.attrs["HostConfig"]
        assert (settings["Privileged"], settings["CapDrop"], settings["Init"]) == (False, ["ALL"], True)
        assert settings["ShmSize"] >= 1 << 30
        assert all(
            not mount["RW"] and Path(mount["Source"]).is_relative_to(ROOT) for mount in container.attrs["Mounts"]
        )


def test_a_script_that_shards_by_local_rank_fails_across_containers(in_docker, write):
    script = (ROOT / "tests" / "zoo" / "shard_by_local_rank.py").read_text()
    workload = {"script": "train.py", "steps": 3}
    path = write({"world_size": 2, "nodes": 2, "workload": workload, "checks": ["data"]}, train=script)
    summary = in_docker(path)
    assert (summary.exit_code, summary.jobs[0].check("data").status) == (1, "fail")


@pytest.mark.parametrize(
    ("node", "blow", "fate"),
    [
        *[(node, "kill", "was killed") for node in (0, 1)],
        *[(node, "disconnect", "was cut off from the network") for node in (0, 1)],
        (1, "pause", "was paused"),
    ],
)
def test_a_node_lost_from_outside_is_named(in_docker, client, write, node, blow, fate):
    def strike():
        containers, (network,) = made_by(client, os.getpid())
        network.disconnect(containers[node]) if blow == "disconnect" else getattr(containers[node], blow)()

    finding = lost_node(in_docker(write(ENDLESS), progress=AtStep(3, strike)))
    assert finding.ranks == [2 * node, 2 * node + 1]
    assert f"node {node}, with ranks {2 * node} and {2 * node + 1}, {fate}" in finding.message


@pytest.mark.parametrize("node", [0, 1])
def test_a_node_that_runs_out_of_memory_is_named(in_docker, client, write, node):
    def strike():
        made_by(client, os.getpid())[0][node].update(mem_limit="1g", memswap_limit="1g")
        Path(f"orders/hog-{2 * node + 1}").touch()

    variables = {"ORDERS": "orders", "PYTHONHASHSEED": "0"}
    keys = {"workload": {"script": "train.py", "steps": 100_000}, "env": variables, "allow_write": "orders"}
    path = write(ENDLESS | keys, train=HOG)
    finding = lost_node(in_docker(path, progress=AtStep(3, strike)))
    assert finding.ranks == [2 * node, 2 * node + 1]
    assert finding.message.endswith(f"ran out of memory, and the kernel killed rank {2 * node + 1}")


def test_an_injected_stop_rings_the_alarm_and_spoils_one_run_only(in_docker):
    checks = "checks=[replicas, {all_reduce: {ops: sum, dtypes: float32}}]"
    summary = in_docker(EXAMPLES / "lose-a-node.yaml", checks)
    (job,) = summary.jobs
    assert summary.exit_code == 0, job
    assert job.check("liveness").message == "after step 2, node 1, with ranks 2 and 3, was killed"
    assert job.check("all_reduce").status == "pass"
    assert job.faults == [{"kind": "stop_node", "node": 1, "step": 3}]


def test_an_injected_partition_is_noticed(in_docker, write):
    path = write({**ENDLESS, "faults": [{"kind": "partition", "node": 0, "step": 2}]})
    assert lost_node(in_docker(path)).message.endswith("node 0, with ranks 0 and 1, was cut off from the network")


def test_each_image_of_a_list_is_judged_by_itself(in_docker, image, write):
    base = os.environ.get("BASE_IMAGE", "python:3.11-slim-bookworm")
    checks = [{"all_reduce": {"ops": "sum", "dtypes": "float32"}}]
    summary = in_docker(write({"image": ["harness-test/absent:1", base, image], "checks": checks}))
    absent, unfit, fit = (job.check("all_reduce") for job in summary.jobs)
    assert summary.exit_code == 3
    assert (absent.reason, unfit.reason, fit.status) == ("no_image", "unfit_image", "pass")
    assert "docker pull harness-test/absent:1" in absent.findings[0].hint
    assert "No module named" in unfit.message
    assert f"--build-arg BASE_IMAGE={base}" in unfit.findings[0].hint


def test_nccl_without_a_gpu_runtime_is_unverified(in_docker, client, image, write):
    if "nvidia" in client.info()["Runtimes"]:
        pytest.skip("this engine has a GPU runtime")
    summary = in_docker(write({**TWO_BY_TWO, "image": image, "backend": "nccl", "checks": ["all_reduce"]}))
    check = summary.jobs[0].check("all_reduce")
    assert (summary.exit_code, check.reason) == (3, "no_gpu_runtime")
    assert "NVIDIA Container Toolkit" in check.findings[0].hint


def test_no_engine_is_unverified(write, tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent.sock")
    with open_launcher("docker") as launcher:
        summary, _ = run_jobs(load_jobs([write(ENDLESS)], CHECKS), out=tmp_path / "out", launcher=launcher)
    check = summary.jobs[0].check("replicas")
    assert (summary.exit_code, check.reason) == (3, "no_engine")
    assert "absent.sock" in check.message


@pytest.mark.parametrize(("visible", "expected"), [(None, [["0", "1"], ["2", "3"]]), ("7,5,3", [["7", "5"], ["3"]])])
def test_nodes_ask_for_gpus_of_their_own(write, monkeypatch, visible, expected):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    (layout,) = ContainerSpec.of(*load_jobs([write({**ENDLESS, "backend": "nccl"})], CHECKS)).choices()
    requests = [layout.container_options(node, rootless=False)["device_requests"] for node in (0, 1)]
    assert [request.device_ids for (request,) in requests] == expected


def test_signals_leave_nothing_and_a_later_run_clears_only_the_dead(client, image, write):
    path = write(ENDLESS)
    started = []

    def states(process):
        return [container.status for container in made_by(client, process.pid)[0]]

    def start(out):
        command = [sys.executable, "-m", "harness", "run", str(path), "--launcher", "docker", "--out", out]
        started.append(process := subprocess.Popen(command, stdout=subprocess.DEVNULL))
        wait_for(lambda: states(process) == ["running"] * 2)
        return process

    try:
        live, killed = start("live"), start("killed")
        killed.kill()
        killed.wait()
        wait_for(lambda: "running" not in states(killed))  # they end by themselves
        later = start("later")
        assert made_by(client, killed.pid) == ([], [])
        assert states(live) == ["running"] * 2

        for process, out, number in ((live, "live", signal.SIGTERM), (later, "later", signal.SIGINT)):
            process.send_signal(number)
            assert process.wait() == json.loads(Path(out, "summary.json").read_text())["exit_code"] == 128 + number
            assert made_by(client, process.pid) == ([], [])
    finally:
        for process in started:
            process.terminate()
            process.wait()
