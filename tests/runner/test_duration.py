import re

from harness.results.verdict import Check, JobResult
from harness.runner.burn_in import Rates

QUICK = {"world_size": 1, "seed": 5, "checks": [{"compute": {"size": 16, "operations": "sum", "memory": "1KiB"}}]}


def test_checks_repeat_until_the_time_is_up(run):
    ran = run(QUICK | {"duration": 2})
    assert "none failed" in ran.passed("duration")
    check = ran.job.check("duration")
    assert ran.job.seconds >= 2
    assert len(check.series["compute/slowest_flops_per_sec"]) == check.metrics["rounds"]


def test_the_first_failure_ends_the_job_with_its_time_and_its_seed(run):
    plant = """
        import os, torch
        print("seed", os.environ["HARNESS_SEED"])
        if os.environ["HARNESS_SEED"] == "7":
            torch.sum = torch.amax
    """
    ran = run(QUICK | {"duration": "1h"}, plant=plant)
    assert re.match(
        r"round 3 failed after .*, at \d{4}-.* UTC, with seed 7; the 2 rounds", ran.finding("duration").message
    )
    assert ran.finding("compute").code == "wrong_result"
    assert "--set seed=7" in ran.job.check("compute").rerun
    assert re.findall(r"seed \d+", ran.log(0)) == ["seed 7"]


def test_a_round_that_verifies_nothing_is_not_repeated(run):
    ran = run({"world_size": 1, "checks": ["links"], "duration": "1h", "allow_unverified": True})
    assert (ran.job.status, ran.job.check("duration").reason) == ("unverified", "ended_early")


def test_the_trend_takes_constant_memory():
    rates = Rates()
    for number in range(10_000):
        check = Check(name="links", status="pass", metrics={"median_gb_per_sec": 100 if number < 5000 else 60})
        rates.add(number, JobResult(name="job", status="pass", world_size=2, backend="gloo", checks=[check]))
    assert 100 <= len(rates.series["seconds"]) <= 200
    assert rates.trend().endswith("links/median_gb_per_sec fell by 40%")
