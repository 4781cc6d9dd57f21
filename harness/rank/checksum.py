"""A 64-bit checksum that a GPU computes itself. Copying a model's weights to the host would take seconds."""

import torch
from torch import Tensor

_CHUNK = 1 << 25  # bytes; the temporaries are as large
# Odd, so that multiplying by them loses no bit.
_BY_POSITION, _FIRST, _SECOND = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x14057B7EF767814F


def checksum(data: Tensor) -> Tensor:
    """Of a flat tensor of bytes, on its device. Any change to one 8-byte word changes it, and moving words does too."""
    total = torch.full((), len(data), dtype=torch.int64, device=data.device)
    for start in range(0, len(data), _CHUNK):
        chunk = data[start : start + _CHUNK]
        if len(chunk) % 8 or chunk.storage_offset() % 8:
            chunk = torch.cat([chunk, chunk.new_zeros(8 - len(chunk) % 8)])[: len(chunk) + -len(chunk) % 8]
        words = chunk.view(torch.int64)
        mixed = torch.arange(start // 8 + 1, start // 8 + 1 + len(words), device=data.device)
        mixed.mul_(_BY_POSITION).bitwise_xor_(words)
        for factor in (_FIRST, _SECOND):  # products wrap around
            mixed.bitwise_xor_((mixed >> 32).bitwise_and_(0xFFFFFFFF)).mul_(factor)
        total += mixed.bitwise_xor_((mixed >> 32).bitwise_and_(0xFFFFFFFF)).sum()
    return total
