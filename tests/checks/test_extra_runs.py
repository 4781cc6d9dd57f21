"""Each extra run of each check is crashed in turn, in real ranks. A crash must never read as a clean run."""

import re

import pytest
from training_script import script

pytestmark = pytest.mark.slow

LONG_EPOCHS = """
    dataset = TensorDataset(torch.randn(4000, 6), torch.randint(3, (4000,)))
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, 8, sampler=sampler)
"""
SHARDED_TWICE = LONG_EPOCHS.replace("DistributedSampler(dataset)", "range(rank, len(dataset), world * world)")
AUGMENTED = """
    class Noisy(Dataset):
        def __len__(self): return 96
        def __getitem__(self, index): return features[index] + torch.randn(6), labels[index]
    torch.manual_seed(rank)
    loader = DataLoader(Noisy(), 24)
"""
EVALUATION = """
    if step == 4:
        with torch.no_grad():
            held_out = DataLoader(TensorDataset(features, labels), 16, sampler=range(rank, 96, world))
            total = sum(F.cross_entropy(net(x), y) for x, y in held_out) / len(held_out)
        print(f"loss {total:.5f}")
"""
COUNTER = "net.register_buffer('seen', torch.zeros(()))\nmodel = DDP(net, broadcast_buffers=False)"
# The check, the parts of its script, its status, and the runs that only explain that status.
CASES = {
    "a second run": ("repeatable", {}, "pass", []),
    "an unseeded run": ("repeatable", {"before": "x = x + os.getpid() % 1000 / 1000"}, "fail", []),
    "copies": ("parity", {}, "pass", []),
    "a joined batch": ("parity", {"loss": "loss = F.cross_entropy(model(x), y).sqrt()"}, "pass", []),
    "buffers": ("replicas", {"wrap": COUNTER, "before": "net.seen += x.sum()"}, "pass", []),
    "NaN": ("finite", {"loss": "loss = (model(x) * 0).sum().sqrt()"}, "fail", ["trace", "operators"]),
    "cleared gradients": ("updates", {"before": "F.cross_entropy(model(x), y).backward()"}, "fail", []),
    "noise": ("randomness", {"loss": "loss = (model(x) + torch.randn(len(x), 3)).square().mean()"}, "pass", []),
    "samples left out": ("data", {"data": SHARDED_TWICE, "epoch": ""}, "fail", []),
    "a dataset's contents": ("data", {"data": AUGMENTED, "epoch": ""}, "fail", []),
    "an evaluation": ("evaluation", {"after": EVALUATION}, "fail", ["evaluation of the ranks' batches"]),
    "a straggler": ("throughput", {"before": "time.sleep(0.3 * rank * (step > 4))"}, "fail", []),
    **{
        f"short epochs of {check}": (check, {"data": LONG_EPOCHS, "after": after}, "pass", [])
        for check in ("liveness", "replicas", "repeatable", "parity", "data", "finite", "updates", "files")
        for after in ["open(f'log-{rank}', 'w')"]
    },
}
# In any check, these only explain: they find a cause or a line, or excuse what would otherwise be reported.
EXPLAINING = ["same hash seeds", "NaN in empty tensors", "lines", "noise of one process"]
PLANT = """
    import os, re
    print("[run]", spec.name)
    if re.fullmatch({crashed!r}, spec.name):
        os.abort()
"""
# A crash that goes away with longer epochs is put down to the shortening, so all of these must crash.
EPOCHS_OF_ANY_LENGTH = r"short epochs|epochs of \d+ steps|whole epochs"


@pytest.mark.parametrize("case", CASES)
@pytest.mark.every_case
def test_a_crashed_run_that_decides_leaves_the_check_unverified(run, case):
    check, parts, status, explaining = CASES[case]

    def with_crash_in(name):
        crashed = EPOCHS_OF_ANY_LENGTH if name == "short epochs" else re.escape(name)
        # A fault would otherwise be found in the run that skips ahead, in place of the one that crashed.
        liveness = {"liveness": {"whole_run": check == "liveness" or case == "a second run"}}
        checks = [liveness, "finite" if check == "liveness" else check]
        scenario = {"workload": {"script": "train.py", "steps": 8}, "checks": checks}
        return run(scenario, files={"train.py": script(**parts)}, plant=PLANT.format(crashed=crashed))

    whole = with_crash_in("")
    assert whole.job.check(check).status == status, str(whole)
    extra = [name for name in dict.fromkeys(re.findall(r"\[run\] (.+)", whole.log(0))) if name != "training"]
    assert extra
    for name in extra if status == "pass" else [name for name in extra if "short epochs" not in name]:
        ran = with_crash_in(name)
        if name in ("counters", "whole run"):  # `liveness` says so once, for all checks
            assert ran.job.check("liveness").status == "unverified", f"{name}: {ran}"
            continue
        expected = "fail" if check == "liveness" else status if name in explaining + EXPLAINING else "unverified"
        if name.startswith("copies") and case != "a joined batch":  # a run on the joined batches decides in its place
            expected = "pass" if f"[run] {name.replace('copies', 'reference')}" in ran.log(0) else None
        assert ran.job.check(check).status == expected, f"{name}: {ran}"


def test_a_run_that_explains_may_fail_in_the_harness_s_own_code(run):
    plant = """
        from harness.instruments.operators.in_rank import OperatorTracer
        OperatorTracer.install = lambda self: 1 / 0
    """
    files = {"train.py": script(loss="loss = (model(x) * 0).sum().sqrt()")}
    ran = run({"workload": "train.py", "checks": ["finite"]}, files=files, plant=plant)
    assert (ran.finding("finite").code, ran.summary.exit_code) == ("gradient_not_finite", 1)


def test_a_recorder_that_cannot_be_installed_is_no_fault_of_the_script(run):
    plant = "from harness.checks.updates.in_rank import gradients\ngradients.UpdateRecorder.install = lambda _: 1 / 0"
    ran = run({"workload": "train.py", "checks": ["updates"]}, files={"train.py": script()}, plant=plant)
    assert (ran.job.check("liveness").reason, ran.summary.exit_code) == ("harness_error", 4)


def test_a_nan_that_only_the_second_run_has(train):
    loss = "loss = F.cross_entropy(model(x), y) / (os.environ['PYTHONHASHSEED'] == str(1 + rank))"
    assert train(["finite", "repeatable"], loss=loss).finding("finite").message.startswith("in a second run, step 1")


@pytest.mark.parametrize(
    ("check", "accepted", "hidden", "parts"),
    [
        (
            "replicas",
            "initial_weights_differ",
            "replicas_differ",
            {
                "setup": "net[0].bias.data += rank",
                "after": "if step == 5: net[2].bias.data += rank",
            },
        ),
        (
            "data",
            "same_order",
            "samples_left_out",
            {"epoch": "", "setup": "sampler.num_replicas = 4; sampler.num_samples = 24"},
        ),
        (
            "liveness",
            "zero_gradients",
            "deadlock",
            {"data": LONG_EPOCHS, "backward": "(loss * 0).backward()", "epoch": "if epoch and rank: dist.barrier()"},
        ),
    ],
)
def test_an_accepted_finding_hides_no_later_one(train, check, accepted, hidden, parts):
    checks = [check] if check != "liveness" else ["finite"]
    ran = train(checks, {"accept": f"{check}:{accepted}"}, **parts)
    found = [(finding.code, finding.accepted) for finding in ran.job.check(check).findings]
    assert (found, ran.summary.exit_code) == ([(hidden, False), (accepted, True)], 1), str(ran)
