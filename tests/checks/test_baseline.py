"""`--baseline`, against real earlier results. Where the past must have been different, its record is edited."""

import json

import pytest

SCENARIO = {"world_size": 1, "workload": {"steps": 6}, "checks": [{"throughput": {"max_regression": 0.3}}]}

SLOWED = """
    import time
    from torch.optim import AdamW
    zero_grad = AdamW.zero_grad
    AdamW.zero_grad = lambda self: (time.sleep(0.15), zero_grad(self))
"""
OTHER_ARITHMETIC = """
    import torch
    gelu = torch.nn.functional.gelu
    torch.nn.functional.gelu = lambda x: gelu(x, approximate="tanh")
"""


def recorded(run, scenario=SCENARIO, *, rate=1.0, environment=None, edit=None, **files):
    """Earlier results, by default with a rate that any run will beat."""
    folder = run(scenario, **files).folder
    summary = json.loads((folder / "summary.json").read_text())
    (job,) = summary["jobs"]
    job["environment"] |= environment or {}
    check = job["checks"][-1]
    if rate:
        check["metrics"]["samples_per_sec"] = rate
    if edit:
        edit(check)
    (folder / "summary.json").write_text(json.dumps(summary))
    return folder


def test_the_same_weights_and_no_lower_rate_pass_and_changes_are_listed(run):
    ran = run(SCENARIO, baseline=recorded(run, environment={"torch": "2.9.0"}))
    assert ran.summary.exit_code == 0, ran
    check = ran.job.check("baseline")
    assert "the final weights are the same" in check.message
    assert check.message.endswith(f"The environment changed: torch 2.9.0 -> {ran.job.environment['torch']}.")
    assert check.metrics["ratio/samples_per_sec"] == ran.job.check("throughput").metrics["samples_per_sec"]


@pytest.mark.slow
def test_slower_steps_fail_unless_max_regression_allows_them(run):
    earlier = recorded(run, rate=None)
    ran = run(SCENARIO, plant=SLOWED, baseline=earlier)
    finding = ran.finding("baseline")
    assert (finding.code, ran.summary.exit_code) == ("regression", 1)
    assert finding.actual <= 48 / 0.15 < finding.expected
    lenient = SCENARIO | {"checks": [{"throughput": {"max_regression": 1}}]}
    assert run(lenient, baseline=recorded(run, rate=1e9)).summary.exit_code == 0


def test_other_arithmetic_changes_the_weights(run):
    finding = run(SCENARIO, plant=OTHER_ARITHMETIC, baseline=recorded(run)).finding("baseline")
    assert finding.code == "weights_changed"
    assert "nothing in the environment changed" in finding.message


def test_bandwidth_is_compared_at_equal_sizes_only(run):
    def scenario(size):
        return {"checks": [{"bandwidth": {"calls": "all_reduce", "sizes": size, "iterations": 3, "warmup": 0}}]}

    def once_much_faster(check):
        check["metrics"]["all_reduce/1KiB/bus_gb_per_sec"] = 1e6
        check["series"]["all_reduce/latency_p95_seconds"] = [1e-12]

    earlier = recorded(run, scenario("1KiB"), rate=None, edit=once_much_faster)
    assert "1KiB/bus_gb_per_sec fell by 100%" in run(scenario("1KiB"), baseline=earlier).finding("baseline").message
    assert run(scenario("2KiB"), baseline=earlier).job.check("baseline").reason == "not_measured"


def overlapping_steps(check):
    check["series"]["step_seconds"] = [1e-6, 1e3, 1e3]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("past", "present", "reason", "words"),
    [
        ({"environment": {"cpu": "Z80"}, "rate": 1e9}, {}, "other_hardware", "cpu Z80 -> "),
        ({}, {"seed": 1}, "other_job", "seed 0 -> 1"),
        ({}, {"workload": {"steps": 7}}, "other_job", "steps 6 -> 7"),
        ({}, {"name": "renamed"}, "no_baseline", "no job named renamed"),
        ({"edit": lambda check: check["metrics"].clear()}, {}, "not_measured", "the baseline has no samples_per_sec"),
        ({"edit": overlapping_steps, "rate": 1e9}, {}, "too_noisy", "fell by 100%"),
    ],
)
def test_what_is_not_comparable_is_unverified(run, past, present, reason, words):
    ran = run(SCENARIO | present, baseline=recorded(run, **past))
    assert (ran.summary.exit_code, ran.job.check("baseline").reason) == (3, reason), ran
    assert words in ran.job.check("baseline").message


def test_weights_of_a_script_that_may_be_unseeded_prove_nothing(run):
    script = """
        import torch
        model = torch.nn.Linear(2, 2)
        model(torch.ones(2, 2)).sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    """
    scenario, files = SCENARIO | {"workload": "train.py"}, {"train.py": script}
    ran = run(scenario, files=files, baseline=recorded(run, scenario, files=files))
    assert (ran.summary.exit_code, ran.job.check("baseline").reason) == (3, "not_repeatable"), ran


def test_a_fall_that_a_second_measurement_does_not_show_is_no_regression(run, tmp_path):
    once = (
        f"import os\nif not os.path.exists({str(tmp_path / 'seen')!r}):\n   "
        f" os.mkdir({str(tmp_path / 'seen')!r})\n{SLOWED}"
    )
    ran = run(SCENARIO, plant=once, baseline=recorded(run, rate=48 / 0.1))
    assert ran.job.check("throughput").metrics["samples_per_sec"] < 48 / 0.15
    assert ran.passed("baseline")


@pytest.mark.slow
def test_a_fall_that_waiting_for_a_core_explains_is_no_regression(run):
    crowded = """
        import os, subprocess, sys
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        spinners = [subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]) for _ in range(3)]
    """
    scenario = SCENARIO | {"workload": {"steps": 12, "width": 512}}
    quiet = recorded(run, scenario, rate=None, edit=lambda check: check["metrics"].update(cpu_wait_share=0))
    assert run(scenario, plant=crowded, baseline=quiet).job.check("baseline").status != "fail"
