"""Two nodes on loopback, with the variables that srun sets."""

import json
import os
import socket
import subprocess
import sys

import pytest
from engine import wait_for
from training_script import script

from harness.errors import UsageError
from harness.launch.cluster import copies
from harness.launch.cluster.place import find_place

SRUN = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2", "SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0"}
SCENARIO = "workload: {script: train.py, steps: 4}\nchecks: [replicas]\nenv: {PYTHONHASHSEED: 0}\n"


@pytest.fixture
def start(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    started = []

    def start_node(node, scenario=SCENARIO, source=None, **variables):
        (folder := tmp_path / f"node {node}").mkdir()
        (folder / "s.yaml").write_text(scenario)
        (folder / "train.py").write_text(source or script())
        env = os.environ | SRUN | meeting | {"SLURM_NODEID": str(node)} | variables
        command = [sys.executable, "-m", "harness", "s.yaml", "--out", str(tmp_path / "out")]
        started.append(subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.DEVNULL))
        return started[-1]

    yield start_node
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def check(tmp_path):
    def read(node, name):
        summary = tmp_path / "out" / (f"node-{node}" if node else "") / "summary.json"
        return next(check for check in json.loads(summary.read_text())["jobs"][0]["checks"] if check["name"] == name)

    return read


def test_a_failure_is_every_node_s_exit_code(start, check):
    drifting = script(optimizer="optimizer = torch.optim.SGD(model.parameters(), lr=0.1 + rank)")
    nodes = [start(0, source=drifting), start(1, SCENARIO + "# a comment is no difference", drifting)]
    assert [node.wait() for node in nodes] == [1, 1]
    assert check(0, "replicas") == check(1, "replicas")
    assert check(1, "replicas")["findings"][0]["step"] == 1


@pytest.mark.parametrize(
    ("other", "named"),
    [({"scenario": SCENARIO + "seed: 1"}, "scenario"), ({"source": script(epochs=3)}, "script train.py")],
)
def test_nodes_that_differ_are_named_before_anything_runs(start, check, tmp_path, other, named):
    assert [node.wait() for node in [start(0), start(1, **other)]] == [3, 3]
    assert check(1, "replicas")["message"] == f"the {named} on node 1 differs from node 0's"
    assert not list(tmp_path.glob("out/**/*.log"))


def test_another_torch_is_named_with_both_versions():
    facts = {node: {"scenario": "a", "torch version": "2.9.1" if node == 2 else "2.13.0"} for node in range(3)}
    assert copies.differences(facts) == ["the torch version on node 2 differs from node 0's (2.9.1, not 2.13.0)"]


@pytest.mark.parametrize("present", [0, 1])
def test_a_node_that_never_joins_is_named(start, check, present):
    assert start(present, HARNESS_JOIN_SECONDS="1").wait() == 3
    assert check(present, "replicas")["message"].startswith(f"node {1 - present} did not join within 1 s")


def test_the_loss_of_node_0_fails_the_others(start, check, tmp_path):
    stalling = script(before=f"if step == 2: open({str(tmp_path / 'stalled')!r}, 'w'), time.sleep(600)")
    judge, other = start(0, source=stalling), start(1, source=stalling)
    wait_for((tmp_path / "stalled").exists)
    judge.kill()
    assert other.wait() == 1
    assert check(1, "liveness")["message"].startswith("node 0, which judges, was killed")


def test_node_0_is_the_first_of_slurm_s_list():
    place = find_place(SRUN | {"SLURM_STEP_NODELIST": "gpu[03-05,09],cpu1", "SLURM_NODEID": "1"})
    assert (place.address, place.node, place.nodes) == ("gpu03", 1, 2)


@pytest.mark.parametrize(
    ("variables", "remedy"),
    [
        (SRUN | {"SLURM_STEP_NUM_TASKS": "8"}, "--ntasks-per-node=1"),
        ({"TORCHELASTIC_RUN_ID": "a", "GROUP_WORLD_SIZE": "2", "WORLD_SIZE": "8"}, "--nproc-per-node 1"),
    ],
)
def test_several_harnesses_on_a_node_are_refused(variables, remedy):
    with pytest.raises(UsageError, match=remedy):
        find_place(variables)
