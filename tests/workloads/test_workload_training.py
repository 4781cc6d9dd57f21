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

STEPS = 3
# Unit roundoff times the few hundred terms of a sum. The planted faults are above 0.05.
LIMITS = {"32-true": 2e-5, "64-true": 1e-13, "bf16-mixed": 3e-2, "16-mixed": 4e-3}


def split(name, strategy, world_size, parts=1, precision="32-true", extra="", fault=None):
    words = [name, "--strategy", strategy, "--precision", precision, "--steps", str(STEPS), *extra.split()]
    return {"world_size": world_size, "parts": parts, "words": words, "precision": precision, "fault": fault}


SPLITS = {
    **{f"ddp-{name}": split(name, "ddp", 3) for name in NAMES},
    **{f"fsdp-{name}": split(name, "fsdp", 2) for name in NAMES},
    "ddp-64": split("convnet", "ddp", 2, precision="64-true"),
    "fsdp-bf16": split("mlp", "fsdp", 2, precision="bf16-mixed"),
    "fsdp-and-data": split("mlp", "fsdp", 4, 2),
    "tensor-mlp": split("mlp", "tensor", 3, 3),
    "tensor-16": split("mlp", "tensor", 2, 2, precision="16-mixed"),
    "tensor-and-data": split("transformer", "tensor", 4, 2),
    "spatial": split("convnet", "spatial", 3, 3),
    "spatial-gathered": split("convnet", "spatial", 3, 3, extra="--halo all_gather --memory-format channels_last"),
    "spatial-and-data": split("convnet", "spatial", 4, 2, extra="--memory-format channels_last"),
}
FAULTS = {
    "halo": split("convnet", "spatial", 3, 3, fault="halo_gradient_dropped"),
    "average": split("mlp", "tensor", 4, 2, fault="gradients_not_averaged"),
}


@pytest.fixture(scope="module")
def steps_of(tmp_path_factory):
    """Runs everything in one interpreter. `steps_of(label, rank)` is what that rank recorded."""
    plan = {name: {"world_size": 1, "arguments": [name, "--steps", "40"]} for name in NAMES}
    for label, run in (SPLITS | FAULTS).items():
        plan[f"{label}-whole"] = {"world_size": 1, "arguments": run["words"]}
        arguments = [*run["words"], "--model-parallel-size", str(run["parts"])]
        plan[label] = {**run, "arguments": arguments, "reference": f"{label}-whole"}
    folder = tmp_path_factory.mktemp("workloads")
    (folder / "plan.json").write_text(json.dumps(plan))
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


def error(tensor, reference):
    return ((tensor - reference).norm() / reference.norm()).item()


def gradient_error(steps, whole):
    return max(
        error(step["gradients"][name], gradient)
        for step, reference in zip(steps, whole, strict=True)
        for name, gradient in reference["gradients"].items()
    )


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


@pytest.mark.parametrize("label", SPLITS)
def test_a_split_model_computes_what_the_whole_one_does(steps_of, label):
    whole, run = steps_of(f"{label}-whole"), SPLITS[label]
    for rank in range(run["world_size"]):
        steps = steps_of(label, rank)
        assert gradient_error(steps, whole) < LIMITS[run["precision"]]
        torch.testing.assert_close(steps[-1]["weights"], whole[-1]["weights"], rtol=0, atol=0)


@pytest.mark.parametrize("label", FAULTS)
def test_a_broken_split_shows_in_the_gradients(steps_of, label):
    assert gradient_error(steps_of(label), steps_of(f"{label}-whole")) > 0.05


@pytest.mark.parametrize(
    ("label", "shares"), [("ddp-mlp", [0, 1, 2]), ("fsdp-and-data", [0, 1, 2, 3]), ("tensor-and-data", [0, 0, 1, 1])]
)
def test_each_rank_has_its_share_of_the_global_batch(steps_of, label, shares):
    blocks = steps_of(f"{label}-whole")[0]["inputs"].chunk(shares[-1] + 1)
    for rank, share in enumerate(shares):
        assert torch.equal(steps_of(label, rank)[0]["inputs"], blocks[share])


def test_the_strategies_really_split(steps_of):
    first = steps_of("fsdp-mlp")[0]
    assert first["sharded"] == list(first["weights"])
    assert "blocks.0.attention.query.weight" in steps_of("tensor-and-data")[0]["sharded"]
    assert steps_of("fsdp-mlp-whole")[0]["sharded"] == steps_of("tensor-mlp-whole")[0]["sharded"] == []
    assert steps_of("spatial")[0]["exports"]["output"][0].shape[2] == 4


@pytest.mark.parametrize("label", [label for label in SPLITS if label.startswith("spatial")])
def test_bands_tile_the_whole_output_and_input_gradient(steps_of, label):
    for name in ("output", "input_gradient"):
        whole, _ = steps_of(f"{label}-whole")[-1]["exports"][name]
        tiled = torch.full_like(whole, torch.nan)
        for rank in range(SPLITS[label]["world_size"]):
            band, offsets = steps_of(label, rank)[-1]["exports"][name]
            tiled[tuple(slice(at, at + size) for at, size in zip(offsets, band.shape, strict=True))] = band
        assert error(tiled, whole) < LIMITS["32-true"]


@pytest.mark.parametrize(
    ("label", "layer"),
    [
        ("ddp-64", ("Conv2d", "torch.float64", False)),
        ("fsdp-bf16", ("Linear", "torch.bfloat16", False)),
        ("tensor-16", ("Linear", "torch.float16", False)),
        ("spatial-and-data", ("Conv2d", "torch.float32", True)),
    ],
)
def test_layers_compute_in_the_precision_and_layout_asked_for(steps_of, label, layer):
    assert {seen for seen in steps_of(label)[0]["layers"] if seen[0] == layer[0]} == {layer}
