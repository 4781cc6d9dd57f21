"""The tests of marked_tests.py, with torch's own MultiProcessTestCase."""

import torch
import torch.distributed as dist
from torch.testing._internal import common_distributed, common_utils


@common_utils.instantiate_parametrized_tests
class TestSum(common_distributed.MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    @common_utils.parametrize("number", range(20))
    def test_sum(self, number):
        dist.init_process_group("gloo", f"file://{self.file_name}", rank=self.rank, world_size=2)
        value = torch.tensor([number + self.rank])
        dist.all_reduce(value)
        assert value.item() == 2 * number + 1
        dist.destroy_process_group()
