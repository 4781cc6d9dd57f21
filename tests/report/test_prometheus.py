from prometheus_client.parser import text_string_to_metric_families

from harness.report import write_reports
from harness.results.folder import ResultsFolder
from harness.results.verdict import Check, Finding, JobResult, Summary

HOST = 'gpu"03\\'
FINDING = Finding(code="wrong_result", message="", rank=3, host=HOST, device="cuda:1")
CHECK = Check(name="compute", status="fail", findings=[FINDING, FINDING], metrics={"slowest_flops_per_sec": 5e14})
JOB = JobResult(name="hardware", status="fail", world_size=4, backend="nccl", checks=[CHECK], idle=["node 2 (gpu04)"])
SUMMARY = Summary(status="fail", exit_code=1, started="2026-01-01T00:00:00+00:00", jobs=[JOB])


def write(path):
    with ResultsFolder.open(path) as folder:
        write_reports(SUMMARY, path)
        folder.write_summary(SUMMARY)


def test_the_metrics_say_what_failed_and_where(tmp_path):
    write(tmp_path)
    families = text_string_to_metric_families((tmp_path / "metrics.prom").read_text())
    samples = {family.name: [(one.labels, one.value) for one in family.samples if one.value] for family in families}
    check = {"scenario_job": "hardware", "check": "compute"}
    culprit = {"code": "wrong_result", "severity": "error", "rank": "3", "host": HOST, "device": "cuda:1"}
    assert samples["harness_exit_code"] == [({}, 1)]
    assert samples["harness_start_time_seconds"] == [({}, 1767225600)]
    assert samples["harness_check_status"] == [(check | {"status": "fail"}, 1)]
    assert samples["harness_check_metric"] == [(check | {"name": "slowest_flops_per_sec"}, 5e14)]
    assert samples["harness_findings"] == [(check | culprit, 2)]
    assert samples["harness_job_idle"] == [({"scenario_job": "hardware", "what": "node 2 (gpu04)"}, 1)]


def test_a_file_of_the_user_s_own_is_left_alone(tmp_path):
    (tmp_path / "metrics.prom").write_text("mine 1\n")
    for _ in range(2):
        write(tmp_path)
    assert (tmp_path / "metrics.prom").read_text() == "mine 1\n"
    assert "harness_exit_code 1.0" in (tmp_path / "harness.prom").read_text()
