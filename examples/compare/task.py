"""The model and the data that both implementations train."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

BATCH_SIZE = 16  # for each rank
EPOCHS = 4


def build() -> tuple[nn.Module, TensorDataset]:
    torch.manual_seed(0)
    images = torch.randn(256, 3, 16, 16)
    labels = images.mean((2, 3)).argmax(1)  # the brightest color
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3, bias=False),
        nn.BatchNorm2d(16),
        nn.GELU(),
        nn.Flatten(),
        nn.Linear(16 * 14 * 14, 3),
    )
    return model, TensorDataset(images, labels)
