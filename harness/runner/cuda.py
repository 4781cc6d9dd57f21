"""Tells a script that lacks CUDA, or a call that gloo lacks, from a script that has a fault."""

from collections.abc import Callable
from dataclasses import replace

from harness import torch_messages
from harness.evidence.run import Ended, Run
from harness.instruments.cuda_on_cpu import CudaAmp, CudaMapped
from harness.instruments.weights import Weights
from harness.judging.ranks import tensors_of


def may_want_cuda(run: Run) -> bool:
    """Whether the run behaved as a script written for CUDA does on a machine without a GPU.

    The signs are an error about CUDA, an end before the first step, ranks that trained without communicating, or
    another number of ranks than was asked for, as from `mp.spawn(train, nprocs=torch.cuda.device_count())`.
    """
    if run.inability:
        return run.inability.reason in ("fixed_world_size", "other_world_size")
    if is_about_cuda(run):
        return True
    if not any(rank.steps for rank in run.ranks):
        return run.complete or bool(_failures(run))
    return len(run.ranks) > 1 and not any(rank.overview.communicated for rank in run.ranks)


def trains_apart(run: Run) -> bool:
    """Whether the ranks trained models of their own, without DDP: no weight that the steps changed is equal on two.

    A script may do so only when it finds no GPU, as with `if not torch.cuda.is_available(): strategy = "single"`.
    """
    if len(run.ranks) < 2 or not run.complete or not all(rank.steps for rank in run.ranks):
        return False
    one, other = run.ranks[:2]
    if any(step.ddp_synced is not None for step in one.steps) or any(info.sharded for info in tensors_of(one).values()):
        return False
    initial = one.steps[0][Weights].initial
    ours, theirs = (rank.steps[-1][Weights].parameters for rank in (one, other))
    trained = [name for name in initial.keys() & ours.keys() & theirs.keys() if ours[name] != initial[name]]
    return bool(trained) and all(ours[name] != theirs[name] for name in trained)


def lost_mixed_precision(run: Run) -> bool:
    return any(rank.has(CudaAmp) and rank[CudaAmp].was_switched_off for rank in run.ranks)


def is_about_cuda(run: Run) -> bool:
    return any(_lacks_cuda(ended) or ended.wants_gpu or _lacks_nccl(ended) for ended in _failures(run))


def mapped(run: Run) -> CudaMapped:
    """What the stand-in did on any rank."""
    records = [rank[CudaMapped] for rank in run.ranks if rank.has(CudaMapped)]
    return CudaMapped(**{name: any(getattr(record, name) for record in records) for name in CudaMapped.model_fields})


def got_further(run: Run, failed: Run) -> bool:
    return run.complete or sum(len(rank.steps) for rank in run.ranks) > sum(len(rank.steps) for rank in failed.ranks)


def without_blame_for_cpu(run: Run, stood_in: bool) -> Run:
    """Returns the run with each failure that a real GPU or NCCL would have avoided marked as `unable`.

    The checks are then unverified, and not failed. "Torch not compiled with CUDA enabled" and a call that gloo lacks
    always count. With `stood_in`, so do the script's own failed test for a GPU and a kernel that the CPU lacks.
    """

    def judged(ended: Ended) -> Ended:
        where = f" at {ended.position.location}" if ended.position and ended.position.location else ""
        if _lacks_nccl(ended):
            reason, what = "needs_nccl", f"makes a call{where} that gloo does not have"
        elif stood_in and (ended.wants_gpu or _lacks_cuda(ended) or _lacks_kernel(ended, mapped(run).mixed_precision)):
            reason, what = "needs_cuda", f"needs CUDA{where} in a way that the CPU cannot stand in for"
        elif _lacks_cuda(ended):
            reason, what = "needs_cuda", f"needs CUDA{where}"
        else:
            return ended
        message, hint = f"the script {what}: {ended.message}", "Run it on GPUs, with --set backend=nccl."
        return _unable(ended, reason, message, hint, ("--set", "backend=nccl"))

    return _with_failures(run, judged)


def why_sharing_failed(run: Run, backend: str) -> str | None:
    """Returns the first line of a rank's error, if a GPU of its own or NCCL might have avoided that error."""
    errors = (ended.message for ended in _failures(run) if _is_due_to_sharing(ended, backend))
    return next((error.partition("\n")[0][:200] for error in errors), None)


def without_blame_for_sharing(run: Run, backend: str) -> Run:
    def judged(ended: Ended) -> Ended:
        if not _is_due_to_sharing(ended, backend):
            return ended
        message = f"the ranks cannot run on shared GPUs: {ended.message}"
        hint = "Run it with a GPU for each rank, or on the CPU."
        return _unable(ended, "needs_nccl", message, hint, ("--set", "device=cpu"))

    return _with_failures(run, judged)


def _unable(ended: Ended, reason: str, message: str, hint: str, retry: tuple[str, ...]) -> Ended:
    return ended.model_copy(
        update={"how": "unable", "reason": reason, "message": message, "hint": hint, "retry": retry}
    )


def _with_failures(run: Run, judged: Callable[[Ended], Ended]) -> Run:
    ranks = [
        replace(rank, ended=judged(rank.ended)) if rank.ended and rank.ended.is_failure else rank for rank in run.ranks
    ]
    return replace(run, ranks=ranks)


def _failures(run: Run) -> list[Ended]:
    return [rank.ended for rank in run.ranks if rank.ended and rank.ended.is_failure]


def _lacks_cuda(ended: Ended) -> bool:
    return torch_messages.NO_CUDA.occur_in(ended.message)


def _lacks_nccl(ended: Ended) -> bool:
    return ended.wants_nccl or torch_messages.NOT_IN_GLOO.occur_in(ended.message)


def _is_due_to_sharing(ended: Ended, backend: str) -> bool:
    is_of_gloo = backend == "gloo" and (_lacks_nccl(ended) or torch_messages.BYPASSES_STAND_IN.occur_in(ended.message))
    return is_of_gloo or torch_messages.SHARING_A_GPU.occur_in(ended.message)


def _lacks_kernel(ended: Ended, under_autocast: bool) -> bool:
    """Whether an operator refused CPU tensors, or dtypes clashed because the CPU's autocast differs from CUDA's."""
    is_mixed = under_autocast and torch_messages.MIXED_DTYPES.occur_in(ended.message)
    return is_mixed or torch_messages.REFUSES_CPU.occur_in(ended.message)
