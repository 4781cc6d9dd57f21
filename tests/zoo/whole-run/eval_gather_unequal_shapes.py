"""Fault: predictions padded to each rank's own longest sequence are all-gathered, so the ranks' shapes differ."""
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler

FIXED = "--fixed" in sys.argv


def collate(rows):
    return nn.utils.rnn.pad_sequence(rows, batch_first=True)


def main():
    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    source = torch.Generator().manual_seed(0)
    rows = [torch.randint(1, 30, (n,), generator=source) for n in torch.randint(4, 40, (160,), generator=source)]
    train, valid = [F.pad(row, (0, 40 - len(row))) for row in rows[:128]], rows[128:]
    sampler = DistributedSampler(train)
    loader = DataLoader(train, batch_size=8, sampler=sampler)
    valid_loader = DataLoader(valid, batch_size=4, sampler=DistributedSampler(valid, shuffle=False), collate_fn=collate)

    torch.manual_seed(18 + rank)
    model = DDP(nn.Sequential(nn.Embedding(30, 16), nn.GELU(), nn.Linear(16, 5)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for x in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(x).flatten(0, 1), x.flatten() % 5).backward()
            optimizer.step()
        predictions = []
        for x in valid_loader:
            with torch.no_grad():
                tags = model(x).argmax(-1)
            if FIXED:
                tags = F.pad(tags, (0, 40 - tags.shape[1]), value=-1)
            gathered = [torch.empty_like(tags) for _ in range(world)]
            dist.all_gather(gathered, tags)
            predictions += gathered


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
