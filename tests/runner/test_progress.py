"""What a user who waits is told, and when."""

from pathlib import Path

from training_script import script

from harness.checks.catalog import CHECKS
from harness.progress import Progress
from harness.runner import run_jobs
from harness.runner.time_left import TimeLeft
from harness.scenario import load_jobs


class Notes(Progress):
    def __init__(self):
        self.said = []

    def run_started(self, name, seconds_left):
        self.said.append(name)

    def check_failed(self, name, message):
        self.said.append(f"{name} fails")


def test_a_fault_in_the_main_run_is_told_before_the_slower_runs(launcher, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(script(backward="(loss / world).backward()"))
    Path("test.yaml").write_text("workload: {script: train.py, steps: 3}")
    notes = Notes()
    run_jobs(load_jobs([Path("test.yaml")], CHECKS), out=tmp_path / "out", launcher=launcher, progress=notes)
    assert notes.said.index("parity fails") < min(map(notes.said.index, ["rerun", "short epochs"]))


def test_the_time_left_follows_the_pace_of_the_steps(monkeypatch):
    time_left, estimates = TimeLeft(expected_steps=10), []
    for step in range(1, 5):
        monkeypatch.setattr("time.monotonic", lambda step=step: 100 + 2.0 * step)
        time_left.stepped(step)
        estimates.append(time_left.seconds())
    time_left.run_ended(4)
    time_left.expect(20)
    assert [*estimates, time_left.seconds()] == [None, None, 14, 12, 40]
    time_left.run_ended(25)
    assert time_left.seconds() is None
