"""What `all_reduce` and `replicas` do on `mlp`, by hand. Give a world size for mp.spawn, or start it with torchrun."""

import gc
import os
import sys
import tempfile

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.optim.optimizer import register_optimizer_step_post_hook

from harness.workloads import train


def check_all_reduce(rank: int, world_size: int) -> None:
    for dtype in (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int32, torch.int64):
        for op in (dist.ReduceOp.SUM, dist.ReduceOp.AVG)[: 1 + dtype.is_floating_point]:
            for size in (1, 2049, (4 << 20) // dtype.itemsize + 1):
                values = torch.full((size,), 2 * rank, dtype=dtype)
                dist.all_reduce(values, op)
                assert (values == (world_size - 1) * (world_size if op == dist.ReduceOp.SUM else 1)).all()


def check_replicas(optimizer: torch.optim.Optimizer, *_: object) -> None:
    own = torch.nn.utils.parameters_to_vector(optimizer.param_groups[0]["params"]).detach()
    first = own.clone()
    dist.broadcast(first, 0)
    assert torch.equal(own, first)


def work(rank: int, world_size: int, meeting: str) -> None:
    os.environ["WORLD_SIZE"] = str(world_size)
    dist.init_process_group("gloo", meeting, rank=rank, world_size=world_size)
    check_all_reduce(rank, world_size)
    register_optimizer_step_post_hook(check_replicas)
    train.train(train.parse(["mlp"]), torch.device("cpu"))
    gc.collect()  # DDP must not outlive its process group
    dist.destroy_process_group()


if __name__ == "__main__":
    if "RANK" in os.environ:
        work(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), "env://")
    else:
        with tempfile.TemporaryDirectory() as folder:
            mp.spawn(work, (int(sys.argv[1]), f"file://{folder}/store"), nprocs=int(sys.argv[1]))
