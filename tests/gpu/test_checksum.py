import pytest
import torch

from harness.rank import checksum as module
from harness.rank.checksum import checksum

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def data(monkeypatch):
    monkeypatch.setattr(module, "_CHUNK", 16)
    return torch.arange(1, 44, dtype=torch.uint8, device=DEVICE)


def test_every_bit_counts_and_so_does_every_pair_of_sign_bits(data):
    changed = [data.clone() for _ in range(8 * len(data) + 1)]
    for bit, one in enumerate(changed[:-1]):
        one[bit // 8] ^= 1 << bit % 8
    changed[-1][[7, 15]] ^= 128
    assert len({int(checksum(one)) for one in (data, *changed)}) == len(changed) + 1


def test_order_and_length_count(data):
    swapped = torch.cat([data[16:32], data[:16], data[32:]])
    zeros = [torch.zeros(length, dtype=torch.uint8, device=DEVICE) for length in (7, 8, 16)]
    assert len({int(checksum(one)) for one in (data, swapped, *zeros)}) == 5


def test_alignment_and_chunks_make_no_difference(data, monkeypatch):
    expected = int(checksum(data[3:].clone()))
    assert int(checksum(data[3:])) == expected
    monkeypatch.undo()
    assert int(checksum(data[3:].cpu())) == expected
