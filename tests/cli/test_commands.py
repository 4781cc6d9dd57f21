"""The commands that start no rank."""

import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

MATRIX = "world_size: [2, 3]\nbackend: [gloo, nccl]\nchecks: [replicas]\n"


@pytest.fixture(autouse=True)
def scenario(harness):
    Path("s.yaml").write_text(MATRIX)


def test_list(harness):
    ended = harness("list s.yaml --set world_size=4")
    assert ended.code == 0
    assert [line.split() for line in ended.out.splitlines()[1:]] == [
        [f"s-{backend}", "4", backend, "mlp", "ddp", "32-true", "liveness,", "replicas"] for backend in ("gloo", "nccl")
    ]


def test_list_aligns_wide_characters_and_keeps_a_job_on_one_line(harness, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    Path("[red]a.py").touch()
    Path("s.yaml").write_text("name: 訓練\nworkload: '[red]a.py'\nchecks: replicas", encoding="utf-8")
    assert harness("list s.yaml").out.splitlines() == [
        "JOB   RANKS  BACKEND  WORKLOAD   CHECKS",
        "訓練  2      gloo     [red]a.py  liveness, replicas",
    ]


def test_list_json_is_a_github_matrix_on_one_line(harness):
    (line,) = harness("list . --json --backend NCCL").out.splitlines()
    assert json.loads(line) == {
        "include": [{"scenario": "s.yaml", "job": f"s-{size}-nccl", "backend": "nccl"} for size in (2, 3)]
    }


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("list s.yaml --json --backend auto", "no job uses auto, so the matrix is empty"),
        pytest.param(f"list s.yaml --json --set 'seed={list(range(65))}'", "260 jobs are past GitHub's", id="256"),
        ("s.yaml --job s-4-gloo", "there is no job 's-4-gloo'; did you mean"),
        ("--out o s.yaml --set backend=mpi", "--set backend: this must be 'gloo', 'nccl' or 'auto'"),
        ("s.yml", "did you mean 's.yaml'?"),
        ("run s.yaml --checks replica", "did you mean 'replicas'?"),
        ("run s.yaml --checks ,", "--checks: expected names"),
        ("run s.yaml --baseline nowhere", "--baseline: "),
        ("run s.yaml --launcher ssh", "--launcher"),
        ("run", "Missing argument"),
        ("lst s.yaml", "No such command"),
        ("train.py", "to check it, use: harness check train.py"),
        ("check trian.py", "did you mean 'train.py'?"),
        ("check nowhere.py", "error: there is no script 'nowhere.py'"),
        ("check s.yaml", "run a scenario with `harness run`"),
        ("check torchrun --nproc-per-node 2 train.py", "name the script alone, without torchrun"),
        ("check --world-size 0 train.py", "error: --world-size: this must be at least 1"),
        ("check --timeout soon train.py", "error: --timeout: this must be a time"),
        ("check --steps 0 train.py", "error: --steps: this must be at least 1"),
        ("check --duration long train.py", "error: --duration: this must be a time"),
        ("run s.yaml --duration long", "error: --duration: this must be a time"),
        ("run s.yaml --cuda-on-cpu on", "error: --cuda-on-cpu: "),
        ("check --global-batch 3 train.py", "global_batch 3 does not divide among 2"),
        ("check train.py {per_rank_batch}", "give --global-batch"),
        ("check --set precision=16 train.py", "this key applies only to built-in workloads"),
        ("init nowhere.py", "there is no script nowhere.py"),
        ("init --out s.yaml", "s.yaml exists, and is left as it is"),
        ("init --out no/s.yaml", "cannot create no/s.yaml"),
    ],
)
def test_a_wrong_command_is_exit_2_and_changes_nothing(harness, line, message):
    ended = harness(line)
    assert (ended.code, ended.out) == (2, "")
    assert message in ended.err
    assert "Traceback" not in ended.err
    assert sorted(os.listdir()) == ["s.yaml", "train.py"]
    assert Path("s.yaml").read_text() == MATRIX


def test_one_wrong_scenario_stops_all_of_them(harness):
    Path("t.yaml").write_text("sed: 1")
    ended = harness("run .")
    assert (ended.code, ended.err) == (2, "error: t.yaml:1: sed: there is no such key; did you mean 'seed'?\n")
    assert not Path("results").exists()


def test_a_scenarios_text_drives_neither_the_terminal_nor_a_workflow(harness):
    Path("s.yaml").write_text('"\\e[2J\\n::error::x ##[group]": 1')
    err = harness("list s.yaml").err
    assert "there is no such key" in err
    assert "\x1b" not in err
    assert "##[" not in err
    assert not any(line.lstrip().startswith("::") for line in err.splitlines())


def test_a_bug_of_the_harness_is_exit_4(harness, monkeypatch):
    monkeypatch.setattr("harness.cli.listing.table", lambda jobs: 1 / 0)
    ended = harness("list s.yaml")
    assert ended.code == 4
    assert "the harness itself failed" in ended.err


def test_help_and_version(harness):
    assert harness("--version").out == f"harness {version('distributed-harness')}\n"
    shown = harness("--help").out
    for command in ("run", "check", "list", "report", "init", "doctor", "schema"):
        assert f"\n  {command} " in shown
        assert harness(f"{command} -h").out.startswith(f"Usage: harness {command}")


def test_answers_that_need_no_rank_import_no_torch():
    lines = ["--help", "list s.yaml", "s.yaml --set seed=x", "check nowhere.py", "schema", "init", "report nowhere"]
    program = f"""
import sys, harness, harness.cli
codes = [harness.cli.main(line.split()) for line in {lines}]
assert callable(harness.run)
print(codes, sorted({{"torch", "numpy", "docker"}} & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "[0, 0, 2, 2, 0, 0, 2] []"


def test_a_closed_pipe_is_no_error():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, "-m", "harness", "list", "s.yaml"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_output_that_cannot_be_written_is_exit_4(harness, monkeypatch):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", full)
        ended = harness("list s.yaml --json")
    assert (ended.code, ended.err) == (4, "error: cannot write the output: No space left on device\n")


def test_a_dependency_that_does_not_import_is_exit_4():
    Path("pydantic.py").write_text("raise ImportError('broken')")
    done = subprocess.run([sys.executable, "-m", "harness", "list", "s.yaml"], capture_output=True, text=True)
    assert done.returncode == 4
    assert "broken" in done.stderr
