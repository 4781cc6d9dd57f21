"""`harness.run`."""

import json
import re
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

import harness as package

MANUAL = (Path(__file__).parents[2] / "docs" / "pytest.md").read_text(encoding="utf-8")
SHORT = {"checks": ["replicas"], "workload": {"steps": 2}}


@pytest.fixture(autouse=True)
def warm(harness, launcher, monkeypatch):
    monkeypatch.setattr("harness.api.open_launcher", lambda name: nullcontext(launcher))


def test_the_manuals_example(capsys):
    names = {}
    exec(re.findall(r"```python\n(import harness\n.*?)```", MANUAL, re.DOTALL)[0], names)
    results = names["results"]
    assert (results.status, results.exit_code, results.folder) == ("pass", 0, Path("results/latest").resolve())
    assert isinstance(results, package.Results)
    assert isinstance(results.summary, package.Summary)
    assert [(verdict.rank, type(verdict)) for verdict in results.ranks("scenario-2")] == [
        (0, package.RankVerdict),
        (1, package.RankVerdict),
    ]
    assert capsys.readouterr().out.startswith("scenario-2 ")
    with pytest.raises(KeyError, match="scenario-2 and scenario-3"):
        results.job()


def test_a_failure_is_a_false_result_that_explains_itself():
    Path("s.yaml").write_text("seed: [1, 2]\nworkload: {steps: 2}")
    overrides = {"world_size": 3, "faults": [{"kind": "bitflip", "rank": 2, "step": 2}]}
    results = package.run(Path("s.yaml"), overrides=overrides, jobs="s-2", checks="replicas", out="out")
    assert not results
    finding = results.job().check("replicas").findings[0]
    assert isinstance(finding, package.Finding)
    assert (results.exit_code, finding.rank, finding.step) == (1, 2, 2)
    assert f"FAIL replicas in s-2: {finding.message}" in repr(results)
    assert json.loads(Path("out/summary.json").read_text())["exit_code"] == 1


def test_unverified_is_false():
    results = package.run(SHORT | {"backend": "nccl", "world_size": 48})
    assert (bool(results), results.status) == (False, "unverified")


@pytest.mark.parametrize(
    ("scenario", "keywords", "message"),
    [
        ({"worldsize": 2}, {}, "did you mean 'world_size'"),
        ([], {}, "no scenario was given"),
        (SHORT, {"overrides": ["seed=1"]}, "must be a dict"),
        (SHORT, {"overrides": {"seed": object()}}, r"overrides\['seed'\]: a scenario holds only text"),
        (SHORT, {"checks": ["pariti"]}, "did you mean 'parity'"),
    ],
)
def test_wrong_input_raises_before_anything_runs(scenario, keywords, message):
    with pytest.raises(package.UsageError, match=message):
        package.run(scenario, **keywords)
    assert not Path("results").exists()


def test_every_public_name_resolves_and_is_in_the_manual():
    for name in package.__all__:
        assert getattr(package, name)
        assert re.search(rf"`(harness\.)?{name}\b", MANUAL)


# Like a notebook: no main module to import again, a running event loop, torch's threads, and a process group.
HOST = """
import asyncio, os, signal, psutil, torch, torch.distributed as dist
import harness

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it for a job in the background
torch.ones(256, 256, requires_grad=True).mm(torch.ones(256, 256)).sum().backward()
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if psutil.MACOS else "lo"
os.environ["HOST_PID"] = str(os.getpid())
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
before = torch.get_rng_state().tolist(), dict(os.environ), signal.getsignal(signal.SIGTERM)
scenario = {"checks": ["replicas"], "workload": {"steps": 2}}

async def cell():
    other = asyncio.get_running_loop().run_in_executor(None, lambda: harness.run(scenario))
    try:
        harness.run([scenario, {"name": "stuck", "workload": "stuck.py", "world_size": 1}], out="interrupted")
    except KeyboardInterrupt:
        print("interrupted")
    print((await other).status)

asyncio.new_event_loop().run_until_complete(cell())
assert before == (torch.get_rng_state().tolist(), dict(os.environ), signal.getsignal(signal.SIGTERM))
assert dist.get_world_size() == 1
print(psutil.Process().children(recursive=True))
"""
# Ctrl-C for the process that called `harness.run`.
STUCK = "import os, signal, time; os.kill(int(os.environ['HOST_PID']), signal.SIGINT); time.sleep(600)"


@pytest.mark.slow
def test_from_a_thread_and_through_ctrl_c_in_a_process_that_uses_torch():
    Path("stuck.py").write_text(STUCK)
    done = subprocess.run([sys.executable, "-c", HOST], capture_output=True, text=True, timeout=300)
    assert done.stdout.splitlines()[-3:] == ["interrupted", "pass", "[]"], done.stderr
    summary = json.loads(Path("interrupted/summary.json").read_text())
    assert (summary["exit_code"], [job["status"] for job in summary["jobs"]]) == (130, ["pass", "unverified"])
