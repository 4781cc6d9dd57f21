"""A user's test module. test_plugin.py copies it into a project, and judges how each test ends."""

import os
import signal
import time
import unittest
from dataclasses import dataclass

import pytest

from .helpers import total

on_two = pytest.mark.ranks(2)


@dataclass
class Example:
    value: int


@pytest.fixture(autouse=True)
def variable(monkeypatch):
    monkeypatch.setenv("FROM_A_FIXTURE", "yes")


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize(("case", "double"), [pytest.param(Example(5), lambda x: 2 * x, id="five")])
def test_parameters(case, double, rank, world_size, device):
    assert total(double(case.value)) == 10 * world_size
    assert (os.environ["FROM_A_FIXTURE"], device.type) == ("yes", "cpu")
    print("node", os.getppid(), "rank", rank)


@pytest.mark.ranks(2, seed=7, determinism="strict")
class TestClass:
    def test_keywords(self, rank):
        import torch

        assert torch.initial_seed() == 7 + rank
        assert torch.are_deterministic_algorithms_enabled()
        print("node", os.getppid(), "rank", rank)


@pytest.mark.ranks(3)
def test_one_rank_asserts(rank):
    assert rank * 10 != 10
    total(1)


@on_two
def test_fails_after_the_other_has_passed(rank):
    time.sleep(0.3 * rank)
    assert rank == 0


@on_two
def test_killed(rank):
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    total(1)


@on_two
def test_exits_with_0():
    os._exit(0)


@pytest.mark.ranks(2, timeout=2)
def test_hangs(rank):
    if rank == 1:
        time.sleep(600)


@on_two
def test_collective_on_one_rank(rank):
    if rank == 0:
        total(1)


@on_two
def test_skips():
    pytest.skip("not today")


@on_two
def test_one_skips_and_one_fails(rank):
    if rank == 0:
        pytest.skip("not today")
    pytest.fail("wrong")


@on_two
def test_xfails():
    pytest.xfail("known")


@on_two
def test_returns():
    return False


@pytest.mark.ranks(64, backend="nccl")
def test_too_few_gpus():
    raise AssertionError


@pytest.mark.ranks(64, backend="nccl", allow_unverified=True)
def test_too_few_gpus_allowed():
    raise AssertionError


@on_two
def test_fixture(tmp_path):
    raise AssertionError


@on_two
@pytest.mark.usefixtures("tmp_path")
def test_usefixtures():
    raise AssertionError


@pytest.fixture(params=[1])
def indirect(request):
    return request.param + 1


@on_two
def test_parametrized_fixture(indirect):
    raise AssertionError


@on_two
@pytest.mark.skip(reason="off")
def test_skip_mark_comes_first(tmp_path):
    raise AssertionError


@pytest.mark.ranks(0)
def test_no_ranks():
    raise AssertionError


@pytest.mark.ranks(2, timeuot=5)
def test_unknown_keyword():
    raise AssertionError


@on_two
async def test_async():
    raise AssertionError


@on_two
class TestUnit(unittest.TestCase):
    def test_unittest(self):
        raise AssertionError
