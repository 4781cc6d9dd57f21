"""What a reader of the verdict has to know of how a script was run."""

from collections.abc import Iterator, Sequence

from harness import wording
from harness.evidence.run import Run
from harness.evidence.spec import JobEnv
from harness.runner import cuda
from harness.runner.attempts import Start
from harness.scenario.job import Job


def start_notes(job: Job, job_env: JobEnv, start: Start, runs: Sequence[Run]) -> Iterator[str]:
    if job.asked_world_size:
        ranks = wording.count(job.world_size, "rank")
        yield f"The script starts {ranks} itself, so a world size of {job.asked_world_size} was not tested."
    if gpus := job_env.shared_gpus:
        how = "NCCL used sockets, so speed was not measured" if job_env.backend == "nccl" else "gloo stood in for NCCL"
        yield f"The ranks of a node shared {wording.count(gpus, 'GPU')}, and {how}."
    if any(rank.overview.lacks_local_rank for run in runs for rank in run.ranks):
        yield "As under torchrun, the script got no --local_rank. If it needs that, add --local_rank={local_rank}."
    if job.why_on_cpu:
        yield f"The ranks could not share a GPU ({job.why_on_cpu}), so they ran on the CPU."
    if start.without_overlay:
        paths = f" to {wording.listing(start.written_paths)}" if start.written_paths else ""
        yield f"No overlay could take the script's writes{paths}, so it ran in a scratch copy."
    if start.maps_cuda:
        has_mixed_precision = any(cuda.mapped(run).mixed_precision for run in runs)
        also = ", in its autocast or GradScaler too" if has_mixed_precision else ""
        yield f"The CPU and gloo stood in for CUDA and NCCL{also}."
        if any(cuda.mapped(run).left_uncompiled for run in runs):
            yield "torch.compile had no effect, so only a check on a GPU covers the compiled code."
    elif any(map(cuda.lost_mixed_precision, runs)):
        yield "Without a GPU, torch switched off the script's CUDA autocast or GradScaler."
