"""Digests of the samples in a batch."""

from collections.abc import Sequence

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from harness.evidence.training import Elements
from harness.rank.observer import tensors

_MOST_ROWS = 8192
_PADDING_CANDIDATES = 4


def inputs_in(value: object) -> list[Tensor]:
    """The tensors that hold data: not scalars, and not the outputs of another part of the model."""
    found = (leaf for leaf in tensors.leaves(value) if leaf.grad_fn is None and not leaf.is_nested)
    return [tensors.local(leaf) for leaf in found if leaf.dim() and leaf.numel() and leaf.layout == torch.strided]


def rows(inputs: Sequence[Tensor]) -> list[int]:
    """A digest for each sample, over all the tensors that are as long as the first."""
    if not inputs:
        return []
    count = len(inputs[0])
    columns = [tensors.raw(tensor) for tensor in inputs if len(tensor) == count]
    found = [0] * (count if count <= _MOST_ROWS else 1)
    for column in columns:
        lines = column.reshape(len(found), -1)
        found = [xxhash.xxh3_64_intdigest(line.data, seed) for line, seed in zip(lines, found, strict=True)]
    return found


def add_elements(bag: Elements, tensor: Tensor) -> None:
    hashes = _mixed((tensor.abs() if tensor.is_complex() else tensor).double().cpu().numpy().ravel() + 0.0)
    values, counts = np.unique(hashes[-(1 << 16) :], return_counts=True)
    common = [*_mixed(np.zeros(1)).tolist(), *values[np.argsort(-counts)[:_PADDING_CANDIDATES]].tolist()]
    bag.count += hashes.size
    bag.checksum = (bag.checksum + int(hashes.sum(dtype=np.uint64))) % 2**64
    bag.edges = sorted({*bag.edges, *common})
    if list(tensor.shape[1:]) not in bag.row_shapes:
        bag.row_shapes.append(list(tensor.shape[1:]))


def _mixed(values: NDArray[np.float64]) -> NDArray[np.uint64]:
    """Without the mixing, different bags of small integers would often have the same sum."""
    bits = values.view(np.uint64) + np.uint64(1)
    for _ in range(2):
        bits = (bits ^ (bits >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    return np.asarray(bits ^ (bits >> np.uint64(29)))
