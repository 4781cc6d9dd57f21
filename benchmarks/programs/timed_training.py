"""`timed_training.py FILE BATCH` trains 10.5M parameters, and writes its own median step time to the file."""

import itertools
import statistics
import sys
import time
from pathlib import Path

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
    model(torch.randn(int(sys.argv[2]), 1024)).square().mean().backward()
    optimizer.step()
    clock.append(time.perf_counter())
if dist.get_rank() == 0:
    Path(sys.argv[1]).write_text(str(statistics.median(end - start for start, end in itertools.pairwise(clock[2:]))))
dist.barrier()
