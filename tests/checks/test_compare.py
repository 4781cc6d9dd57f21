"""`compare` on real ranks."""

from pathlib import Path

import pytest
import yaml

from harness.checks.compare.costs import Cost
from harness.errors import UsageError

SCENARIOS = Path(__file__).parents[2] / "scenarios"
SCRIPT = """
import time, torch, torch.distributed as dist
from torch import nn
dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4))
{before}
wrapped = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(1, 6):
    batch = torch.randn(4, 8)
    {during}
    optimizer.zero_grad()
    wrapped(batch).tanh().square().mean().backward()
    optimizer.step()
{after}
"""


def script(before="", during="pass", after=""):
    return SCRIPT.format(before=before, during=during, after=after)


def compare(run, own, other=None, world_size=1, **options):
    scenario = {
        "world_size": world_size,
        "workload": "own.py",
        "checks": [{"compare": {"against": "other.py", **options}}],
    }
    return run(scenario, files={"own.py": own, "other.py": other or script()})


@pytest.mark.slow
def test_fabric_trains_as_plain_ddp_does(run):
    pytest.importorskip("lightning_utilities", reason="Lightning is not installed")
    scenario = yaml.safe_load((SCENARIOS / "compare.yaml").read_text())
    options = scenario["checks"][0]["compare"]
    scenario["workload"], options["against"] = (
        str(SCENARIOS / path) for path in (scenario["workload"], options["against"])
    )
    options["aspects"] = "weights"  # speed belongs in benchmarks
    ran = run(scenario)
    assert ran.summary.exit_code == 0, ran
    assert "the same 8 tensors, bit for bit, at each of 20 steps" in ran.job.check("compare").message


def test_a_faster_and_smaller_twin_passes(run):
    ran = compare(run, script(), script(before="ballast = torch.ones(2**24)", during="time.sleep(0.1)"))
    assert ran.summary.exit_code == 0, ran
    metrics = ran.job.check("compare").metrics
    assert metrics["against/step_seconds"] >= 0.1
    assert metrics["against/peak_memory_bytes"] > metrics["peak_memory_bytes"] + 2**25


@pytest.mark.slow
def test_a_slower_and_larger_twin_fails_on_both_counts(run):
    ran = compare(run, script(before="ballast = torch.ones(2**24)", during="time.sleep(0.15 * (step > 3))"))
    check = ran.job.check("compare")
    assert [finding.code for finding in check.findings] == ["slower", "more_memory"], ran
    assert len(check.series["step_seconds"]) == len(check.series["against/step_seconds"]) == 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("own", "other", "code", "step", "tensor"),
    [
        (script(before="model[0].bias.data += 1"), None, "initial_weights", 0, "0.bias"),
        (script(before="model[1].momentum = 0.2"), None, "weights", 1, "1.running_mean"),
        (script(during="batch *= 1 + (step == 3)"), None, "samples", 3, "0.weight"),
        (script(during="if step == 5: break"), None, "step_count", 5, None),
        (script(after="model[0].bias.data += 1"), None, "weights", 5, "0.bias"),
        (script(before="model.register_buffer('mask', torch.ones(1))"), None, "extra_tensor", None, "mask"),
        (script(), script(before="model.register_buffer('mask', torch.ones(1))"), "missing_tensor", None, "mask"),
    ],
    ids=["start", "buffer", "samples", "steps", "afterwards", "extra", "missing"],
)
def test_a_difference_fails_where_it_begins(run, own, other, code, step, tensor):
    finding = compare(run, own, other).finding("compare")
    assert (finding.code, finding.step, finding.tensor) == (code, step, tensor)


def test_one_flipped_bit_names_its_rank(run):
    scenario = {
        "workload": {"steps": 3},
        "faults": [{"kind": "bitflip", "rank": 1, "step": 2}],
        "checks": [{"compare": {"against": "mlp", "aspects": "weights"}}],
    }
    finding = run(scenario).finding("compare")
    assert (finding.rank, finding.step) == (1, 2)


def test_an_unseeded_script_proves_nothing(run):
    ran = compare(run, script(), script(before="torch.seed()"))
    assert (ran.summary.exit_code, ran.job.check("compare").reason) == (3, "not_repeatable")


def test_a_crash_in_the_other_implementation_fails_the_job(run):
    ran = compare(run, script(), script(during="assert step < 3"))
    assert "other.py" in ran.finding("liveness").location
    assert ran.job.check("compare").status == "unverified"


def test_shards_are_not_compared_with_whole_tensors(run):
    ran = run(
        {"strategy": "tensor", "workload": {"steps": 4}, "checks": [{"compare": {"against": {"strategy": "ddp"}}}]}
    )
    assert (ran.summary.exit_code, ran.job.check("compare").reason) == (3, "other_sharding"), ran


@pytest.mark.parametrize(
    ("own", "other", "is_beyond_noise"),
    [([12, 13, 40], [9, 10, 11], True), ([10, 13, 14], [9, 10, 11], False), ([12, 13, 14], [9, 10, 15], False)],
)
def test_a_difference_must_exceed_the_scatter_between_runs(own, other, is_beyond_noise):
    cost = Cost("slower", "step_seconds", "median step", str, own, other, rtol=0.1, atol=0, hint="")
    assert cost.is_over
    assert cost.is_beyond_noise == is_beyond_noise


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "against"),
        ({"against": "gone.py"}, "no script"),
        ({"against": {"steps": 3}}, "first 3 steps are not timed"),
    ],
)
def test_what_cannot_be_compared_is_refused(run, options, message):
    with pytest.raises(UsageError, match=message):
        run({"checks": [{"compare": options}]})
