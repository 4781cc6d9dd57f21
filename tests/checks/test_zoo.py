"""Faults from public bug reports, and their correct twins, with default options."""

import json
import os
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ZOO = Path(__file__).parents[1] / "zoo"
ENTRIES = [
    entry | {"path": manifest.with_name(f"{entry['name']}.py")}
    for manifest in sorted(ZOO.rglob("manifest.json"))
    for entry in json.loads(manifest.read_text())
]
FAULTS = [entry for entry in ENTRIES if entry["fault"]]
RESUME = {"resume": {"args": ["--steps", "{steps}", "--checkpoint", "{checkpoint}"]}}
# Scripts that fix their per-rank batch run at any world size, and 3 rounds as no power of two does.
AT_THREE = ("vision_recipe", "augmented_contrastive", "padded_finetune", "codebook_from_local_batch")
FIXES_ITS_RANKS = "spawn_plateau_on_local_loss"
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
        if "expert" in entry["name"]:  # each rank holds a layer of its own
            scenario["checks"] = ["repeatable", "finite", RESUME]
    for option, value in zip(*[iter(entry.get("options", []))] * 2, strict=True):
        if option == "--steps":
            scenario["workload"]["steps"] = int(value)
        elif option == "--checks":
            scenario["checks"] = value
        else:
            assert (option, value) == ("--set", "model_parallel_size=2")
            scenario["model_parallel_size"] = world_size
    # Under another name, so that nothing can tell the scripts apart by theirs.
    return run(scenario, files={"train.py": entry["path"].read_text()})


@repeated
@pytest.mark.parametrize("entry", FAULTS, ids=lambda entry: entry["name"])
def test_fault_is_found_by_its_check_at_its_step(run, entry, repeat):
    ran = check(run, entry)
    if entry.get("severity") == "warning":
        ran.passed(entry["check"])
        (finding,) = ran.job.check(entry["check"]).warnings
    else:
        finding = ran.finding(entry["check"])
        assert ran.summary.exit_code == 1
        assert ran.job.check(entry["check"]).rerun
    if entry["first_bad_step"] is not None:
        assert finding.step == entry["first_bad_step"], str(ran)
    if "culprit_rank" in entry:
        assert finding.rank == entry["culprit_rank"], str(ran)
    assert entry.get("says", "") in f"{finding.message} {finding.hint}", str(ran)
    assert finding.hint


@repeated
@pytest.mark.parametrize("more_ranks", [False, True], ids=["2 ranks", "more"])
@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry["name"])
def test_correct_script_passes(run, entry, more_ranks, repeat):
    world_size = (3 if entry["name"] in AT_THREE else 4) if more_ranks else 2
    ran = check(run, entry, *["--fixed"] * bool(entry["fault"]), world_size=world_size)
    if ran.job.check("liveness").status == "pass" and entry["name"] == FIXES_ITS_RANKS:
        assert ran.unverified("parity") == "fixed_world_size"
        return
    assert ran.summary.exit_code == 0, str(ran)
    if "--checks" not in entry.get("options", []) and "expert" not in entry["name"]:
        assert ran.job.check("parity").status == "pass", str(ran)
    if entry["fault"]:
        assert not ran.job.check(entry["check"]).findings or entry["name"] == "vision_recipe", str(ran)


FALSE_PASSES = {
    "nan_for_good": ("finite", "never_finite_again"),
    "drift_after_caught_error": ("replicas", "replicas_differ"),
    "lazy_dataset_not_sharded": ("data", "shared_samples"),
    "heads_in_another_order": ("replicas", "initial_weights_differ"),
    "stuck_beside_finished_rank": ("liveness", "deadlock"),
    "device_ids_on_cpu": ("liveness", "rank_raised"),
    "crash_only_once": ("liveness", "rank_raised"),
    "thread_raises": ("liveness", "rank_raised"),
}


@pytest.mark.parametrize("case", ["healthy", *FALSE_PASSES])
def test_script_that_breaks_quietly_fails(run, case, tmp_path_factory):
    workload = {"script": "train.py", "args": [case, str(tmp_path_factory.mktemp("elsewhere") / "marker")]}
    scenario = {"workload": workload, "checks": ["replicas", "finite", "data"], "allow_unverified": True}
    ran = run(scenario, files={"train.py": (ZOO / "false-passes/cases.py").read_text()})
    assert ran.summary.exit_code == (case != "healthy"), str(ran)
    if case != "healthy":
        assert ran.finding(FALSE_PASSES[case][0]).code == FALSE_PASSES[case][1]
