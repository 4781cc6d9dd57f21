"""The job's weights, output, signals and exit code are its own, whatever happens to the monitor."""

import os
import signal
import sys

import psutil
import pytest
import torch
from engine import wait_for
from live_jobs import PYTHON

from harness.cli import main

COUNTS_SIGNALS = """
import pathlib, signal, sys, time
got = []
signal.signal(signal.SIGUSR1, lambda *_: (got.append(1), pathlib.Path(f"got-{len(got)}").touch()))
signal.signal(signal.SIGTERM, lambda *_: sys.exit(40 + len(got)))
pathlib.Path("ready").touch()
while True:
    time.sleep(0.01)
"""


def finals(folder):
    saved = [torch.load(folder / f"final-{rank}.pt") for rank in range(3)]
    for rank in range(3):
        (folder / f"final-{rank}.pt").unlink()
    return [[one.numpy().tobytes() for one in (*weights.values(), *rest)] for weights, *rest in saved]


def watcher_of(job):
    (watcher,) = (one for one in job.process.children() if one.cmdline() == job.process.cmdline())
    return watcher


def test_weights_and_output_are_the_same_with_and_without_it(jobs):
    alone = jobs.start(PYTHON)
    assert alone.code == 0, alone
    expected = finals(jobs.folder)
    watched = jobs.monitor()
    assert (watched.code, watched.summary.status, watched.findings()) == (0, "pass", {}), watched
    assert finals(jobs.folder) == expected
    assert sorted(watched.out.splitlines()) == sorted(alone.out.splitlines())


def test_each_signal_reaches_the_command_once(jobs):
    job = jobs.monitor("-c", COUNTS_SIGNALS, launcher=[sys.executable]).until_file("ready").until_told("watching")
    job.process.send_signal(signal.SIGUSR1)
    job.until_file("got-1")
    os.killpg(job.process.pid, signal.SIGUSR1)
    job.until_file("got-2")
    job.process.terminate()
    assert job.code == 42
    assert (job.summary.status, job.check("liveness").reason) == ("unverified", "not_watched")


def test_a_launch_script_needs_no_first_line(jobs):
    (jobs.folder / "launch.sh").write_text('exit "$1"')
    (jobs.folder / "launch.sh").chmod(0o755)
    assert jobs.monitor("7", launcher=["./launch.sh"]).code == 7


def test_the_job_keeps_its_own_sitecustomize_and_its_own_module_named_harness(jobs):
    (jobs.folder / "lib").mkdir()
    (jobs.folder / "lib" / "sitecustomize.py").write_text("mine = 1")
    (jobs.folder / "own").mkdir()
    (jobs.folder / "own" / "harness.py").write_text("mine = 2")
    (jobs.folder / "own" / "train.py").write_text(
        "import sys, torch, harness, sitecustomize\n"
        "print(sitecustomize.mine, harness.mine, '_harness_monitor' in sys.modules, 'pydantic' in sys.modules)"
    )
    path = os.pathsep.join(filter(None, ["lib", os.environ.get("PYTHONPATH")]))
    job = jobs.monitor("own/train.py", launcher=[sys.executable], PYTHONPATH=path)
    assert (job.code, job.out) == (0, "1 2 True False\n"), job


@pytest.mark.slow
@pytest.mark.parametrize("victims", ["both", "watcher", "stopped watcher"])
def test_training_goes_on_when_the_monitor_is_killed(jobs, victims):
    job = jobs.monitor("--until", "enough").until_file("step-0")
    watcher = watcher_of(job)
    watcher.suspend() if victims == "stopped watcher" else watcher.kill()
    if victims == "both":
        job.process.kill()

    def step():
        return int((jobs.folder / "step-0").read_text() or 0)

    later = step() + 300
    wait_for(lambda: step() > later)
    (jobs.folder / "enough").touch()
    wait_for(lambda: job.out.count("is done") == 3)
    if victims == "stopped watcher":
        watcher.resume()
    assert job.code == (-signal.SIGKILL if victims == "both" else 0)
    assert (job.results / "harness-unfinished.txt").exists() == (victims != "stopped watcher")


FULL_DISK = """
import errno, pathlib
def full(*_): raise OSError(errno.ENOSPC, "No space left on device")
pathlib.Path.write_bytes = full
"""


@pytest.mark.slow
def test_training_goes_on_with_a_full_disk_a_broken_hook_and_a_failing_command(jobs):
    faults = ("--fault", "drift=5", "--fault", "breaks_hook=25")
    job = jobs.monitor(*faults, options=("--on-finding", "exit 7"), first=FULL_DISK)
    assert (job.code, job.out.count("is done")) == (0, 3), job
    for told in ("No space left", "[replicas:replicas_differ]", "command exited with 7", "hooks on rank 2 failed"):
        assert told in job.err
    assert "UNVERIFIED finite" in job.err


@pytest.mark.slow
@pytest.mark.nightly
def test_stopping_the_job_is_no_finding_and_no_pass(jobs):
    job = jobs.monitor("--until", "enough").until_file("step-0")
    os.killpg(job.process.pid, signal.SIGTERM)
    assert (job.code, job.findings(), job.check("liveness").reason) == (143, {}, "interrupted"), job


@pytest.mark.slow
@pytest.mark.nightly
def test_a_job_on_one_node_listens_only_on_loopback(jobs):
    job = jobs.monitor("--until", "enough", "--pause", "0.02").until_file("step-0")
    job.until(lambda: int((jobs.folder / "step-0").read_text() or 0) > 150)
    sockets = watcher_of(job).net_connections("tcp")
    assert [one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN] == ["127.0.0.1"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("monitor -- no-such-launcher", "cannot run 'no-such-launcher': No such file"),
        ("monitor --timeout soon -- true", "--timeout must be a time of at least 2s"),
        ("monitor --metrics host:http -- true", "--metrics must be a port"),
        ("monitor --flops-per-step -1 -- true", "must be a positive number"),
        ("diagnose 4999999", "there is no process 4999999"),
    ],
)
def test_bad_input_names_its_cause(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


# Its second rank never calls, as when that cannot be watched.
HALF_SEEN = """
import os, time, torch, torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
while not os.path.exists("seen"):
    time.sleep(0.01)
torch.optim.SGD([torch.nn.Parameter(torch.ones(1))]).step()
time.sleep(600)
"""


@pytest.mark.slow
@pytest.mark.nightly
def test_a_job_without_an_address_is_awaited_on_loopback_and_not_for_ever(jobs):
    impatient = "from harness.live import watcher; watcher._LISTENING_SECONDS = 0"
    job = jobs.monitor(
        "-c", HALF_SEEN, launcher=[sys.executable], options=("--metrics", "off"), first=impatient, MASTER_ADDR=""
    )
    watcher = watcher_of(job.until_told("watching"))

    def addresses():
        return [one.laddr.ip for one in watcher.net_connections("tcp") if one.status == psutil.CONN_LISTEN]

    job.until(addresses)
    assert addresses() == ["127.0.0.1"]
    (jobs.folder / "seen").touch()
    job.until(lambda: not addresses())


# The first job to take a step is the watched one. It then idles until the second has ended.
TWO_JOBS = """
import os, time, torch
optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])
if second := os.fork():
    optimizer.step()
    open("first", "w").close()
    os.waitpid(second, 0)
else:
    while not os.path.exists("first"):
        time.sleep(0.05)
    time.sleep(0.5)
    while not os.path.exists("enough"):
        optimizer.step()
        time.sleep(0.2)
"""


@pytest.mark.slow
@pytest.mark.nightly
def test_a_second_job_that_is_not_watched_is_neither_ended_nor_passed(jobs):
    options = ("--timeout", "2s", "--on-hang", "abort")
    job = jobs.monitor("-c", TWO_JOBS, launcher=[sys.executable], options=options).until_told("[liveness:timeout]")
    assert "a second job" in job.err
    (jobs.folder / "enough").touch()
    assert job.code == 0, job
    assert "pass" not in [check.status for check in job.summary.jobs[-1].checks], job
