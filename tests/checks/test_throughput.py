"""`throughput` on real ranks. Delays are sleeps, so a loaded machine can only lengthen them."""

import statistics

import pytest

from harness.errors import UsageError

# `{extra}` runs in each step, before the forward pass.
SCRIPT = """
import time, torch, torch.distributed as dist
from torch import nn
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 4, bias=False), nn.BatchNorm1d(4)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(1, {steps} + 1):
    {extra}
    optimizer.zero_grad()
    model(torch.randn({batch}, 8)).square().mean().backward()
    optimizer.step()
"""


def run_script(run, *, steps=8, batch="4", extra="pass", options=None, **scenario):
    scenario = {"workload": {"script": "train.py"}, "checks": [{"throughput": options or {}}], **scenario}
    return run(scenario, files={"train.py": SCRIPT.format(steps=steps, batch=batch, extra=extra)})


def of_ranks(ran):
    return [next(check for check in rank.checks if check.name == "throughput") for rank in ran.ranks]


def test_each_rank_has_its_own_rate_and_the_total_is_their_sum(run):
    ran = run_script(run, batch="4 + 8 * rank", extra="time.sleep(0.02)", options={"peak_flops": "1e9"})
    assert ran.summary.exit_code == 0, ran
    total, ranks = ran.job.check("throughput").metrics, of_ranks(ran)
    for own, batch in zip(ranks, (4, 12), strict=True):
        seconds = own.series["step_seconds"]
        assert len(seconds) == len(own.series["compute_seconds"]) == 5
        assert min(seconds) >= 0.02
        assert own.metrics["device/samples_per_sec"] == pytest.approx(batch * 5 / sum(seconds))
        assert own.metrics["device/step_seconds_median"] == pytest.approx(statistics.median(seconds))
        assert own.metrics["device/step_seconds_p95"] == pytest.approx(
            statistics.quantiles(seconds, n=20, method="inclusive")[-1]
        )
    assert total["samples"] == 8 * 16
    assert total["samples_per_sec"] == pytest.approx(sum(own.metrics["device/samples_per_sec"] for own in ranks))
    # One product forward and one for the weight's gradient, at two operations a term.
    assert total["flops_per_sec"] == pytest.approx(total["samples_per_sec"] * 2 * 2 * 8 * 4)
    assert total["mfu"] == pytest.approx(total["flops_per_sec"] / 2e9)
    assert total["peak_memory_bytes"] == max(own.metrics["device/peak_memory_bytes"] for own in ranks) > 2**20


def test_a_model_group_counts_its_samples_and_flops_once(run):
    scenario = {"workload": {"steps": 5, "global_batch": 8}, "checks": ["throughput"]}
    plain = run(scenario | {"world_size": 1}).job.check("throughput").metrics
    ran = run(scenario | {"world_size": 4, "strategy": "tensor", "model_parallel_size": 2})
    split, rates = ran.job.check("throughput").metrics, [own.metrics["device/samples_per_sec"] for own in of_ranks(ran)]
    assert split["samples"] == plain["samples"] == 40
    assert split["samples_per_sec"] == pytest.approx(rates[0] + rates[2])
    assert split["flops_per_sec"] / (sum(rates) / 2) == pytest.approx(plain["flops_per_sec"] / plain["samples_per_sec"])
    assert "mfu" not in split


@pytest.mark.parametrize(
    ("step", "scenario"),
    [
        (1, {"world_size": 2}),
        (4, {"world_size": 3}),
        (3, {"world_size": 4, "strategy": "tensor", "model_parallel_size": 2}),
    ],
    ids=["from the first step", "at the last step", "in a model group"],
)
def test_slow_rank_is_named_with_its_step(run, step, scenario):
    faults = [{"kind": "slow", "rank": 1, "step": step}]
    ran = run({**scenario, "workload": {"steps": 4}, "checks": ["throughput"], "faults": faults})
    finding = ran.finding("throughput")
    assert (finding.code, finding.rank, finding.step) == ("straggler", 1, step), ran
    assert len(ran.job.check("throughput").findings) == 1


def test_ranks_that_wait_for_buffers_are_not_blamed(run):
    ran = run_script(run, steps=5, world_size=3, extra="time.sleep(0.25 * (rank == 0 and step >= 4))")
    finding = ran.finding("throughput")
    assert (finding.rank, finding.step) == (0, 4), ran


def test_checkpoints_on_one_rank_are_no_straggling(run):
    ran = run_script(run, extra="time.sleep(0.2 * (rank == 0 and step % 4 == 0))")
    assert ran.summary.exit_code == 0, ran


def test_a_pass_names_the_slowest_rank(run):
    ran = run_script(run, steps=5, extra="time.sleep(0.1 * rank)", options={"straggler_seconds": "1m"})
    assert ran.summary.exit_code == 0, ran
    assert "Rank 1 is the slowest" in ran.job.check("throughput").message


def test_a_single_step_passes_without_a_run_for_flops(run):
    ran = run_script(run, steps=1)
    assert ran.summary.exit_code == 0, ran
    assert "flops_per_sec" not in ran.job.check("throughput").metrics


def test_floors_fail_and_keep_the_metrics(run):
    options = {"min_samples_per_sec": 1000, "min_mfu": 0.5, "peak_flops": 1e12}
    check = run_script(run, extra="time.sleep(0.01)", options=options).job.check("throughput")
    assert [(finding.code, finding.expected) for finding in check.findings] == [
        ("below_floor", 1000),
        ("below_floor", 0.5),
    ]
    assert check.findings[0].actual == check.metrics["samples_per_sec"] <= 800


def test_a_floor_that_cannot_be_measured_is_no_pass(run):
    ran = run_script(run, options={"min_mfu": 0.1})
    assert (ran.summary.exit_code, ran.job.check("throughput").reason) == (3, "not_measured")


@pytest.mark.parametrize(("precision", "determinism", "peak"), [("bf16", "off", 4e12), ("32", "fast", 2e12)])
def test_the_peak_is_that_of_the_dtype_in_use(precision, determinism, peak, run):
    as_on_a_gpu = """
        from harness.evidence.run import Started
        import sys
        peaks = {"float32": 1e12, "tf32": 2e12, "bfloat16": 4e12}
        sys._getframe(1).f_locals["rank"]._sender.send(Started(environment={"peak_flops": peaks}))
    """
    scenario = {"world_size": 1, "precision": precision, "determinism": determinism, "checks": ["throughput"]}
    metrics = run(scenario | {"workload": {"steps": 2}}, plant=as_on_a_gpu).job.check("throughput").metrics
    assert metrics["mfu"] == pytest.approx(metrics["flops_per_sec"] / peak)


@pytest.mark.parametrize(
    "options", [{"min_mfu": 40}, {"peak_flops": 0}, {"straggler_ratio": 1}, {"max_regression": 10}]
)
def test_senseless_options_are_refused(run, options):
    with pytest.raises(UsageError, match=next(iter(options))):
        run({"checks": [{"throughput": options}]})


LATE = "time.sleep(0.2 * (rank == 2)); "


@pytest.mark.slow
@pytest.mark.parametrize(
    "extra",
    [
        "time.sleep(0.2 * (rank == 2 and step % 3 > 0))",
        LATE + "dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()",
        LATE + "dist.monitored_barrier()",
        LATE + "dist.gather(torch.ones(1), None if rank else [torch.ones(1)] * 4, async_op=True).get_future().wait()",
        "time.sleep(0.035 * (rank == 2))",
    ],
    ids=["two steps of three", "a future", "a monitored barrier", "a gather", "under the floor"],
)
def test_straggler_is_named_however_the_others_wait(run, extra):
    ran = run_script(run, steps=14, world_size=4, extra=extra)
    assert [finding.rank for finding in ran.job.check("throughput").findings] == [2], ran


def test_waiting_that_cannot_be_timed_is_said(run):
    extra = LATE + "work = dist.barrier(async_op=True)\n    while not work.is_completed(): time.sleep(0.001)"
    assert "Stragglers were not checked" in run_script(run, steps=5, world_size=4, extra=extra).passed("throughput")


def test_the_step_times_are_those_of_the_rate(run):
    total = run_script(run, extra="time.sleep(0.02 * ((step + rank) % 2))").job.check("throughput")
    assert 1 / statistics.mean(total.series["step_seconds"]) == pytest.approx(total.metrics["steps_per_sec"])
