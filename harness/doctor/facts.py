"""Gathers the facts. Whatever can crash or hang does so in a subprocess."""

import glob
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from harness.doctor import probe

_TIMEOUTS = {"torch": 300, "docker": 30}  # seconds; torch imports slowly from a network file system


@dataclass(frozen=True)
class ProbeResult:
    facts: dict[str, Any] = field(default_factory=dict)
    failure: str | None = None  # why the probe did not reach its end


@dataclass(frozen=True)
class MachineFacts:
    torch: ProbeResult
    docker: ProbeResult
    nvidia_devices: int  # that the driver shows, whatever torch makes of them
    visible_devices: str | None  # CUDA_VISIBLE_DEVICES
    shared_memory: int | None  # free bytes; None where the system has no /dev/shm
    open_files: int | None  # the hard limit, up to which the harness raises its own; None if unlimited
    scratch: str | None  # None if no temporary folder can be written
    scratch_bytes: int


def gather_facts() -> MachineFacts:
    with ThreadPoolExecutor() as pool:
        torch, docker = pool.map(run_probe, ("torch", "docker"))
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    try:
        scratch = tempfile.gettempdir()
    except OSError:
        scratch = None
    return MachineFacts(
        torch=torch,
        docker=docker,
        nvidia_devices=sum(map(_can_open, glob.glob("/dev/nvidia[0-9]*"))),
        visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES"),
        shared_memory=_free_bytes("/dev/shm") if sys.platform == "linux" else None,
        open_files=None if hard_limit == resource.RLIM_INFINITY else hard_limit,
        scratch=scratch,
        scratch_bytes=_free_bytes(scratch) if scratch else 0,
    )


def run_probe(subject: str) -> ProbeResult:
    command = [sys.executable, probe.__file__, subject]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUTS[subject])
        output, failure = done.stdout, _failure(done)
    except subprocess.TimeoutExpired as expired:
        output, failure = expired.stdout or b"", f"the test did not finish in {expired.timeout:.0f} s"
    except OSError as error:
        output, failure = b"", f"{sys.executable} could not be started ({error.strerror})"
    facts: dict[str, Any] = {}
    for line in output.decode(errors="replace").splitlines():
        if line.startswith(probe.MARK):
            facts |= json.loads(line.removeprefix(probe.MARK))
    return ProbeResult(facts, failure)


def _failure(done: subprocess.CompletedProcess[bytes]) -> str | None:
    if done.returncode < 0:
        return f"the test's process was ended by a signal ({signal.strsignal(-done.returncode)})"
    if done.returncode == 0:
        return None
    # The exception's own line is the first after the last traceback that is not indented.
    _, _, last_traceback = done.stderr.decode(errors="replace").rpartition("Traceback (most recent call last):")
    lines = [line for line in last_traceback.splitlines() if line[:1].strip()]
    return lines[0] if lines else f"the test's process exited with code {done.returncode}"


def _can_open(device: str) -> bool:
    """A Slurm job sees every GPU's device file, and may open only those that it was given."""
    try:
        os.close(os.open(device, os.O_RDONLY))
    except PermissionError:
        return False
    except OSError:
        pass  # it is this job's, and broken
    return True


def _free_bytes(folder: str) -> int:
    return shutil.disk_usage(folder).free if os.access(folder, os.W_OK) else 0
