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


def test_the_time_left_counts_the_start_and_the_steps_of_each_run(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    time_left = TimeLeft([4, 4, 4])

    def estimates_in_a_run(seconds_to_start):
        time_left.run_started()
        for step, seconds in enumerate([seconds_to_start, 2, 2, 2], start=1):
            clock[0] += seconds
            time_left.stepped(step)
            yield time_left.seconds()
        time_left.run_ended(4)

    assert list(estimates_in_a_run(30)) == [None, None, 2 * 30 + 9 * 2, 2 * 30 + 8 * 2]
    assert list(estimates_in_a_run(10)) == [10 + steps * 2 for steps in (7, 6, 5, 4)]
    assert list(estimates_in_a_run(10))[-1] == 0
    assert time_left.seconds() is None
