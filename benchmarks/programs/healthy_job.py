"""For each seed that it is given, runs a correct DDP job of 3 ranks, with a step time and saves of its own."""

import os
import random
import sys
import tempfile
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn


def train(rank, folder, seed):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=3)
    choices = random.Random(seed)
    pause, width, save_every = choices.choice([0.08, 0.12, 0.2]), choices.choice([32, 256]), choices.choice([25, 60])
    net = nn.Sequential(nn.Linear(64, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Linear(width, 8))
    model = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(1, int(14 / pause)):
        time.sleep(pause * random.uniform(0.7, 1.3))
        x = torch.randn(32, 64)
        loss = nn.functional.cross_entropy(model(x), x[:, :8].argmax(1))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            dist.all_reduce(loss.detach())
        if step % save_every == 0:
            if rank == 0:
                torch.save(net.state_dict(), f"{folder}/model.pt")
                time.sleep(0.3)
            dist.barrier()
    dist.barrier()
    dist.destroy_process_group()


# On crowded cores, gloo's thread otherwise preempts the holder of a lock, and then spins on that lock.
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
torch.optim.SGD([nn.Parameter(torch.ones(1))])  # so that the ranks share what an optimizer imports
for argument in sys.argv[1:]:
    with tempfile.TemporaryDirectory() as temporary:
        mp.start_processes(train, (temporary, int(argument)), 3, start_method="fork")
