import os
import random
from unittest import mock

import numpy as np
import pytest
import torch

from harness.seeding import seed_everything, seed_worker, setup

pytestmark = pytest.mark.usefixtures("clean_process")


def draws():
    return [random.random(), np.random.rand(), torch.rand(()).item()]


def test_a_seed_repeats_all_three_streams():
    assert seed_everything(np.int64(5)) == 5
    first = draws()
    seed_everything(6)
    assert not set(first) & set(draws())
    seed_everything(5)
    assert draws() == first


def test_the_rank_offsets_the_seed_but_not_the_hash_seed():
    assert seed_everything(5, data_parallel_rank=2) == torch.initial_seed() == 7
    assert os.environ["PYTHONHASHSEED"] == "5"
    assert seed_everything(2**32 - 1, data_parallel_rank=2) == 1


@pytest.mark.parametrize("seed", [None, -1, 2**32, 1.0, "1", True])
def test_none_and_bad_seeds_change_nothing(seed):
    seed_everything(5)
    expected = draws()
    seed_everything(5)
    if seed is None:
        assert seed_everything(seed, data_parallel_rank=3) is None
    else:
        with pytest.raises((TypeError, ValueError), match="seed must be an integer from 0 to 4294967295"):
            seed_everything(seed)
    assert draws() == expected


def test_a_worker_outside_the_group_takes_its_rank_from_the_launcher():
    def stream(rank):
        os.environ["RANK"] = str(rank)
        seed_everything(5)
        seed_worker(0)
        return draws()

    assert stream(0) == stream(0)
    assert not set(stream(0)) & set(stream(1))


def test_workers_differ_by_data_rank_worker_and_epoch_and_agree_within_a_model(ranks):
    split = [result["split"] for result in ranks("workers")]
    assert (split[0], split[2]) == (split[1], split[3])
    assert np.unique([split[0], split[2]]).size == 2 * 2 * 2 * 3


def test_workers_differ_when_every_rank_has_one_seed(ranks):
    assert np.unique([result["one_seed"] for result in ranks("workers")]).size == 4 * 2 * 3


def test_setup_builds_the_mesh_and_lets_one_rank_log(ranks):
    results = ranks("joining")
    assert [result["should_log"] for result in results] == [True, False, False, False]
    assert [result["groups"] for result in results[1:3]] == [[[1, 3], [0, 1]], [[0, 2], [2, 3]]]
    assert all(result["device"] == "cpu" and result["deterministic"] for result in results)
    for rank, result in enumerate(results):
        seed_everything(7 + rank // 2)
        assert result["draws"] == draws()


def test_setup_refuses_a_split_or_backend_that_does_not_fit(ranks):
    for result in ranks("joining"):
        assert "model_parallel_size 3 does not divide the world size, 4" in result["refusal"]
        assert not result["joined_by_refusal"]
        assert "already uses" in result["other_backend"]


def test_setup_without_a_launcher():
    run = setup(3, determinism="warn", backend="Gloo")
    assert (run.device, run.mesh, run.should_log) == (torch.device("cpu"), None, True)
    assert torch.initial_seed() == 3
    assert torch.is_deterministic_algorithms_warn_only_enabled()


@pytest.mark.parametrize(
    ("environment", "options", "message"),
    [
        ({}, {"model_parallel_size": 2}, "does not divide the world size, 1"),
        ({}, {"model_parallel_size": 0}, "model_parallel_size must be an integer from 1"),
        ({}, {"backend": "mpi"}, "backend must be"),
        ({"WORLD_SIZE": "2", "RANK": "1"}, {}, "but not MASTER_ADDR, MASTER_PORT"),
        ({"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "99"}, {"backend": "nccl"}, "so 99 on this node"),
    ],
)
def test_setup_refuses(environment, options, message):
    os.environ.update(environment)
    with pytest.raises((ValueError, RuntimeError), match=message):
        setup(0, **options)


def test_setup_claims_the_local_ranks_gpu_after_setting_the_variables():
    os.environ["LOCAL_RANK"] = "1"
    claims = []
    with mock.patch.multiple(
        torch.cuda,
        is_available=lambda: True,
        device_count=lambda: 2,
        set_device=lambda device: claims.append((str(device), os.environ.get("CUBLAS_WORKSPACE_CONFIG"))),
    ):
        assert setup(0).device == torch.device("cuda", 1)
    assert claims == [("cuda:1", ":4096:8")]
