"""What each of four real ranks does, in order. The tests judge what these functions return."""

import math
import random
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from harness.metrics import MetricLog, sync_reduce
from harness.seeding import seed_everything, seed_worker, setup
from harness.throughput import ThroughputMonitor

CASES = []


def case(function):
    CASES.append(function)
    return function


def error_of(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except (RuntimeError, ValueError) as error:
        return str(error)
    return None


def plain(tensor):
    return [str(tensor.dtype).removeprefix("torch."), tensor.tolist()]


def floats(metrics):
    return {key: value.item() for key, value in metrics.items()}


def draws(_=None):
    return [random.random(), np.random.rand(), torch.rand(()).item()]


def own_pair():
    return dist.new_subgroups(2)[0]


@case
def joining(rank):
    refusal = error_of(setup, 7, model_parallel_size=3)
    joined_by_refusal = dist.is_initialized()
    run = setup(7, model_parallel_size=2)
    return {
        "refusal": refusal,
        "joined_by_refusal": joined_by_refusal,
        "device": str(run.device),
        "should_log": run.should_log,
        "groups": [dist.get_process_group_ranks(run.mesh.get_group(name)) for name in ("data", "model")],
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "draws": draws(),
        "other_backend": error_of(setup, 7, backend="nccl"),
    }


@case
def workers(rank):
    def epochs(count):
        loader = torch.utils.data.DataLoader(range(2), num_workers=2, collate_fn=draws, worker_init_fn=seed_worker)
        return [list(loader) for _ in range(count)]

    setup(7, model_parallel_size=2)
    split = epochs(2)
    seed_everything(7)
    return {"split": split, "one_seed": epochs(1)}


@case
def reductions(rank):
    table = torch.arange(6.0).reshape(2, 3) + rank
    original = table.clone()
    square = torch.arange(4.0).reshape(2, 2)
    with_nan = torch.where(torch.arange(5) == rank, math.nan, float(rank))
    half = torch.full((2,), 60000.0, dtype=torch.float16)
    wide = torch.ones(2, dtype=torch.float64, requires_grad=True)
    with torch.inference_mode():
        in_inference = sync_reduce(torch.ones(2))
    return {
        "numbers": [sync_reduce(rank + 1, op) for op in ("sum", "mean", "AVG", "min", dist.ReduceOp.MAX)],
        "huge": sync_reduce(2**70 + rank),
        "mixed_numbers": float(sync_reduce([0, 0.5, np.float32(0.25), torch.tensor(1)][rank])) == 1.75,
        "mixed_tensors": sync_reduce(torch.ones(2, dtype=torch.int32 if rank else torch.float32)).tolist(),
        "int8_sum": plain(sync_reduce(torch.tensor([100, -100], dtype=torch.int8))),
        "int64_sum": plain(sync_reduce(torch.tensor([2**60 + rank]))),
        "int_mean": plain(sync_reduce(torch.tensor([rank, -rank], dtype=torch.int16), "mean")),
        "bool_max": plain(sync_reduce(torch.tensor([rank == 2, False]), "max")),
        "half_mean": plain(sync_reduce(half, "mean")),
        "half_sum": plain(sync_reduce(half)),
        "half_scalar_sum": plain(sync_reduce(half[0])),
        "strided": sync_reduce(table[:, ::2]).tolist(),
        "transposed": sync_reduce(square.T.contiguous().T if rank % 2 else square).tolist(),
        "empty": plain(sync_reduce(torch.ones(0), "min")),
        "nan": [str(sync_reduce(with_nan, op).tolist()) for op in ("min", "max")],
        "nan_number": str(sync_reduce(math.nan if rank == 2 else 1.0, "max")),
        "detached": not sync_reduce(wide).requires_grad,
        "inputs_kept": torch.equal(table, original) and wide.tolist() == [1, 1],
        "inference": in_inference.tolist(),
    }


@case
def unlike_reductions(rank):
    first_pair = dist.new_group([0, 1])
    return {
        "shape": error_of(sync_reduce, torch.ones(3 if rank == 2 else 2)),
        "op": error_of(sync_reduce, 1, "max" if rank == 1 else "sum"),
        "outsider": error_of(sync_reduce, 1, group=first_pair),
        "afterwards": sync_reduce(torch.tensor([rank]), group=own_pair()).item(),
    }


@case
def uneven_epochs(rank):
    """Rank r has r + 1 batches of r + 1 samples."""
    log, epochs = MetricLog(), []
    for epoch in range(2):
        samples = torch.arange((rank + 1.0) ** 2) + 10 * rank + 100 * epoch
        steps = []
        for batch in samples.split(rank + 1):
            log.log("loss", batch.mean(), on_step=True, sync=True, weight=len(batch))
            log.log("count", len(batch), reduce_fx="sum", sync=True, op="sum")
            log.log("peak", batch.max(), reduce_fx=torch.max, sync=True, op="max")
            log.log(f"own_{rank}", rank)
            steps.append(floats(log.end_step()))
        epochs.append({"samples": samples.tolist(), "steps": steps, "epoch": floats(log.end_epoch())})
    return epochs


@case
def groups_and_graphs(rank):
    pair, log = own_pair(), MetricLog()
    leaf = torch.tensor(float(rank), requires_grad=True)
    log.log("pair", rank, sync=True, group=pair)
    log.log("sparse", math.nan if rank == 0 else rank, sync=True, weight=int(rank > 0))
    log.log("graph", leaf * 2, sync=True, keep_graph=True)
    metrics = log.end_epoch()
    metrics["graph"].backward()
    results = {**floats(metrics), "gradient": leaf.grad.item()}
    if rank >= 2:
        log = MetricLog(pair)
        log.log("pair_alone", rank, sync=True)
        results.update(floats(log.end_epoch()))
    if rank == 0:
        log = MetricLog(local=True)
        log.log("local", 5)
        results.update(floats(log.end_epoch()))
    return results


@case
def disagreements(rank):
    def error(names, *, end="end_epoch", **options):
        log = MetricLog()
        for name in names:
            log.log(name, 1.0, **{"sync": True, **options})
        return error_of(getattr(log, end))

    return {
        "typo": error(["los" if rank == 3 else "loss"]),
        "nothing": error(["loss"] if rank == 0 else []),
        "unsynced": error(["loss"], sync=rank != 1),
        "options": error(["loss"], op="sum" if rank == 2 else "mean"),
        "step": error(["loss"] if rank == 0 else [], on_step=True, end="end_step"),
        "while_waiting": error(
            ["loss"] if rank == 0 else [], on_step=True, end="end_step" if rank < 2 else "end_epoch"
        ),
        "afterwards": sync_reduce(1),
    }


@case
def monitoring(rank):
    logger = mock.Mock(spec=["log_metrics"])
    monitor = ThroughputMonitor([logger], window_size=2)
    for step in (1, 2):
        monitor.update(time=step, batches=step, samples=8 * step)
    return {"total": monitor.compute_and_log()["samples_per_sec"], "logged": logger.log_metrics.call_count}
