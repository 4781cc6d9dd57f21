"""What `harness monitor` costs a job, how it scales, and whether it raises false alarms."""

import contextlib
import io
import json
import multiprocessing
import os
import resource
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.measuring import PROGRAMS, Benchmark, Row, harness, output, torchrun
from harness import wording
from harness.launch.remote.connection import NodeConnection, wait
from harness.live.protocol import REPORT_SECONDS, Checksums, Facts, Hello, Report
from harness.live.settings import Settings
from harness.live.watcher import Watcher
from harness.results.folder import ResultsFolder
from harness.results.verdict import JobResult

_RANKS, _PER_NODE, _STRAGGLER, _STEPS = 4096, 8, 1234, 90


def cost(rounds: int) -> Iterator[Row]:
    """CPU time is measured, since a whole step varies by more than the 1% in question."""
    job = torchrun(2, PROGRAMS / "monitored_training.py")
    pairs = [
        (json.loads(output(harness("monitor", "--out", "out", "--", *job))), json.loads(output(job))[0])
        for _ in range(rounds)
    ]
    step, hooks, thread, watcher = map(statistics.median, zip(*(watched for watched, _ in pairs), strict=True))
    in_rank = hooks + thread * 0.25 / step  # the thread's work goes by the clock, and not by steps
    alone = statistics.median(seconds for _, seconds in pairs)
    yield Row(
        "CPU time of the monitor's hooks and thread in a rank that trains 10.5M parameters",
        f"{1000 * in_rank:.2f} ms a step, or {in_rank / 0.25:.2%} of 250 ms; a whole step takes {1000 * step:.0f} ms, "
        f"and {1000 * alone:.0f} ms without it; the node's monitor uses {watcher / step:.1%} of a core",
        "1% of 250 ms",
        in_rank <= 0.0025,
    )


def million_steps(rounds: int) -> Iterator[Row]:
    command = harness("monitor", "--out", "out", "--", sys.executable, PROGRAMS / "million_steps.py")
    sizes = list(zip(("a rank", "the monitor", "the results"), *json.loads(output(command)), strict=True))
    yield Row(
        "Memory and disk at step 200,000 and at step 1,000,000",
        "; ".join(f"{what}: {wording.size(early)} and {wording.size(late)}" for what, early, late in sizes),
        "under 4 MiB more",
        all(late - early < 4 << 20 for _, early, late in sizes),
    )


def many_ranks(rounds: int) -> Iterator[Row]:
    """The real monitor of rank 0's node, with a connection from each of 512 made-up nodes."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    pairs = [socket.socketpair() for _ in range(_RANKS // _PER_NODE)]
    nodes = multiprocessing.get_context("fork").Process(target=_play_nodes, args=([theirs for _, theirs in pairs],))
    nodes.start()
    parent, _kept_open = socket.socketpair()
    parent.setblocking(False)
    with socket.socket(socket.AF_UNIX) as listener, contextlib.redirect_stderr(io.StringIO()):
        listener.bind("")
        listener.listen()
        watcher = Watcher(Settings(["made-up"], Path("out")), listener, parent, os.getpid())
        watcher.begin(_RANKS, time.monotonic())
        for ours, _ in pairs:
            watcher.followers.add(NodeConnection(ours))
        began, cpu = time.monotonic(), time.process_time()
        while len(watcher.attempt.ranks) < _RANKS or min(one.steps for one in watcher.attempt.ranks.values()) < _STEPS:
            watcher.turn()
        seconds = time.monotonic() - began
        share = (time.process_time() - cpu) / seconds
        watcher.finish(time.monotonic())
    nodes.join()
    named = [one.rank for check in ResultsFolder(Path("out")).read_summary().jobs[0].checks for one in check.findings]
    yield Row(
        f"Judging {_RANKS:,} made-up ranks for {_STEPS} steps of 1 s, with a straggler in rank {_STRAGGLER}",
        f"{share:.0%} of a core, done after {seconds:.1f} s, and it names {wording.listing(named) or 'no rank'}",
        "keeps up",
        seconds < _STEPS + 3 and named == [_STRAGGLER],
    )


def _play_nodes(sockets: list[socket.socket]) -> None:
    connections, began = list(map(NodeConnection, sockets)), time.monotonic()
    facts = vars(Facts(backend="nccl", model="ddp", times_waits=True))
    names = [f"layers.{index}.attention.weight" for index in range(16)]
    for half_steps in range(2 * _STEPS + 1):
        step, is_new = half_steps // 2, half_steps % 2 == 0
        sums = [vars(Checksums(step, step, "ddp", 4, names, list(range(16))))] if is_new and step % 10 == 0 else []
        for node, connection in enumerate(connections):
            events: list[object] = []
            for rank in range(node * _PER_NODE, (node + 1) * _PER_NODE):
                if not half_steps:
                    events.append((rank, "hello", vars(Hello(rank, _RANKS, True, f"node{node}"))))
                own = 0.98 if rank == _STRAGGLER and step > 30 else 0.6
                report = Report(half_steps, step, [(step, 1.0, own, 0.0, 8)] if is_new else [], checksums=sums)
                report.profile, report.host_bytes = {"": 2, "the forward pass\nforward\nmodel.py:10": 3}, 1 << 30
                report.facts = None if half_steps else facts
                events.append((rank, "report", vars(report)))
            connection.send("events", events=events)
        while (left := began + (half_steps + 1) * REPORT_SECONDS - time.monotonic()) > 0:
            wait([one for one in connections if one.unsent], left)
    while unsent := [one for one in connections if one.unsent]:
        wait(unsent, 1)


def healthy(rounds: int) -> Iterator[Row]:
    """Each of ten monitors watches ten jobs in turn, which saves importing torch for each. It judges each afresh."""

    def watch(first: int) -> list[JobResult]:
        jobs = [sys.executable, str(PROGRAMS / "healthy_job.py"), *map(str, range(first, first + 10))]
        output(harness("monitor", "--out", f"out-{first}", "--timeout", "5s", "--on-hang", "abort", "--", *jobs))
        return ResultsFolder(Path(f"out-{first}")).read_summary().jobs

    burners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(os.cpu_count() or 1)]
    try:
        with ThreadPoolExecutor(10) as pool:
            jobs = [job for own in pool.map(watch, range(0, 100, 10)) for job in own]
    finally:
        for burner in burners:
            burner.kill()
            burner.wait()
    checks = [check for job in jobs for check in job.checks]
    for check in (check for check in checks if check.findings or check.status not in ("pass", "skip")):
        print(check.message, *(finding.message for finding in check.findings), file=sys.stderr)
    findings, passes = sum(len(check.findings) for check in checks), sum(job.status == "pass" for job in jobs)
    yield Row(
        "100 healthy jobs of 3 ranks and at least 14 s, ten at a time on busy cores, with a timeout of 5 s",
        f"{wording.count(findings, 'finding')}, and {passes} pass",
        "no finding",
        findings == 0 and passes == 100,
    )


BENCHMARKS: dict[str, Benchmark] = {
    "monitor_cost": cost,
    "monitor_million_steps": million_steps,
    "monitor_many_ranks": many_ranks,
    "monitor_healthy": healthy,
}
