"""One job on two nodes, each with a monitor of its own: as two launchers on this machine, and as two containers."""

import socket
import sys

import pytest
from engine import wait_for
from live_jobs import line_of

from harness.results.folder import ResultsFolder

pytestmark = pytest.mark.slow

ABORT = ("--timeout", "4s", "--on-hang", "abort")
# The nodes meet within a few seconds, and the faults come after that.
JOB = ("job.py", "--pause", "0.05", "--steps", "220")


def launch(node, address, port):
    nodes = ["--nnodes=2", f"--node-rank={node}", f"--nproc-per-node={2 - node}"]
    return ["-m", "torch.distributed.run", *nodes, f"--master-addr={address}", f"--master-port={port}"]


@pytest.fixture
def two_nodes(jobs):
    def start(*arguments):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        return [
            jobs.monitor(
                *arguments,
                options=ABORT,
                launcher=[sys.executable, *launch(node, "127.0.0.1", port)],
                HARNESS_HOST=f"node{node}",
            )
            for node in (0, 1)
        ]

    return start


def test_a_hang_on_the_second_node_is_named_by_the_first_and_both_end(two_nodes):
    first, second = two_nodes(*JOB, "--fault", "stuck=20")
    finding = first.findings()["timeout"]
    assert (finding.rank, finding.host, finding.location) == (2, "node1", line_of("stuck"))
    assert (first.code, second.code, second.check("liveness").reason) == (1, 1, "judged_elsewhere")


@pytest.mark.nightly
def test_a_job_is_not_ended_for_a_rank_whose_monitor_was_killed(two_nodes):
    first, second = two_nodes(*JOB, "--fault", "stuck=200")
    first.until(lambda: (first.folder / "step-0").exists() and int((first.folder / "step-0").read_text() or 0) > 100)
    for process in second.family():
        if process.cmdline() == second.process.cmdline():
            process.kill()
    first.until_told("[liveness:no_progress]")
    assert "rank 2 could not be watched" in first.err
    assert "ending the job" not in first.err


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("fault", "codes"),
    [
        ("stuck=150", {"timeout"}),
        ("skips_collective=150", {"collective_mismatch", "deadlock"}),
        ("slow=150", {"straggler"}),
        ("drift=150", {"replicas_differ"}),
        ("nan=150", {"gradient_not_finite"}),
        ("long_save=150", set()),
    ],
)
def test_across_two_containers(client, image, network, jobs, fault, codes):
    containers = [
        client.containers.run(
            image,
            [
                "monitor",
                "--out",
                f"out{node}",
                *ABORT,
                "--",
                "python3",
                *launch(node, "node0", 29500),
                *JOB,
                "--fault",
                fault,
            ],
            hostname=f"node{node}",
            network=network.name,
            networking_config={network.name: client.api.create_endpoint_config(aliases=[f"node{node}"])},
            environment={"OMP_NUM_THREADS": "1"},
            volumes={str(jobs.folder): {"bind": "/work"}},
            detach=True,
        )
        for node in (0, 1)
    ]
    wait_for(lambda: all(client.containers.get(one.id).status == "exited" for one in containers))
    logs = "".join(one.logs().decode() for one in containers)
    (job,) = ResultsFolder(jobs.folder / "out0").read_summary().jobs
    findings = [finding for check in job.checks for finding in check.findings]
    assert [(one.code in codes, one.rank, one.host) for one in findings] == [(True, 2, "node1")] * bool(codes), logs
    assert (job.nodes, job.status) == (2, "fail" if codes else "pass"), logs
