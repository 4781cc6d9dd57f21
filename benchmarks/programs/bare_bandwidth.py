"""Prints the bus bandwidth of all_reduce at 16 MiB, in GB/s."""

import time

import torch
import torch.distributed as dist

BYTES, WARMUP, ITERATIONS = 16 << 20, 3, 100

dist.init_process_group("gloo")
values, ranks = torch.zeros(BYTES // 4), dist.get_world_size()
for _ in range(WARMUP):
    dist.all_reduce(values)
dist.barrier()
started = time.perf_counter()
for _ in range(ITERATIONS):
    dist.all_reduce(values)
seconds = (time.perf_counter() - started) / ITERATIONS
if dist.get_rank() == 0:
    print("measured:", BYTES / seconds / 1e9 * 2 * (ranks - 1) / ranks)
dist.destroy_process_group()
