"""`timed_training.py BATCH` trains 10.5M parameters, and prints its own median step time."""

import itertools
import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
torch.manual_seed(0)
layers = [layer for _ in range(10) for layer in (nn.Linear(1024, 1024), nn.GELU())]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(dist.get_rank())

clock = []
for _ in range(19):  # below the step limit, so that it ends by itself when it is observed
    optimizer.zero_grad()
    model(torch.randn(int(sys.argv[1]), 1024)).square().mean().backward()
    optimizer.step()
    clock.append(time.perf_counter())
if dist.get_rank() == 0:
    print("measured:", statistics.median(end - start for start, end in itertools.pairwise(clock[2:])), flush=True)
dist.barrier()
