"""A check of your own, for the `python` check. It runs on every rank, inside a process group."""

import torch
from torch.nn.parallel import DistributedDataParallel


def gradients_are_averaged(rank, world_size, device):
    model = DistributedDataParallel(torch.nn.Linear(1, 1, bias=False).to(device))
    model(torch.full((1, 1), rank + 1.0, device=device)).sum().backward()

    # Each rank's own gradient is its input, so their mean is that of 1, 2, ..., world_size.
    gradient = model.module.weight.grad.item()
    expected = (world_size + 1) / 2
    assert abs(gradient - expected) < 1e-5 * expected, f"the gradient is {gradient}, not {expected}"

    return {"gradient": gradient}  # a returned dict becomes the check's metrics
