"""Trains 10.5M parameters under DDP in steps of about 250 ms. Prints the step time, and the monitor's share of it."""

import json
import sys
import time

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

STEPS = 60
dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(nn.Sequential(*(nn.Linear(512, 512) for _ in range(40))))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
loader = DataLoader(TensorDataset(torch.randn(192 * (STEPS + 5), 512)), 192)

in_hooks = 0.0
if hooks := sys.modules.get("_harness_monitor.live.in_rank.hooks"):
    guarded = hooks._guarded

    def timed(*args):
        global in_hooks
        began = time.thread_time()
        result = guarded(*args)
        in_hooks += time.thread_time() - began
        return result

    hooks._guarded = hooks._recorder._guarded = timed


def spent():
    """By the hooks and the reporting thread of this rank, and by the node's monitor."""
    if not hooks:
        return time.perf_counter(), 0, 0, 0
    thread = time.clock_gettime(time.pthread_getcpuclockid(hooks._reporter._thread.ident))
    launcher = psutil.Process().parent()
    (watcher,) = (one for one in launcher.parent().children() if one != launcher)
    return time.perf_counter(), in_hooks, thread, sum(watcher.cpu_times()[:2])


for step, (batch,) in enumerate(loader):
    if step == 5:
        before = spent()
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
if dist.get_rank() == 0:
    print(json.dumps([(now - then) / STEPS for now, then in zip(spent(), before, strict=True)]))
dist.destroy_process_group()
