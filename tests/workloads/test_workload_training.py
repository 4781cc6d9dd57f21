"""The built-in workloads on real gloo ranks, seen through torch's own hooks and not through the observer."""

import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import mean

import pytest
import torch

from harness.workloads.shapes import NAMES

pytestmark = pytest.mark.slow

_SPLIT = "--steps 1 --model-parallel-size 2 --strategy"
PLAN = {
    **{name: (1, f"{name} --steps 40") for name in NAMES},
    "ddp-64": (4, "convnet --steps 1 --precision 64-true"),
    "fsdp-bf16": (4, f"mlp {_SPLIT} fsdp --precision bf16-mixed"),
    "tensor-16": (4, f"transformer {_SPLIT} tensor --precision 16-mixed"),
    "spatial": (4, f"convnet {_SPLIT} spatial --memory-format channels_last"),
    "fsdp-alone": (1, "mlp --steps 1 --strategy fsdp"),
    "tensor-alone": (1, "mlp --steps 1 --strategy tensor"),
}


@pytest.fixture(scope="module")
def steps_of(tmp_path_factory):
    """Runs everything in one interpreter. `steps_of(label, rank)` is what that rank recorded."""
    folder = tmp_path_factory.mktemp("workloads")
    (folder / "plan.json").write_text(json.dumps(PLAN))
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("workload_ranks.py"), folder],
        env={**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr, done.stderr
    return lambda label, rank=0: torch.load(folder / f"{label}.{rank}.pt")


@pytest.mark.parametrize("name", NAMES)
def test_it_learns(steps_of, name):
    losses = [step["loss"] for step in steps_of(name)]
    assert mean(losses[-4:]) < losses[0] / 3


@pytest.mark.parametrize("name", NAMES)
def test_epochs_are_reshuffled_and_steps_draw_no_random_number(steps_of, name):
    steps = steps_of(name)
    first, second = (torch.cat([step["inputs"] for step in epoch]) for epoch in (steps[:8], steps[8:16]))
    assert not torch.equal(first, second)
    assert torch.equal(first.unique(dim=0), second.unique(dim=0))
    assert torch.equal(steps[0]["generator"], steps[-1]["generator"])


@pytest.mark.parametrize(
    ("label", "whole", "shares"),
    [
        ("ddp-64", "convnet", [0, 1, 2, 3]),
        ("fsdp-bf16", "mlp", [0, 1, 2, 3]),
        ("tensor-16", "transformer", [0, 0, 1, 1]),
        ("spatial", "convnet", [0, 0, 1, 1]),
    ],
)
def test_each_rank_has_its_share_of_the_global_batch(steps_of, label, whole, shares):
    blocks = steps_of(whole)[0]["inputs"].chunk(shares[-1] + 1)
    for rank, share in enumerate(shares):
        assert torch.equal(steps_of(label, rank)[0]["inputs"].double(), blocks[share].double())


def test_the_strategies_really_split_but_not_on_one_rank(steps_of):
    assert all(steps_of("fsdp-bf16")[0]["sharded"].values())
    assert steps_of("tensor-16")[0]["sharded"]["blocks.0.attention.query.weight"]
    assert (steps_of("spatial")[0]["rows"], steps_of("convnet")[0]["rows"]) == (6, 12)
    assert not any(any(steps_of(label)[0]["sharded"].values()) for label in ("fsdp-alone", "tensor-alone"))


@pytest.mark.parametrize(
    ("label", "layer"),
    [
        ("ddp-64", ("Conv2d", "torch.float64", False)),
        ("fsdp-bf16", ("Linear", "torch.bfloat16", False)),
        ("tensor-16", ("Linear", "torch.float16", False)),
        ("spatial", ("Conv2d", "torch.float32", True)),
    ],
)
def test_layers_compute_in_the_precision_and_layout_asked_for(steps_of, label, layer):
    assert {seen for seen in steps_of(label)[0]["layers"] if seen[0] == layer[0]} == {layer}
