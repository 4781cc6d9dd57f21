"""`metrics.prom`, for node_exporter's textfile collector."""

from collections import Counter
from contextlib import suppress
from datetime import datetime
from typing import get_args

from harness.report.text import one_line
from harness.results.verdict import Status, Summary

_CHECK = ("scenario_job", "check")  # Prometheus keeps the label `job` for itself


def render(summary: Summary) -> bytes:
    from prometheus_client import CollectorRegistry, Gauge, generate_latest  # not at the top, for a faster start

    registry = CollectorRegistry()

    def gauge(name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"harness_{name}", meaning, labels, registry=registry)

    def put(metric: Gauge, value: float, *labels: object) -> None:
        metric.labels(*("" if label is None else one_line(str(label)) for label in labels)).set(value)

    gauge("exit_code", "0 passed, 1 failed, 3 not verified, 4 the harness failed.").set(summary.exit_code)
    gauge("duration_seconds", "How long the run took.").set(summary.seconds)
    with suppress(ValueError):
        started = datetime.fromisoformat(summary.started).timestamp()
        gauge("start_time_seconds", "When the run began, in Unix time.").set(started)
    job_status = gauge("job_status", "1 for the status that the job has.", "scenario_job", "status")
    idle = gauge("job_idle", "1 for each node or range of GPUs that ran no rank.", "scenario_job", "what")
    check_status = gauge("check_status", "1 for the status that the check has.", *_CHECK, "status")
    measured = gauge("check_metric", "What the check measured; the name has the unit.", *_CHECK, "name")
    found = gauge("findings", "Findings, by culprit.", *_CHECK, "code", "severity", "rank", "host", "device")
    for job in summary.jobs:
        for status in get_args(Status):
            put(job_status, job.status == status, job.name, status)
        for what in job.idle:
            put(idle, 1, job.name, what)
        for check in job.checks:
            for status in get_args(Status):
                put(check_status, check.status == status, job.name, check.name, status)
            for name, value in check.metrics.items():
                put(measured, value, job.name, check.name, name)
            counted = [one for one in check.findings if check.status == "fail" or one.severity == "warning"]
            for labels, count in Counter((f.code, f.severity, f.rank, f.host, f.device) for f in counted).items():
                put(found, count, job.name, check.name, *labels)
    return generate_latest(registry)
