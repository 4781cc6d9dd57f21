"""Seeded synthetic tasks, and a loader that gives the same global batches at every world size."""

from collections.abc import Iterator

import torch
from torch import Generator, Tensor
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from harness.workloads.models import CLASSES, COLORS, FEATURES, SEQUENCE_LENGTH, VOCABULARY
from harness.workloads.shapes import Sizes

STEPS_PER_EPOCH = 8


class BlockSampler(DistributedSampler[int]):
    """Gives each rank one contiguous block of every global batch, where the base class deals samples in turn.

    A rank's outputs are then a slice of the one-process reference's, whatever the world size.
    """

    def __iter__(self) -> Iterator[int]:
        order = torch.randperm(self.total_size, generator=Generator().manual_seed(self.seed + self.epoch))
        return iter(order.view(STEPS_PER_EPOCH, self.num_replicas, -1)[:, self.rank].flatten().tolist())


def synthetic_dataset(name: str, size: Sizes, global_batch: int, seed: int) -> TensorDataset:
    """One epoch of whole batches, so nothing is padded or dropped."""
    count = STEPS_PER_EPOCH * global_batch
    generator = Generator().manual_seed(seed)
    if name == "transformer":
        return TensorDataset(*_ciphered_tokens(count, generator))
    if name == "convnet":
        return TensorDataset(*_noisy_prototypes(count, (COLORS, size.image_size, size.image_size), generator))
    return TensorDataset(*_noisy_prototypes(count, (FEATURES,), generator))


def batches(dataset: TensorDataset, shares: int, share: int, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Share number `share` of each global batch, epoch after epoch."""
    sampler = BlockSampler(dataset, num_replicas=shares, rank=share, seed=seed)
    # With a generator of its own, the loader leaves the global one alone when an epoch starts.
    loader = DataLoader(
        dataset, len(sampler) // STEPS_PER_EPOCH, sampler=sampler, generator=Generator().manual_seed(seed)
    )
    while True:
        yield from loader
        sampler.set_epoch(sampler.epoch + 1)


def _noisy_prototypes(count: int, shape: tuple[int, ...], generator: Generator) -> tuple[Tensor, Tensor]:
    """Each class has a vector, or for images a color, and a sample is that under noise."""
    prototypes = torch.randn(CLASSES, shape[0], *(1 for _ in shape[1:]), generator=generator)
    labels = torch.randint(CLASSES, (count,), generator=generator)
    return prototypes[labels] + torch.randn(count, *shape, generator=generator), labels


def _ciphered_tokens(count: int, generator: Generator) -> tuple[Tensor, Tensor]:
    """A position's label is the cipher of its token; at every fourth, of the token before, which takes attention."""
    cipher = torch.randperm(VOCABULARY, generator=generator)
    tokens = torch.randint(VOCABULARY, (count, SEQUENCE_LENGTH), generator=generator)
    source = tokens.clone()
    source[:, 3::4] = tokens[:, 2::4]
    return tokens, cipher[source]
