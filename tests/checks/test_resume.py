import textwrap
from pathlib import Path

import pytest

from harness.errors import UsageError

ZOO = Path(__file__).parents[1] / "zoo"
CHECKS = [{"resume": {"args": ["{steps}", "{checkpoint}"]}}]
SCENARIO = {"workload": {"script": "train.py", "steps": 6}}
LOAD = """
    total, path = int(sys.argv[1]), sys.argv[2]
    done = 0
    if os.path.exists(path):
        done, weights, moments = torch.load(path)
        {}
        optimizer.load_state_dict(moments)
"""
PARTS = {
    "setup": LOAD.format("net.load_state_dict(weights)"),
    "before": "if not done < step <= total: continue",
    "end": "if rank == 0: torch.save((total, net.state_dict(), optimizer.state_dict()), path)",
}


def test_correct_checkpoint_passes(train):
    assert "after step 3" in train(CHECKS, SCENARIO, **PARTS).passed("resume")


@pytest.mark.parametrize(
    ("parts", "code", "rank"),
    [
        ({"before": "if step > total - done: continue"}, "data_position", None),
        ({"setup": LOAD.format("if rank == 0: net.load_state_dict(weights)")}, "weights", 1),
        ({"end": ""}, "weights", None),
        ({"before": "if not done < step <= total + bool(done): continue"}, "step_count", None),
    ],
)
def test_says_what_was_lost(train, parts, code, rank):
    finding = train(CHECKS, SCENARIO, **PARTS | parts).finding("resume")
    assert (finding.code, finding.rank) == (code, rank)


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("without_optimizer", "optimizer_state"),
        ("without_scheduler", "learning_rate"),
        ("with_rank0_rng", "random_state"),
    ],
)
def test_names_the_loss_in_the_zoo(run, name, code):
    checks = [{"resume": {"args": "--steps {steps} --checkpoint {checkpoint}"}}]
    ran = run({"workload": {"script": str(ZOO / f"resume_{name}.py"), "steps": 10}, "checks": checks})
    assert ran.finding("resume").code == code


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        ({"before": ""}, "does_not_stop"),
        ({"seed": ""}, "not_repeatable"),
        ({"after": "optimizer.param_groups[0]['lr'] = 0.01 * (1 - step / total)"}, "schedule_follows_steps"),
    ],
)
def test_undecidable_scripts_are_unverified(train, parts, reason):
    assert train(CHECKS, SCENARIO, **PARTS | parts).unverified("resume") == reason


@pytest.mark.parametrize(("share", "lost"), [(0.1, True), (1.0, False)])
def test_a_moving_average_must_be_restored_but_not_a_plain_copy(train, share, lost):
    parts = PARTS | {
        "setup": "import copy\naverage = copy.deepcopy(net)\n" + textwrap.dedent(PARTS["setup"]),
        "after": f"for old, new in zip(average.parameters(), net.parameters()): old.data.lerp_(new.data, {share})",
    }
    check = train(CHECKS, SCENARIO, **parts).job.check("resume")
    assert (check.status, check.reason) == (("fail", "other_model") if lost else ("pass", None))


def test_needs_a_way_to_stop_the_script(train):
    with pytest.raises(UsageError, match="where to stop"):
        train(["resume"])
