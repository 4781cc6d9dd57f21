"""Each finding of `harness monitor`, from a fault in a real job, and the correct jobs that resemble them."""

import json
import re
import sys
import urllib.request
from pathlib import Path

import psutil
import pytest
from live_jobs import IMPATIENT, line_of, torchrun

ABORT = ("--timeout", "2s", "--on-hang", "abort")
FRAMEWORKS = Path(__file__).parents[1] / "frameworks"


def statuses(job):
    return {check.name: check.status for check in job.summary.jobs[-1].checks}


def test_a_nan_and_then_a_hang_are_each_told_once_and_the_job_is_ended(jobs):
    options = (*ABORT, "--on-finding", "cat >> told.json")
    job = jobs.monitor("--fault", "nan=12", "--fault", "stuck=25", options=options).until_file("stuck")
    assert job.code == 1
    assert not any(one.is_running() and one.status() != psutil.STATUS_ZOMBIE for one in job.family())
    nan, hang = job.findings()["gradient_not_finite"], job.findings()["timeout"]
    assert (nan.rank, nan.step, nan.location) == (2, 12, line_of("backward"))
    assert (hang.rank, hang.step, hang.location) == (2, 25, line_of("stuck"))
    assert (hang.source.text, bool(hang.host)) == ("time.sleep(600)  # stuck", True)
    assert job.err.count("[liveness:timeout]") == 1
    told = [json.loads(line) for line in (job.folder / "told.json").read_text().splitlines()]
    assert sorted((one["check"], one["rank"]) for one in told) == [("finite", 2), ("liveness", 2)]
    assert "pass" not in statuses(job).values()


@pytest.mark.slow
def test_a_straggler_and_drift_show_while_the_job_runs(jobs):
    faults = ("--fault", "drift=14", "--fault", "slow=30", "--until", "enough")
    options = ("--flops-per-step", "3e9", "--peak-flops", "1e12")
    job = jobs.monitor(*faults, options=options, first=IMPATIENT).until_told("[throughput:straggler]")
    address = re.search(r"http://127\.0\.0\.1:\d+/metrics", job.err)[0]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    job.until(lambda: re.search(r'harness_findings{.*"straggler".*rank="2"', direct.open(address).read().decode()))
    assert re.search(r'harness_live_rank{.*name="steps_per_sec",rank="1"} \d', direct.open(address).read().decode())
    job.until(lambda: "holds the others up" in (job.results / "report.html").read_text())
    page = (job.results / "report.html").read_text()
    assert 'http-equiv="refresh"' in page
    assert (job.results / "harness-unfinished.txt").exists()
    (job.folder / "enough").touch()
    assert job.code == 0
    slow, drift = job.findings()["straggler"], job.findings()["replicas_differ"]
    assert (slow.rank, slow.step, slow.location) == (2, 30, line_of("slow"))
    assert "in read_shard" in slow.message
    assert (drift.rank, drift.step, drift.tensor) == (2, 20, "3.weight")
    throughput = job.check("throughput")
    assert throughput.metrics["mfu"] == pytest.approx(throughput.metrics["steps_per_sec"] / 1000, rel=0.05)
    assert throughput.series["compute_seconds/2"][-1] > 0.25 > throughput.series["compute_seconds/0"][-1]
    assert 'http-equiv="refresh"' not in (job.results / "report.html").read_text()


def test_the_rank_that_raised_is_named_and_its_text_stays_harmless(jobs):
    job = jobs.monitor("--fault", "raises=5", "--hf-token", "swordfish77")
    finding = job.findings()["rank_raised"]
    assert (job.code, finding.ranks, finding.step, finding.location) == (1, [2], 5, line_of("raises"))
    own_lines = "".join(line for line in job.err.splitlines() if line.startswith("harness:"))
    stored = "".join(path.read_text() for path in job.results.rglob("*") if path.is_file())
    assert "no shard for ***" in own_lines
    assert "swordfish77" not in own_lines + stored
    assert "\x1b" not in own_lines
    assert "&lt;b&gt;" in (job.results / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "codes", "mark"),
    [
        ("--fault skips_collective=20", {"collective_mismatch", "deadlock"}, "backward"),
        ("--fault barrier=5", {"deadlock", "collective_mismatch"}, "barrier"),
        ("--fault killed=5", {"rank_killed", "rank_exited"}, None),  # old kernels may not tell the signal
        ("--fault leaves=5", {"early_exit"}, None),
        ("--fault holds_lock=5", {"timeout"}, "holds_lock"),
        ("--fault nan_gradient=5", {"gradient_not_finite"}, "backward"),
        ("--fault nan=5 --style scaler --steps 120", {"never_finite_again"}, "backward"),
        ("--fault drift=35 --style manual --steps 50", {"replicas_differ"}, None),
        ("--fault drift=15 --style compiled", {"replicas_differ"}, None),
    ],
)
def test_the_culprit_is_named(jobs, arguments, codes, mark):
    job = jobs.monitor(*arguments.split(), options=ABORT)
    (finding,) = job.findings().values()
    assert (finding.code in codes, finding.rank) == (True, 2), job
    assert not mark or finding.location == line_of(mark)


@pytest.mark.slow
def test_a_long_save_is_no_hang(jobs):
    job = jobs.monitor("--fault", "long_save=15", options=ABORT)
    assert (job.code, job.summary.status, job.findings()) == (0, "pass", {}), job
    assert "rank 2 is reading or writing" in job.err


@pytest.mark.slow
@pytest.mark.nightly
@pytest.mark.parametrize(
    ("arguments", "unverified"),
    [
        ("--style scaler --fault one_bad_batch=15", []),
        ("--style manual", []),
        ("--style compiled", []),
        ("--style manual --fault drift=2", ["replicas"]),  # too early to know that the ranks should agree
        ("--style fsdp", ["replicas"]),
        ("--style join", ["replicas"]),
    ],
)
def test_what_is_not_proved_is_no_finding(jobs, arguments, unverified):
    job = jobs.monitor(*arguments.split(), options=ABORT)
    assert (job.code, job.findings()) == (0, {}), job
    assert [name for name, status in statuses(job).items() if status == "unverified"] == unverified, job


@pytest.mark.slow
@pytest.mark.nightly
def test_an_elastic_restart_is_followed(jobs):
    launcher = [*torchrun("--max-restarts=1", ranks=2), "job.py"]
    job = jobs.monitor("--fault", "raises=5", launcher=launcher, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")
    assert [(one.name, one.status) for one in job.summary.jobs] == [("monitor", "fail"), ("monitor-restart-1", "pass")]
    assert (job.code, job.findings()["rank_raised"].rank) == (0, 1)


@pytest.mark.slow
@pytest.mark.nightly
def test_the_backend_s_own_timeout_is_blamed_on_the_rank_that_was_late(jobs):
    finding = jobs.monitor("--fault", "stuck=5", "--backend-timeout", "8").findings()["timeout"]
    assert (finding.rank, finding.location) == (2, line_of("stuck"))
    assert "the backend timed out" in finding.message


@pytest.mark.slow
@pytest.mark.nightly
def test_a_rank_that_computes_without_end_gets_a_warning_and_is_not_ended(jobs):
    job = jobs.monitor("--fault", "spins=5", options=ABORT).until_told("[liveness:no_progress]")
    assert "ending the job" not in job.err
    job.process.terminate()
    finding = job.findings()["no_progress"]
    assert (finding.rank, finding.severity) == (2, "warning")


@pytest.mark.slow
@pytest.mark.nightly
@pytest.mark.parametrize(
    ("arguments", "code", "rank"),
    [("--fault leak=1 --pause 0.02", "memory_grows", 2), ("--fault all_slower=250 --pause 0.02", "slowed_down", None)],
)
def test_slow_changes_get_a_warning(jobs, arguments, code, rank):
    job = jobs.monitor(*arguments.split(), "--until", "enough", first=IMPATIENT).until_told(f"[throughput:{code}]")
    (job.folder / "enough").touch()
    finding = job.findings()[code]
    assert (finding.severity, finding.rank) == ("warning", rank)


FAKE_NVML = """
from harness.live import gpus
gpus.read_gpus = lambda: {"gpus": [{"index": index, "uuid": f"GPU-{index}", "ecc_errors": 3} for index in (0, 1)]}
"""


@pytest.mark.slow
@pytest.mark.nightly
def test_an_error_of_the_job_s_own_gpu_is_reported(jobs):
    finding = jobs.monitor("--fault", "has_gpu=1", first=FAKE_NVML).findings()["ecc_errors"]
    assert (finding.rank, finding.device) == (2, "GPU 1")


@pytest.mark.slow
@pytest.mark.nightly
@pytest.mark.parametrize(
    ("package", "script", "longer", "launcher"),
    [
        ("transformers", "hf_trainer.py", ("max_steps=8", "max_steps=40"), torchrun(ranks=2)),
        ("lightning", "lightning_trainer.py", ("max_epochs=2", "max_epochs=5"), [sys.executable]),
        ("deepspeed", "deepspeed_zero.py", ("", ""), torchrun(ranks=2)),
    ],
)
def test_a_framework_s_job_is_watched_to_its_end(jobs, package, script, longer, launcher):
    pytest.importorskip(package)
    (jobs.folder / script).write_text((FRAMEWORKS / script).read_text().replace(*longer))
    job = jobs.monitor(script, launcher=launcher, WORLD_SIZE="2")
    assert (job.code, job.summary.status, job.summary.jobs[0].world_size) == (0, "pass", 2), job
    assert job.check("throughput").metrics["samples_per_sec"] > 0


# The answer trickles in for longer than the timeout, and then stops coming.
DOWNLOADS = """
import socket, threading, time, torch
ours, theirs = socket.socketpair()
def answer():
    for _ in range(40):
        theirs.sendall(bytes(1000))
        time.sleep(0.1)
    print("all was sent", flush=True)
torch.optim.SGD([torch.nn.Parameter(torch.ones(1))]).step()
threading.Thread(target=answer).start()
ours.makefile("rb").read()
"""


@pytest.mark.slow
@pytest.mark.nightly
def test_a_download_is_a_hang_only_once_it_has_stalled(jobs):
    job = jobs.monitor("-c", DOWNLOADS, launcher=[sys.executable], options=ABORT)
    assert (job.code, job.out, list(job.findings())) == (1, "all was sent\n", ["timeout"]), job
