"""Faults from public bug reports, and their correct twins, with default options."""

import json
import os
from pathlib import Path

import pytest

ZOO = Path(__file__).parents[1] / "zoo"
ENTRIES = json.loads((ZOO / "manifest.json").read_text())
FAULTS = [entry for entry in ENTRIES if entry["fault"]]
RESUME = {"resume": {"args": ["--steps", "{steps}", "--checkpoint", "{checkpoint}"]}}
repeated = pytest.mark.parametrize("repeat", range(int(os.environ.get("HARNESS_TEST_REPEATS", 1))))


def check(run, entry, *args, world_size=2):
    scenario = {
        "world_size": world_size,
        "nodes": entry.get("nodes", 1),
        "workload": {"script": "train.py", "args": args},
    }
    if entry["check"] == "resume":
        scenario["workload"]["steps"] = 10
        scenario["checks"] = ["replicas", "repeatable", "parity", "data", "finite", RESUME]
    # Under another name, so that nothing can tell the scripts apart by theirs.
    return run(scenario, files={"train.py": (ZOO / f"{entry['name']}.py").read_text()})


@repeated
@pytest.mark.parametrize("entry", FAULTS, ids=lambda entry: entry["name"])
def test_fault_fails_its_check_at_its_step(run, entry, repeat):
    ran = check(run, entry)
    finding = ran.finding(entry["check"])
    assert ran.summary.exit_code == 1
    assert finding.step == (entry["first_bad_step"] or finding.step), str(ran)
    assert finding.rank == entry.get("culprit_rank", finding.rank), str(ran)
    assert finding.hint
    assert ran.job.check(entry["check"]).rerun


@repeated
@pytest.mark.parametrize("world_size", [2, 4])
@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry["name"])
def test_correct_script_passes(run, entry, world_size, repeat):
    ran = check(run, entry, *["--fixed"] * bool(entry["fault"]), world_size=world_size)
    assert ran.summary.exit_code == 0, str(ran)
    assert ran.job.check("parity").status == "pass", str(ran)
