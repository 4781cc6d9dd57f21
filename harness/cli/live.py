"""The commands `monitor` and `diagnose`. Each imports what it needs when it runs, so that `--help` answers at once."""

import math
import sys
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from harness.errors import UsageError

if TYPE_CHECKING:
    from collections.abc import Sequence

    from harness.results.verdict import JobResult, RankVerdict

_LEAST_TIMEOUT = 2


class OnHang(str, Enum):
    report = "report"
    abort = "abort"


_Out = Annotated[
    Path | None, Option("--out", metavar="DIR", help="The folder for the results. Default: a new one under results/.")
]


def monitor(
    command: Annotated[list[str], Argument(metavar="-- COMMAND", help="The command that launches your job.")],
    out: _Out = None,
    timeout: Annotated[
        str, Option(metavar="TIME", help="Report a hang when no rank has made progress or been at work for this long.")
    ] = "5m",
    on_hang: Annotated[
        OnHang, Option(case_sensitive=False, help="Only report a hang, or end the job.")
    ] = OnHang.report,
    on_finding: Annotated[
        str | None, Option(metavar="COMMAND", help="A shell command that gets each finding as JSON on its input.")
    ] = None,
    metrics: Annotated[
        str | None,
        Option(metavar="[HOST:]PORT", help="Where Prometheus can scrape, or off. Default: a free port on 127.0.0.1."),
    ] = None,
    flops_per_step: Annotated[
        float | None, Option(metavar="N", help="The FLOPs of one step on all ranks together, for the MFU.")
    ] = None,
    peak_flops: Annotated[
        float | None, Option(metavar="N", help="One device's peak FLOPs per second. Default: a known GPU's, in bf16.")
    ] = None,
) -> None:
    """Run your real job, and report hangs, stragglers and NaNs.

    The job is unchanged, and goes on whatever happens to the monitor. On several nodes, put this before each node's
    command. The exit code is the command's, or 1 if the monitor ended the job.

    \b
      harness monitor -- torchrun --nproc-per-node 8 train.py
    """
    from harness.live.command import monitor as run
    from harness.live.settings import Settings

    _require_linux("monitor")
    for name, value in (("--flops-per-step", flops_per_step), ("--peak-flops", peak_flops)):
        if value is not None and not 0 < value < math.inf:
            raise UsageError(f"{name} must be a positive number, as in 312e12, but is {value:g}")
    if out and out.exists() and not out.is_dir():
        raise UsageError(f"--out {out} is a file. Give --out a folder.")
    seconds, aborts = _seconds("--timeout", timeout, _LEAST_TIMEOUT), on_hang == OnHang.abort
    raise typer.Exit(
        run(Settings(command, out, seconds, aborts, on_finding, _address(metrics), flops_per_step, peak_flops))
    )


def diagnose(
    pid: Annotated[
        int | None,
        Argument(
            metavar="PID", min=1, help="The job's launcher, such as torchrun. Default: your only job on this node."
        ),
    ] = None,
    out: _Out = None,
    duration: Annotated[
        str, Option(metavar="TIME", help="How long to look. Make it longer than the job's slowest step.")
    ] = "2s",
) -> None:
    """Say why a running job hangs, and at which rank and line.

    The job need not have been started by the harness, and is left running. On several nodes, run this on each, and
    merge the results with `harness report`. The exit code is 1 for a hang, 0 for progress, and 3 if it cannot tell.
    """
    from harness.cli.running import present
    from harness.live.diagnose import diagnose as run

    _require_linux("diagnose")
    raise typer.Exit(present(*run(pid, out, _seconds("--duration", duration, 1))))


def join_diagnoses(job: "JobResult", of_ranks: "Sequence[RankVerdict]") -> "tuple[JobResult, list[RankVerdict]]":
    """For `harness report`, which needs the judge only if it meets such results."""
    from harness.live.diagnose import join

    return join(job, of_ranks)


def _require_linux(command: str) -> None:
    if sys.platform != "linux":
        raise UsageError(f"`harness {command}` reads /proc, and so needs Linux")


def _seconds(option: str, text: str, least: float) -> float:
    from pydantic import TypeAdapter, ValidationError

    from harness.scenario.options import TimeSpan

    try:
        seconds: float = TypeAdapter(TimeSpan).validate_python(text)
    except ValidationError:
        seconds = 0
    if seconds < least:
        raise UsageError(f"{option} must be a time of at least {least:g}s, such as 90s or 10m, but is {text!r}")
    return seconds


def _address(text: str | None) -> tuple[str, int] | None:
    if text and text.lower() == "off":
        return None
    host, _, port = ("0" if text is None else text).rpartition(":")
    if not (port.isascii() and port.isdigit() and int(port) < 65536):
        raise UsageError(f"--metrics must be a port, HOST:PORT or off, as in 9400 or 0.0.0.0:9400, but is {text!r}")
    return host.strip("[]") or "127.0.0.1", int(port)
