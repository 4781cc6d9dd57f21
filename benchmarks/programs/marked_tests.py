"""20 two-rank tests, with the harness's pytest plugin."""

import pytest
import torch
import torch.distributed as dist


@pytest.mark.ranks(2)
@pytest.mark.parametrize("number", range(20))
def test_sum(number, rank):
    value = torch.tensor([number + rank])
    dist.all_reduce(value)
    assert value.item() == 2 * number + 1
