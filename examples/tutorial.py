"""The script that docs/tutorial.md mends. It runs without an error and its loss falls, but it has three faults."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
torch.manual_seed(0)

features = torch.randn(384, 16)
labels = features[:, :4].argmax(1)
train_set = TensorDataset(features[:256], labels[:256])
test_set = TensorDataset(features[256:], labels[256:])
sampler = DistributedSampler(train_set)
train_loader = DataLoader(train_set, batch_size=16, sampler=sampler)
test_loader = DataLoader(test_set, batch_size=16, sampler=DistributedSampler(test_set, shuffle=False))

model = DistributedDataParallel(nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4)))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

for epoch in range(3):
    model.train()
    for inputs, targets in train_loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), targets)
        loss = loss / dist.get_world_size()
        loss.backward()
        optimizer.step()

    model.eval()
    correct = torch.tensor(0)
    with torch.no_grad():
        for inputs, targets in test_loader:
            correct += (model(inputs).argmax(1) == targets).sum()
    if dist.get_rank() == 0:
        print(f"epoch {epoch}: accuracy {correct.item() / len(test_set):.3f}")

dist.destroy_process_group()
