"""These tests run on fake GPUs, and under `make test-gpu` on the machine's own."""

import os

import pytest
import torch

IS_REAL = os.environ.get("HARNESS_TEST_GPUS") == "real"


@pytest.fixture
def gpus():
    """gpus(2) gives the scenario keys with which the ranks see that many."""

    def keys(count):
        if not IS_REAL:
            return {"env": {"HARNESS_PRELOAD": "planting,fake_gpus", "FAKE_GPUS": str(count)}}
        if not torch.cuda.device_count():
            pytest.exit(f"torch {torch.__version__} sees no GPU. Run `harness doctor`.", returncode=3)
        if torch.cuda.device_count() < count:
            pytest.skip(f"needs {count} GPUs")
        cards = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))
        return {"env": {"CUDA_VISIBLE_DEVICES": ",".join(cards.split(",")[:count])}}

    return keys


@pytest.fixture
def sized():
    """sized(check, **options) is the check with its defaults on real GPUs, and with these options on the CPU."""
    return lambda check, **options: check if IS_REAL else {check: options}
