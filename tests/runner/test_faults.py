"""Injected faults, `expect`, and jobs that cannot run here."""

from pathlib import Path

import pytest
import torch
import yaml

from harness.results.verdict import exit_code

pytestmark = pytest.mark.slow

SELF_TEST = list(yaml.safe_load_all((Path(__file__).parents[2] / "scenarios/self-test.yaml").read_text()))
SHORT = {"world_size": 3, "workload": {"name": "mlp", "steps": 6}}
BITFLIP = SHORT | {"faults": [{"kind": "bitflip", "rank": 1, "step": 3}], "checks": ["replicas", "repeatable"]}


@pytest.mark.parametrize("scenario", SELF_TEST, ids=lambda scenario: scenario["name"])
def test_self_test(run, scenario):
    ran = run(scenario)
    assert ran.summary.exit_code == 0, str(ran)


def test_fault_is_marked_in_every_verdict(run):
    ran = run(BITFLIP)
    assert (ran.finding("replicas").rank, ran.finding("replicas").step) == (1, 3)
    assert [verdict.faults for verdict in ran.ranks] == [BITFLIP["faults"]] * 3


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"expect": {"fail": "replicas", "rank": 1}}, 0),
        ({"expect": {"fail": "replicas", "rank": 2}}, 1),
        ({"expect": {"fail": "liveness"}}, 1),
        ({"expect": {"fail": "replicas"}, "faults": []}, 1),
    ],
)
def test_expect_passes_only_if_that_check_names_that_rank(run, changes, code):
    assert run(BITFLIP | changes).summary.exit_code == code


def test_expect_does_not_excuse_a_failure_in_another_run(run):
    plant = "import torch.distributed as dist; dist.all_reduce = lambda *args, **kwargs: None"
    ran = run(BITFLIP | {"checks": ["replicas", "all_reduce"], "expect": {"fail": "replicas"}}, plant=plant)
    assert ran.summary.exit_code == 1
    assert "all_reduce" in ran.job.message


def test_fault_that_never_strikes_is_no_pass(train):
    ran = train(["replicas"], {"faults": [{"kind": "kill", "rank": 1, "step": 15}]})
    assert (ran.summary.exit_code, "never injected" in ran.job.message) == (3, True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_nccl_without_gpus_is_unverified_and_auto_says_what_it_took(run):
    ran = run({"backend": "nccl"})
    assert ran.unverified("all_reduce") == "no_gpu"
    assert [verdict.status for verdict in ran.ranks] == ["unverified"] * 2
    assert exit_code(run({"backend": "nccl", "allow_unverified": True}).summary.jobs) == 0
    assert run({"backend": "auto", "checks": ["replicas"]}).job.backend == "gloo"


def test_one_rank_skips_comparisons_and_can_pass(run):
    ran = run({"world_size": 1, "workload": {"name": "mlp", "steps": 6}})
    assert [check.name for check in ran.job.checks if check.status == "skip"] == ["replicas", "parity"]
    assert ran.summary.exit_code == 0
