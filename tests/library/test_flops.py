import csv
import sys
from importlib import resources
from types import SimpleNamespace

import pytest
import torch

from harness.seeding import determinism
from harness.throughput import get_available_flops, measure_flops


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_linear_layers_flops(device):
    model, inputs = torch.nn.Linear(3, 5, device=device), torch.ones(7, 3, device=device)
    forward = measure_flops(model, lambda: model(inputs))
    assert (type(forward), forward) == (int, 2 * 7 * 3 * 5)
    assert measure_flops(model, lambda: model(inputs), torch.sum) == 2 * forward


def test_fused_attention_on_the_cpu_counts_like_the_plain_one():
    def flops(device):
        layer = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True, device=device)
        inputs = torch.ones(3, 5, 8, device=device)
        training = measure_flops(layer, lambda: layer(inputs), torch.sum)
        with torch.no_grad():
            return training, measure_flops(layer.eval(), lambda: layer(inputs))

    assert flops("cpu") == flops("meta")
    assert flops("cpu")[1] == 2 * 15 * (4 * 8 * 8 + 2 * 8 * 16 + 2 * 5 * 8)


def test_measuring_leaves_the_gradients_alone():
    model = torch.nn.Linear(1, 1)
    model.bias.grad = torch.tensor([5.0])
    measure_flops(model, lambda: model(torch.ones(1)), torch.sum)
    assert (model.weight.grad, model.bias.grad.item()) == (None, 5)


@pytest.mark.parametrize(
    ("name", "dtype", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", torch.bfloat16, 989.4),
        ("NVIDIA H100 PCIe", torch.float16, 756),
        ("NVIDIA H100 NVL", "bf16", 835.5),
        ("NVIDIA H200", torch.bfloat16, 989),
        ("NVIDIA A100-SXM4-40GB", "tf32", 156),
        ("NVIDIA A100 80GB PCIe", torch.int8, 624),
        ("NVIDIA L4", torch.bfloat16, 121),
        ("NVIDIA L40", torch.bfloat16, 181.05),
        ("NVIDIA L40S", torch.bfloat16, 362),
        ("NVIDIA A10", torch.float16, 125),
        ("NVIDIA A10G", torch.float16, 70),
        ("Tesla V100-SXM2-16GB", torch.float64, 7.8),
        ("Tesla V100S-PCIE-32GB", torch.float16, 130),
        ("NVIDIA GeForce RTX 3090", torch.float16, 71),
        ("NVIDIA GeForce RTX 3090 Ti", torch.float16, 80),
        ("AMD Instinct MI300X", torch.bfloat16, 1307.4),
        ("TPU v3", torch.bfloat16, 123),
        ("TPU v5 lite", torch.bfloat16, 197),
    ],
)
def test_known_peaks(name, dtype, tflops):
    assert get_available_flops(name, dtype) == round(tflops * 1000) * 10**9


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("NVIDIA RTX A4000", torch.float16),
        ("NVIDIA RTX A1000", torch.float16),
        ("NVIDIA T400", torch.float16),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", torch.float16),
        ("NVIDIA GeForce RTX 4080 SUPER", torch.float16),
        ("NVIDIA GeForce RTX 3050 6GB", torch.float16),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", torch.float16),
        (torch.device("cpu"), torch.float32),
        ("", torch.float32),
        ("Tesla T4", torch.bfloat16),
        ("Tesla T4", torch.complex64),
    ],
)
def test_what_is_not_known_is_not_guessed(device, dtype):
    with pytest.warns(UserWarning, match="not known"):
        assert get_available_flops(device, dtype) is None


@pytest.mark.parametrize(("mode", "a100"), [("strict", 19.5e12), ("fast", 156e12)])
def test_float32_follows_tf32_where_the_device_has_it(mode, a100):
    with determinism(mode):
        assert get_available_flops("A100", torch.float32) == a100
        assert get_available_flops("T4", torch.float32) == 8.1e12


@pytest.mark.parametrize("environment", [{"TYPE": "V4"}, {"ACCELERATOR_TYPE": "v4-8"}])
def test_a_tpu_is_asked_its_type(monkeypatch, environment):
    monkeypatch.setitem(sys.modules, "torch_xla._internal.tpu", SimpleNamespace(get_tpu_env=lambda: environment))
    assert get_available_flops(torch.device("xla"), torch.bfloat16) == 275e12


def test_every_figure_in_the_table_is_reachable_and_has_a_source():
    lines = resources.files("harness.throughput").joinpath("peaks.csv").read_text().splitlines()
    for names, *figures, sources in list(csv.reader(line for line in lines if line[0] != "#"))[1:]:
        for dtype, figure in zip(("fp64", "fp32", "tf32", "fp16", "bf16", "int8"), figures, strict=True):
            if figure not in ("", "-"):
                assert any(line.startswith(f"#   {sources.split()[0].rstrip(';')} ") for line in lines)
                with determinism("strict"):
                    peaks = {get_available_flops(name, dtype) for name in names.split("|")}
                assert peaks == {round(float(figure) * 1000) * 10**9}
