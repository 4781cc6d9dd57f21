"""A correct little training script, whose parts a test replaces."""

import textwrap

_TEMPLATE = """\
import os, random, sys, time
import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Dataset, DistributedSampler, TensorDataset
{init}
rank, world = dist.get_rank(), dist.get_world_size()
{seed}
features = torch.randn(96, 6)
labels = features[:, :3].argmax(1)
{data}
{net}
{wrap}
{optimizer}
{setup}
step = 0
for epoch in range({epochs}):
{epoch}
    for x, y in {batches}:
        step += 1
{before}
        optimizer.zero_grad()
{loss}
{backward}
{update}
{after}
{end}
"""
_PARTS = {
    "init": 'dist.init_process_group("gloo")',
    "seed": "torch.manual_seed(0)",
    "data": "dataset = TensorDataset(features, labels)\nsampler = DistributedSampler(dataset)\n"
    "loader = DataLoader(dataset, 24 // world, sampler=sampler)",
    "net": "net = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 3))",
    "wrap": "model = DDP(net)",
    "optimizer": "optimizer = torch.optim.Adam(model.parameters(), lr=0.01)",
    "setup": "",
    "epochs": "2",
    "epoch": "sampler.set_epoch(epoch)",
    "batches": "loader",
    "before": "",
    "loss": "loss = F.cross_entropy(model(x), y)",
    "backward": "loss.backward()",
    "update": "optimizer.step()",
    "after": "",
    "end": "dist.destroy_process_group()",
}
_DEPTHS = {"epoch": 1, "before": 2, "loss": 2, "backward": 2, "update": 2, "after": 2}


def script(**parts):
    """Unchanged, it takes 8 steps in 2 epochs, with a global batch of 24."""
    assert parts.keys() <= _PARTS.keys()
    filled = {name: textwrap.dedent(str(text)).strip("\n") for name, text in (_PARTS | parts).items()}
    return _TEMPLATE.format(
        **{name: textwrap.indent(text, "    " * _DEPTHS.get(name, 0)) for name, text in filled.items()}
    )


def line_of(source, text):
    """'train.py:N' for the line that holds `text`."""
    (number,) = (number for number, line in enumerate(source.splitlines(), start=1) if text in line)
    return f"train.py:{number}"
