"""`metrics.prom`, for node_exporter's textfile collector, and the endpoint of `harness monitor`."""

import socket
import threading
from collections import Counter
from collections.abc import Callable, Iterable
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


def render_live(values: Iterable[tuple[str, int | None, str, float]]) -> bytes:
    """Each value comes with its name, and with its rank and host unless it is of the whole job."""
    from prometheus_client import CollectorRegistry, Gauge, generate_latest

    registry = CollectorRegistry()
    of_job = Gauge("harness_live_job", "Of the running job, over its last steps.", ["name"], registry=registry)
    labels = ["name", "rank", "host"]
    of_rank = Gauge("harness_live_rank", "Of a running rank, over its last steps.", labels, registry=registry)
    for name, rank, host, value in values:
        (of_job.labels(name) if rank is None else of_rank.labels(name, rank, one_line(host))).set(value)
    return generate_latest(registry)


def serve(host: str, port: int, page: Callable[[], bytes]) -> int:
    """Answers every GET with the page, from a thread. Returns the port, or raises OSError."""
    from http.server import BaseHTTPRequestHandler
    from socketserver import ThreadingTCPServer

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            body = page()
            self.send_response(200)
            self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            """Standard error is shared with the job."""

    class Server(ThreadingTCPServer):  # HTTPServer would ask a name server for its own name
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        allow_reuse_address = daemon_threads = True

        def handle_error(self, request: object, client_address: object) -> None:
            """A scraper that hangs up is no news."""

    server = Server((host, port), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return int(server.server_address[1])
