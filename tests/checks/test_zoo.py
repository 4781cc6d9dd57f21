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
NIGHTLY = pytest.mark.nightly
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
@pytest.mark.every_case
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
@pytest.mark.every_case
@pytest.mark.parametrize("more_ranks", [False, pytest.param(True, marks=NIGHTLY)], ids=["2 ranks", "more"])
@pytest.mark.parametrize(
    "entry", [pytest.param(one, marks=[NIGHTLY] if one["fault"] else [], id=one["name"]) for one in ENTRIES]
)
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


# The script with its arguments, the check and the code that must find its fault, and whether that takes `thorough`.
LATER = [
    ("epochs --bug scheduler_on_rank0", "replicas", "replicas_differ", False),
    ("epochs --bug unfreeze", "replicas", "replicas_differ", False),
    ("epochs --bug nan", "finite", "gradient_not_finite", False),
    ("epochs --bug no_folder", "liveness", "rank_raised", False),
    ("epochs --bug name_error", "liveness", "rank_raised", False),
    ("epochs --bug metric_beside_path", "evaluation", "never_reduced", False),
    ("epochs --bug metric_in_bar", "evaluation", "never_reduced", False),
    ("epochs --bug metric_every_100", "evaluation", "never_reduced", False),
    ("epochs --bug barrier_every_100", "liveness", "deadlock", False),
    ("epochs --bug barrier_at_end", "liveness", "deadlock", False),
    ("restarts --bug optimizer", "resume", "optimizer_state", False),
    ("restarts --bug scheduler", "resume", "learning_rate", False),
    ("restarts --bug rank0_loads", "resume", "weights", False),
    ("restarts --bug saves_in_place", "resume", "torn_checkpoint", True),
    ("ema_not_restored_after_save", "updates", "weights_left_changed", False),
    ("async_save_live_tensors", "files", "saved_while_training", False),
    ("recompute_draws_new_dropout", "updates", "recomputed_differently", False),
    ("rope_buffer_lost_by_to_empty", "finite", "never_initialised", False),
    ("resume_other_world_size_skips_data", "resume", "other_world_size", True),
    ("vlm_text_only_batch_hangs", "liveness", "collective_mismatch", True),
    ("ok_lookahead", "updates", None, False),
]
EVERY_TIME = ("every_100", "at_end", "in_bar", "restarts", "_save", "recompute", "other_world", "vlm")


def check_later(run, command, keys):
    name, *args = command.split()
    scenario = {"workload": {"script": "train.py", "args": args}, **keys}
    return run(scenario, files={"train.py": (ZOO / f"later/{name}.py").read_text()})


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("command", "check", "code", "thorough"),
    [
        pytest.param(*case, id=case[0], marks=[] if any(word in case[0] for word in EVERY_TIME) else [NIGHTLY])
        for case in LATER
        if case[2]
    ],
)
def test_fault_later_in_the_run(run, command, check, code, thorough):
    finding = check_later(run, command, {"checks": [check], "thorough": thorough}).finding(check)
    assert (finding.code, finding.source.file) == (code, "train.py"), finding


@pytest.mark.parametrize(("name", "thorough"), dict.fromkeys((case[0].split()[0], case[3]) for case in LATER))
def test_twin_of_a_later_fault_passes(run, name, thorough):
    # `restarts` splits its 16 rows unevenly among 3 ranks, which `parity` rightly fails.
    keys = {"thorough": thorough} | ({"checks": ["resume"]} if name == "restarts" and thorough else {})
    ran = check_later(run, name if name in ("epochs", "restarts") else f"{name} --fixed", keys)
    assert "not reach" not in ran.passed("liveness")
    assert not [finding for check in ran.job.checks for finding in check.findings], str(ran)


@pytest.mark.parametrize(
    ("name", "check", "code"),
    [
        ("labels_numbered_by_shard", "data", "other_labels"),
        ("later_fault_behind_accepted", "parity", "gradient_differs"),
        ("same_rows_under_noise", "data", "nearly_same_samples"),
        ("summed_loss", "parity", "sums_averaged"),
        ("token_mean_in_bf16", "parity", "gradient_differs"),
    ],
)
def test_fault_that_hides_from_the_usual_evidence(run, name, check, code):
    scenario = {"workload": "train.py", "checks": [check], "accept": "parity:weights_differ", "strict": True}
    assert run(scenario, files={"train.py": (ZOO / f"subtle/{name}.py").read_text()}).finding(check).code == code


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
@pytest.mark.every_case
def test_script_that_breaks_quietly_fails(run, case, tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    workload = {"script": "train.py", "args": [case, str(elsewhere / "marker")]}
    scenario = {"workload": workload, "checks": ["replicas", "finite", "data"], "allow_unverified": True}
    scenario["allow_write"] = str(elsewhere)
    ran = run(scenario, files={"train.py": (ZOO / "false-passes/cases.py").read_text()})
    assert ran.summary.exit_code == (case != "healthy"), str(ran)
    if case != "healthy":
        assert ran.finding(FALSE_PASSES[case][0]).code == FALSE_PASSES[case][1]
