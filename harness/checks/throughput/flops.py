"""The FLOPs that a sample costs, and the peak that they are held against."""

from collections import Counter
from dataclasses import replace

from harness.checks.base import Runs
from harness.checks.training import tensors_of, training
from harness.errors import Unverified
from harness.evidence.instruments import RecordFlops, RecordSamples
from harness.evidence.run import RankEvidence, Run
from harness.evidence.spec import RunSpec
from harness.evidence.training import Flops, Precision, Samples
from harness.scenario.job import BuiltIn, Job


def per_sample(job: Job, runs: Runs, main: Run) -> float | None:
    """Counted in a run of its own, on the unsplit model, because counting slows every op down."""
    workload = job.workload
    if isinstance(workload, BuiltIn):  # the whole batch may not fit on one device
        workload = replace(workload, global_batch=workload.global_batch // job.data_parallel_size)
    optimizers = len({step.optimizer for step in main.ranks[0].steps})
    program = training(job, runs.setting, workload, world_size=1, steps=optimizers).with_instruments(
        RecordFlops(), RecordSamples()
    )
    try:
        steps = runs.get(RunSpec(name="flops", world_size=1, program=program, counts_for_liveness=False)).ranks[0].steps
    except Unverified:
        return None
    samples = sum(step[Samples].count for step in steps)
    return sum(step[Flops].count for step in steps) / samples if samples else None


def known_peak(rank: RankEvidence) -> float | None:
    """The device's peak in the dtype that the model's matrix products ran in."""
    peaks: dict[str, float] = rank.environment.get("peak_flops", {})
    sizes: Counter[str] = Counter()
    for info in tensors_of(rank).values():
        sizes[info.dtype] += info.bytes
    dtype = rank[Precision].autocast or max(sizes, key=sizes.__getitem__, default="")
    if dtype == "float32" and "tf32" in peaks and rank.ended and rank.ended.settings.get("matmul_tf32"):
        dtype = "tf32"
    return peaks.get(dtype)
