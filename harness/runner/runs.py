"""Gives checks the runs that they ask for, each run once."""

import itertools
import re
from functools import partial

from harness import wording
from harness.checks import CHECKS
from harness.checks.training import main_spec
from harness.errors import HarnessError, Unverified
from harness.evidence.instruments import CudaOnCpu
from harness.evidence.run import Ended, Run
from harness.evidence.spec import RunSpec, Setting, Training
from harness.evidence.training import CudaMapped
from harness.launch.fleet import Fleet
from harness.launch.supervisor import Supervisor
from harness.progress import Progress
from harness.runner.logs import Logs
from harness.scenario.job import Job
from harness.torch_compat import MissingName

_ABOUT_CUDA = re.compile(
    r"not compiled with CUDA|no CUDA GPUs|no NVIDIA driver|dummy base class|'CUDA' backend|NCCL built in|_cuda_\w+'"
    r"|CUDA driver version is insufficient|no CUDA-capable device",
    re.IGNORECASE,
)


class JobRuns:
    def __init__(self, job: Job, fleet: Fleet, setting: Setting, logs: Logs, progress: Progress) -> None:
        self.setting = setting
        declared = (CHECKS[name].recorders(job, options, setting) for name, options in job.checks.items())
        self.main = main_spec(job, setting, itertools.chain.from_iterable(declared))
        self.shares_files = fleet.shares_files
        self.so_far: list[Run] = []
        self.asked: list[Run] = []  # with repeats, so that the runner can tell which check used which
        self.maps_cuda = False
        self._fleet, self._logs, self._progress = fleet, logs, progress
        self._known: dict[str, Run] = {}

    def get(self, spec: RunSpec) -> Run:
        key = spec.model_dump_json()
        if key not in self._known:
            self._known[key] = self._run_where_it_can(spec)
            self.so_far.append(self._known[key])
        run = self._known[key]
        self.asked.append(run)
        if obstacle := run.obstacle:
            if obstacle.reason == "harness_error":
                raise HarnessError(f"{obstacle.message}. This is a fault of the harness; the log has its traceback.")
            if obstacle.reason == "missing_torch_name":
                raise MissingName(obstacle.message)
            raise Unverified(obstacle.reason or "unable", obstacle.message, obstacle.hint, obstacle.retry)
        return run

    def share(self, folder: str, with_all: bool) -> None:
        self._fleet.share(folder, with_all)

    def _run_where_it_can(self, spec: RunSpec) -> Run:
        """A script that dies before its first step, or for lack of CUDA, gets one try with the CPU standing in."""
        program = spec.program
        if not (isinstance(program, Training) and program.is_user_script and self.setting.device == "cpu"):
            return self._run(spec)
        mapped_spec = spec.model_copy(update={"program": program.with_instruments(CudaOnCpu())})
        if self.maps_cuda:
            return _noting_cuda(self._run(mapped_spec))
        run = self._run(spec)
        if spec.counts_for_liveness and not run.obstacle and (_gave_up_at_once(run) or _lacking_cuda(run)):
            mapped = self._run(mapped_spec)
            if any(rank.has(CudaMapped) and rank[CudaMapped].was_used for rank in mapped.ranks):
                self.maps_cuda = True
                return _noting_cuda(mapped)
        return _noting_cuda(run)

    def _run(self, spec: RunSpec) -> Run:
        log = partial(self._logs.write, spec.name)
        try:
            return Supervisor(self._fleet, spec, self.setting, log, self._progress.stepped).run()
        except OSError as error:
            raise HarnessError(f"cannot run {wording.count(spec.world_size, 'rank')}: {error}") from error


def _gave_up_at_once(run: Run) -> bool:
    raised = any(rank.ended and rank.ended.how in ("raised", "exited") for rank in run.ranks)
    return raised and not any(rank.steps for rank in run.ranks)


def _lacking_cuda(run: Run) -> list[Ended]:
    endings = (rank.ended for rank in run.ranks if rank.ended)
    return [ended for ended in endings if ended.how == "raised" and _ABOUT_CUDA.search(ended.message)]


def _noting_cuda(run: Run) -> Run:
    """A script that needs a real GPU has no fault for lacking one."""
    for ended in _lacking_cuda(run):
        where = f" at {ended.position.location}" if ended.position and ended.position.location else ""
        ended.how, ended.reason = "unable", "needs_cuda"
        ended.message = f"the script needs CUDA{where} in a way that the CPU cannot stand in for: {ended.message}"
        ended.hint = "Run it on GPUs, with --set backend=nccl."
        ended.retry = ("--set", "backend=nccl")
    return run
