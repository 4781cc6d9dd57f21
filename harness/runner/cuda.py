"""Tells a script that failed for lack of CUDA from one that has a fault."""

import re

from harness.evidence.run import Ended, Run

_LACKS_CUDA = re.compile(
    r"not compiled with CUDA|no CUDA GPUs|no NVIDIA driver|dummy base class|'CUDA' backend|NCCL built in|_cuda_\w+'"
    r"|CUDA driver version is insufficient|no CUDA-capable device",
    re.IGNORECASE,
)


def may_need_cuda(run: Run) -> bool:
    raised = any(rank.ended and rank.ended.how in ("raised", "exited") for rank in run.ranks)
    return (raised and not any(rank.steps for rank in run.ranks)) or is_about_cuda(run)


def is_about_cuda(run: Run) -> bool:
    return bool(_lacking_cuda(run))


def got_further(run: Run, failed: Run) -> bool:
    return run.complete or sum(len(rank.steps) for rank in run.ranks) > sum(len(rank.steps) for rank in failed.ranks)


def excuse_lack_of_cuda(run: Run) -> Run:
    """A script that needs a real GPU has no fault for lacking one."""
    for ended in _lacking_cuda(run):
        where = f" at {ended.position.location}" if ended.position and ended.position.location else ""
        ended.how, ended.reason = "unable", "needs_cuda"
        ended.message = f"the script needs CUDA{where} in a way that the CPU cannot stand in for: {ended.message}"
        ended.hint, ended.retry = "Run it on GPUs, with --set backend=nccl.", ("--set", "backend=nccl")
    return run


def _lacking_cuda(run: Run) -> list[Ended]:
    endings = (rank.ended for rank in run.ranks if rank.ended)
    return [ended for ended in endings if ended.how == "raised" and _LACKS_CUDA.search(ended.message)]
