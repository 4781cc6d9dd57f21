"""Decides how to start a script next, from the attempts so far. It starts nothing itself, and keeps no state.

A first attempt can show that the script spawns its own ranks, writes where no overlay is, cannot share its imports, or
needs CUDA. Each such lesson changes the `Start`, and the run is made again. It holds for the job's later runs too.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from harness.evidence.run import Run
from harness.evidence.spec import JobEnv, RunSpec, Spawning, Training
from harness.instruments.cuda_on_cpu import CudaOnCpu, RecordCudaAmp
from harness.instruments.shared_gpus import ShareGpus
from harness.judging.blame import blame
from harness.runner import cuda
from harness.scenario.job import Job

_MOST_ADDED_OVERLAYS = 3  # each costs a start of the script

# first: the script is started as in the job's earlier runs.
# stand-in: the first attempt seemed to lack a GPU, so the CPU stands in for one.
# control: the first attempt crashed and the stand-in got further, so a plain attempt shows whether that was luck.
# recording: the stand-in is not needed, but its attempt has overwritten what the first one recorded.
# more GPUs: one process is told of one GPU, and some scripts refuse to start with fewer than two.
Purpose = Literal["first", "stand-in", "control", "recording", "more GPUs"]


@dataclass(frozen=True)
class Start:
    """How a script is started."""

    purpose: Purpose = "first"
    maps_cuda: bool = False  # the CPU stands in for CUDA
    may_map_cuda: bool = False  # it has yet to be decided whether the script needs that
    gpus_when_alone: int | None = None  # the GPUs that a single process is told of; None until one has run
    spawning: Spawning | None = None
    starts_helpers: bool = False
    shareable_imports: int | None = None
    written_paths: tuple[str, ...] = ()
    without_overlay: bool = False

    @classmethod
    def of(cls, job: Job, job_env: JobEnv) -> "Start":
        choice = job.cuda_on_cpu if job_env.device == "cpu" else "off"
        return cls(maps_cuda=choice == "on", may_map_cuda=choice == "auto")


@dataclass(frozen=True)
class Request:
    job: Job
    job_env: JobEnv
    spec: RunSpec  # as the check asked for it
    known: Start  # from the script's earlier runs

    @property
    def is_script(self) -> bool:
        return isinstance(self.spec.program, Training) and self.spec.program.is_user_script

    @property
    def is_alone(self) -> bool:
        return self.spec.copies or self.spec.world_size == 1

    def spec_for(self, start: Start) -> RunSpec:
        program = self.spec.program
        if not (isinstance(program, Training) and program.is_user_script):
            return self.spec
        learnt = {
            "spawning": start.spawning,
            "starts_helpers": start.starts_helpers,
            "shareable_imports": start.shareable_imports,
            "written_paths": list(start.written_paths),
            "without_overlay": start.without_overlay,
        }
        program = (program.without_recordings() if start.purpose == "control" else program).model_copy(update=learnt)
        if start.maps_cuda:
            program = program.with_instruments(CudaOnCpu(gpus=start.gpus_when_alone if self.is_alone else None))
        elif self.job_env.device == "cpu":
            program = program.with_instruments(RecordCudaAmp())
        elif self.job_env.shared_gpus and not self.is_alone:
            program = program.with_instruments(ShareGpus(gpus=self.job_env.shared_gpus))
        return self.spec.model_copy(update={"program": program})


@dataclass(frozen=True)
class Attempt:
    start: Start
    run: Run
    in_parallel: bool = False  # other runs were going at the same time


@dataclass(frozen=True)
class Settled:
    run: Run  # the one that the checks judge
    known: Start  # for the script's later runs


def next_attempt(request: Request, attempts: Sequence[Attempt]) -> Start | Settled | Job:
    """Returns a Start to try, the run that counts, or another Job if the script needs another world size or device.

    A run that failed beside other runs is first repeated alone, since they may have collided on a port or a file.
    """
    if not attempts:
        return request.known
    last = attempts[-1]
    if last.in_parallel and not (last.run.complete or last.run.inability):
        return last.start
    start = _adapted_start(request.job, last.start, last.run) if request.is_script else last.start
    if all(start != attempt.start for attempt in attempts):
        return start
    decided = _decide_on_gpus(request, start, attempts) if request.is_script else Settled(last.run, start)
    return _finalize(request, decided, attempts) if isinstance(decided, Settled) else decided


def _adapted_start(job: Job, start: Start, run: Run) -> Start:
    """Returns the start, changed to suit what this run has shown of the script's imports, writes or processes.

    For example, a script that called mp.spawn is next started once, as the parent of the ranks.
    """
    limits = [rank.ended.shareable_imports for rank in run.ranks if rank.ended]
    if known_limits := [limit for limit in limits if limit is not None]:
        return replace(start, shareable_imports=min(known_limits))
    if not (unable := run.inability):
        return start
    if unable.reason == "write_refused" and any(
        rank.protected and rank.protected.protection == "overlay" for rank in run.ranks
    ):
        # The next attempt has an overlay there too. Where that has not helped, it runs in a mirror.
        path, paths = unable.refused_path, start.written_paths
        if path is None or path in paths or len(paths) == _MOST_ADDED_OVERLAYS:
            return replace(start, without_overlay=True)
        return replace(start, written_paths=(*paths, path))
    if unable.reason == "parent_is_rank":
        return replace(start, spawning=None, starts_helpers=True)
    if unable.spawning and not unable.spawning.ranks:
        if job.nodes > 1:  # a parent serves one node, so the processes can only be helpers
            return replace(start, starts_helpers=start.starts_helpers or unable.spawning.may_be_helper)
        return replace(start, spawning=Spawning(target=unable.spawning.target, helpers=unable.spawning.helpers))
    return start


def _decide_on_gpus(request: Request, start: Start, attempts: Sequence[Attempt]) -> Start | Settled:
    """Returns a further attempt that tells the script of other GPUs, or else the run that counts.

    Whether the CPU must stand in for CUDA is decided on a run that counts for `liveness`. A single process under the
    stand-in is told of one GPU. If it then takes no step, it is tried again with as many as the ranks of a node had.
    """
    known, last = request.known, attempts[-1].run
    if start.purpose in ("recording", "more GPUs"):
        return Settled(last, start)
    if known.may_map_cuda and not known.maps_cuda and request.spec.counts_for_liveness:
        return _decide_on_stand_in(request, start, {attempt.start.purpose: attempt for attempt in attempts})
    if known.maps_cuda and request.is_alone and known.gpus_when_alone is None:
        if last.inability or any(rank.steps for rank in last.ranks):
            return Settled(last, replace(start, gpus_when_alone=1))
        return replace(start, purpose="more GPUs", gpus_when_alone=request.job.world_size // request.job.nodes)
    return Settled(last, start)


def _decide_on_stand_in(request: Request, start: Start, latest: dict[Purpose, Attempt]) -> Start | Settled:
    """Returns the next attempt that shows whether the CPU must stand in for CUDA, or the run that counts.

    The stand-in is kept only if the script needs it, since it changes what the script sees. A script that dies on
    `.cuda()` needs it. One that says `"cuda" if available else "cpu"` and trains does not. If the first attempt crashed
    for no clear reason and the stand-in got further, a control run without it rules out luck.
    """
    first = latest["first"].run
    wants_cuda = cuda.may_want_cuda(first)
    if not (wants_cuda or cuda.lost_mixed_precision(first) or cuda.trains_apart(first)):
        return Settled(first, start)
    if "stand-in" not in latest:
        return replace(start, purpose="stand-in", maps_cuda=True)
    stood_in = latest["stand-in"].run
    used = cuda.mapped(stood_in)
    if not wants_cuda:  # it trained, but without its mixed precision or without keeping the ranks together
        is_better = cuda.lost_mixed_precision(first) or not cuda.trains_apart(stood_in)
        is_needed = is_better and stood_in.complete and any(rank.steps for rank in stood_in.ranks)
    elif first.complete or first.inability or cuda.is_about_cuda(first):
        is_no_better = stood_in.complete and first.complete and cuda.may_want_cuda(stood_in) and not used.was_used
        is_needed = (used.was_asked or used.was_used or start.spawning is not None) and not is_no_better
    elif not cuda.got_further(stood_in, first):
        is_needed = used.was_used
    elif "control" not in latest:
        return replace(start, purpose="control", maps_cuda=False)
    elif cuda.got_further(latest["control"].run, first):
        is_needed, first = False, replace(first, crashed_only_once=True)
    else:
        is_needed = used.was_used or used.was_asked
    start = replace(start, maps_cuda=is_needed, may_map_cuda=wants_cuda)
    if is_needed:
        return Settled(stood_in, start)
    start = replace(start, spawning=latest["first"].start.spawning)
    if first.complete and request.spec.recording_folders:
        return replace(start, purpose="recording")
    return Settled(first, start)


def _finalize(request: Request, found: Settled, attempts: Sequence[Attempt]) -> Settled | Job:
    """Returns the run as the checks are to see it, or the job to start in place of this one.

    A failure that comes from lacking a GPU, or from sharing one, is marked as no fault of the script. The job starts
    again if the script spawns a fixed number of ranks, or if it cannot share a GPU and may use the CPU.
    """
    job, job_env, run, known = request.job, request.job_env, found.run, replace(found.known, purpose="first")
    early = attempts[0]
    if early.in_parallel and run.complete and not (early.run.complete or early.run.inability):
        run = replace(run, failure_in_parallel=blame(early.run)[0].message)
    if not request.is_script:
        is_sharing = job_env.backend == "nccl" and job_env.shared_gpus
        return Settled(cuda.without_blame_for_sharing(run, job_env.backend) if is_sharing else run, known)
    is_of_all_ranks = request.spec.counts_for_liveness
    spawned = run.inability.spawning.ranks if run.inability and run.inability.spawning else None
    if is_of_all_ranks and spawned and spawned != job.world_size and not job.asked_world_size:
        return replace(job, world_size=spawned, asked_world_size=job.world_size)
    if job_env.device == "cpu":
        # Under the stand-in, a failed test for GPUs normally means that the CPU cannot stand in. A single reference
        # process is the exception: the ranks passed that test, so it only objects to running alone.
        stood_in = known.maps_cuda and (is_of_all_ranks or not request.is_alone)
        run = cuda.without_blame_for_cpu(run, stood_in)
    elif (
        (job_env.backend == "gloo" or job_env.shared_gpus)
        and is_of_all_ranks
        and (why := cuda.why_sharing_failed(run, job_env.backend))
    ):
        if job.device == "auto" and job.backend != "nccl":
            return replace(job, device="cpu", why_on_cpu=why)
        run = cuda.without_blame_for_sharing(run, job_env.backend)
    return Settled(run, known)
