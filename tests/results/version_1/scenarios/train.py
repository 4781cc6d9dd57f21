"""Rank 1 raises after its second step."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(1, 5):
    model(torch.randn(4, 4)).sum().backward()
    optimizer.step()
    if dist.get_rank() == 1 and step == 2:
        raise ValueError("a damaged sample")
