"""Starts real jobs, with and without `harness monitor`, and ends whatever is left of them."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from engine import wait_for

from harness.results.folder import ResultsFolder

JOB = Path(__file__).parent / "live" / "job.py"
VARIABLES = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
PYTHON = [sys.executable, "job.py"]
# The rules wait for minutes of evidence. These settings let a test of seconds give as much.
IMPATIENT = "from harness.live.judges import throughput as t; t._LASTING_SECONDS = 2; t._WINDOW_SECONDS = 0"


def torchrun(*options, ranks=3):
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", *rendezvous, f"--nproc-per-node={ranks}", *options]


def line_of(mark):
    (number,) = (n for n, line in enumerate(JOB.read_text().splitlines(), 1) if line.endswith(f"# {mark}"))
    return f"job.py:{number}"


def harness(*arguments, first=""):
    program = f"import sys\n{first}\nfrom harness.cli import main\nsys.exit(main())"
    return [sys.executable, "-c", program, *map(str, arguments)]


class Started:
    def __init__(self, command, folder, name, variables):
        self.folder, self.results = folder, folder / name
        self._out, self._err = folder / f"{name}.stdout", folder / f"{name}.stderr"
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = psutil.Popen(
                command,
                cwd=folder,
                env=os.environ | VARIABLES | variables,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )
        self._family = set()

    @property
    def out(self):
        return self._out.read_text()

    @property
    def err(self):
        return self._err.read_text(errors="replace")

    def family(self):
        with suppress(psutil.Error):
            self._family.update(self.process.children(recursive=True))
        return self._family

    def until(self, condition):
        """Waits for it, and fails if the process ends first."""

        def is_met():
            has_ended = self.process.poll() is not None
            met = condition()
            assert met or not has_ended, self
            return met

        wait_for(is_met)
        self.family()
        return self

    def until_file(self, name):
        return self.until((self.folder / name).exists)

    def until_told(self, text):
        return self.until(lambda: text in self.err)

    @property
    def code(self):
        return self.process.wait(300)

    @property
    def summary(self):
        assert self.code is not None
        return ResultsFolder(self.results).read_summary()

    def check(self, name):
        return self.summary.jobs[-1].check(name)

    def findings(self):
        """By code, each of which must have been told once."""
        found = [one for job in self.summary.jobs for check in job.checks for one in check.findings]
        found = [one for one in found if one.code != "not_watched"]
        assert len(found) == len({one.code for one in found}), self
        return {one.code: one for one in found}

    def kill(self):
        for process in [*self.family(), self.process]:
            with suppress(psutil.Error):
                process.kill()
        self.process.wait()

    def __repr__(self):
        return f"{self.out}\n{self.err}"


class Jobs:
    def __init__(self, folder):
        self.folder, self.started = folder, []
        shutil.copy(JOB, folder)

    def start(self, command, name=None, **variables):
        self.started.append(Started(command, self.folder, name or f"run-{len(self.started)}", variables))
        return self.started[-1]

    def harness(self, command, *arguments, first="", **variables):
        name = f"run-{len(self.started)}"
        return self.start(harness(command, "--out", name, *arguments, first=first), name, **variables)

    def monitor(self, *arguments, options=(), launcher=PYTHON, **more):
        return self.harness("monitor", *options, "--", *launcher, *arguments, **more)


@pytest.fixture
def jobs(tmp_path):
    opened = Jobs(tmp_path)
    yield opened
    for started in opened.started:
        started.kill()
