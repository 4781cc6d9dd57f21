import json
import os
import random
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from harness.seeding import determinism


@pytest.fixture(scope="session")
def observed(tmp_path_factory):
    """What fresh_process.py saw: one interpreter serves every test that needs a clean process or real ranks."""
    folder = tmp_path_factory.mktemp("library")
    script = Path(__file__).with_name("fresh_process.py")
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, script], cwd=folder, env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}


@pytest.fixture
def ranks(observed):
    """Each of the four ranks' results of one function of rank_cases.py."""
    return lambda case: [observed[f"rank-{rank}"][case] for rank in range(4)]


@pytest.fixture
def clean_process():
    """Keep a test's seeds, flags and variables from the tests after it."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with mock.patch.dict(os.environ), determinism("off"), torch.random.fork_rng(devices=[]):
        yield
    random.setstate(python_state)
    np.random.set_state(numpy_state)
