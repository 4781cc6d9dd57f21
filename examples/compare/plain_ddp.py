"""Trains with DistributedDataParallel and nothing else."""

import torch
import torch.distributed as dist
from task import BATCH_SIZE, EPOCHS, build
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
model, dataset = build()
model = DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
sampler = DistributedSampler(dataset, seed=0)
loader = DataLoader(dataset, BATCH_SIZE, sampler=sampler)

for epoch in range(EPOCHS):
    sampler.set_epoch(epoch)
    for images, labels in loader:
        optimizer.zero_grad()
        cross_entropy(model(images), labels).backward()
        optimizer.step()
dist.destroy_process_group()
