"""Takes a million tiny steps. Prints its memory, its monitor's and the results' size, after a fifth and at the end."""

import json
import os
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
weight = torch.nn.Parameter(torch.ones(4))
optimizer = torch.optim.SGD([weight], lr=1e-9)
(watcher,) = (one for one in psutil.Process().parent().children() if one.pid != os.getpid())
sizes = []
for step in range(1, 1_000_001):
    weight.grad = None
    weight.sum().backward()
    optimizer.step()
    if step in (200_000, 1_000_000):
        disk = sum(path.stat().st_size for path in Path("out").rglob("[!.]*") if path.is_file())
        sizes.append([psutil.Process().memory_info().rss, watcher.memory_info().rss, disk])
print(json.dumps(sizes))
