import json
import re
from dataclasses import replace

import pytest

from harness.doctor import diagnose
from harness.doctor.facts import MachineFacts, ProbeResult, run_probe

CPU = {"version": "2.13.0+cpu", "nccl": False, "gloo_sums": [3, 3], "gpus": [], "gpu_sums": []}
CUDA = CPU | {"version": "2.13.0", "cuda": "12.8", "nccl": True}
TWO_GPUS = CUDA | {"gpus": ["H100", "H100"], "gpu_sums": [3, 3]}
HEALTHY = MachineFacts(
    ProbeResult(CPU), ProbeResult({"version": "27", "runtimes": []}), 0, None, 1 << 30, 4096, "/tmp", 1 << 30
)


@pytest.fixture
def no_engine(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")


def test_this_machine(harness, no_engine):
    ended = harness("doctor")
    states = dict(reversed(line) for line in re.findall(r"^(ok|absent|PROBLEM) +(.+?)  ", ended.out, re.MULTILINE))
    assert list(states) == ["torch", "gloo", "GPUs", "nccl", "shared memory", "open files", "scratch space", "Docker"]
    assert (states["torch"], states["gloo"], states["Docker"]) == ("ok", "ok", "absent")
    assert ended.code == ("PROBLEM" in states.values())


def test_a_torch_that_does_not_import(harness, no_engine, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ImportError('libcudart.so.12: cannot open shared object file')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    ended = harness("doctor")
    assert ended.code == 1
    assert "`import torch` fails: ImportError: libcudart.so.12" in ended.out
    assert "pip install --force-reinstall torch" in ended.out


def test_json_has_the_same_diagnoses_and_exit_code(harness, no_engine, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ImportError('broken')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    ended = harness("doctor --json")
    report = json.loads(ended.out)
    assert (ended.code, report["ok"]) == (1, False)
    assert [report["diagnoses"][0][key] for key in ("subject", "state")] == ["torch", "problem"]


def test_a_torch_that_kills_its_process(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("import os; os.kill(os.getpid(), 9)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert run_probe("torch").failure.startswith("the test's process was ended by a signal (Killed")


@pytest.mark.parametrize(
    ("change", "subject", "remedy"),
    [
        ({"torch": ProbeResult(CPU | {"version": "2.8.1"})}, "torch", "torch>=2.9"),
        ({"torch": ProbeResult(CPU | {"gloo_sums": [3, 4]})}, "gloo", "official build"),
        ({"nvidia_devices": 2}, "GPUs", "CUDA build"),
        ({"torch": ProbeResult(CUDA), "nvidia_devices": 2, "visible_devices": "7"}, "GPUs", "unset that variable"),
        ({"torch": ProbeResult(TWO_GPUS | {"gpu_sums": [3, 0]})}, "GPUs", "faulty GPU"),
        ({"torch": ProbeResult(TWO_GPUS | {"nccl": False})}, "nccl", "official CUDA build"),
        ({"shared_memory": 64 << 20}, "shared memory", "--shm-size"),
        ({"open_files": 100}, "open files", "ulimit -n"),
        ({"scratch": None}, "scratch space", "TMPDIR"),
        ({"docker": ProbeResult(failure="the test did not finish in 30 s")}, "Docker", "docker info"),
    ],
)
def test_each_problem_has_its_remedy(change, subject, remedy):
    (problem,) = [found for found in diagnose(replace(HEALTHY, **change)) if found.state == "PROBLEM"]
    assert problem.subject == subject
    assert remedy in problem.remedy


def test_working_gpus_are_listed():
    found = {
        found.subject: found for found in diagnose(replace(HEALTHY, torch=ProbeResult(TWO_GPUS), nvidia_devices=2))
    }
    assert (found["GPUs"].text, found["nccl"].state) == ("2 x H100", "ok")
