"""`--watch`, as a process of its own."""

import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from training_script import script

pytestmark = pytest.mark.slow


class Watching:
    def __init__(self, process):
        self.process = process

    def next_round(self):
        """All that it prints until it waits again."""
        lines = []
        while not (line := self.process.stdout.readline()).startswith("Waiting for a file"):
            assert line, "".join(lines)
            lines.append(line)
            with Path("console.txt").open("a") as copy:  # as `| tee` would
                copy.write(line)
        return "".join(lines)

    def servers(self):
        return {child.pid for child in psutil.Process(self.process.pid).children(recursive=True)}


@pytest.fixture
def watching(tmp_path, monkeypatch):
    packages, project = tmp_path / "site-packages", tmp_path / "project"
    packages.mkdir()
    project.mkdir()
    monkeypatch.chdir(project)
    monkeypatch.setenv("PYTHONPATH", str(packages))
    (packages / "installed.py").write_text("DRIFT = 0")
    Path("own.py").write_text("DRIFT = 0")
    optimizer = "optimizer = torch.optim.SGD(model.parameters(), lr=0.1 + rank * (installed.DRIFT + own.DRIFT))"
    Path("train.py").write_text("import installed, own\n" + script(optimizer=optimizer))
    Path("check.yaml").write_text("workload: train.py\nchecks: [replicas]")
    command = ["timeout", "--foreground", "150", sys.executable, "-m", "harness", "run", "--watch", "check.yaml"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        yield Watching(process)
        process.terminate()


def test_every_change_is_checked_with_the_new_code(watching, tmp_path):
    assert "PASS" in watching.next_round()
    warm = watching.servers()

    Path("own.py").write_text("DRIFT = 1")
    output = watching.next_round()
    assert "own.py changed" in output
    assert "FAIL" in output
    assert watching.servers() == warm

    Path("check.yaml").write_text("workload: train.py\ncheck: [replicas]")
    assert "checks" in watching.next_round().partition("error:")[2]

    Path("check.yaml").write_text("workload: train.py\nchecks: [replicas]")
    assert "FAIL" in watching.next_round()

    # Only the package's new code can cancel the drift.
    (tmp_path / "site-packages" / "installed.py").write_text("DRIFT = -1")
    Path("notes.txt").write_text("Any file counts.")
    output = watching.next_round()
    assert "notes.txt changed" in output
    assert "PASS" in output
    servers = watching.servers()
    assert servers != warm

    psutil.Process(watching.process.pid).children()[0].send_signal(signal.SIGINT)
    assert watching.process.wait() == 130
    assert [pid for pid in servers if psutil.pid_exists(pid)] == []
    assert len(list(Path("results").glob("2*"))) == 4


def test_standard_input_cannot_be_watched(harness):
    ended = harness("run --watch -")
    assert (ended.code, "save the scenario as a file" in ended.err) == (2, True)
