"""The same training with Lightning Fabric, which supplies the sampler and sets its epoch."""

import os

import torch
from lightning.fabric import Fabric
from task import BATCH_SIZE, EPOCHS, build
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

fabric = Fabric(accelerator="cpu", strategy="ddp", devices=int(os.environ["WORLD_SIZE"]))
fabric.launch()
fabric.seed_everything(0)  # Fabric's sampler takes its seed from this
model, dataset = build()
model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=1e-3))
loader = fabric.setup_dataloaders(DataLoader(dataset, BATCH_SIZE, shuffle=True))

for _ in range(EPOCHS):
    for images, labels in loader:
        optimizer.zero_grad()
        fabric.backward(cross_entropy(model(images), labels))
        optimizer.step()
