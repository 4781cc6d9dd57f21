"""Looks up a device's peak dense FLOPs in peaks.csv."""

import csv
import functools
import importlib
import re
import warnings
from decimal import Decimal
from importlib import resources

import torch

_COLUMNS = {
    **dict.fromkeys(("float64", "double", "fp64"), "fp64"),
    **dict.fromkeys(("float32", "float", "fp32"), "fp32"),
    **dict.fromkeys(("tfloat32", "tf32"), "tf32"),
    **dict.fromkeys(("float16", "half", "fp16"), "fp16"),
    **dict.fromkeys(("bfloat16", "bf16"), "bf16"),
    "int8": "int8",
}
_BRANDS = frozenset({"nvidia", "geforce", "tesla", "amd", "instinct", "google", "tpu"})
_NO_SUCH_MODE = "-"


def get_available_flops(device: torch.device | str, dtype: torch.dtype | str) -> int | None:
    """The peak dense FLOPs per second of one device, such as `"cuda:0"` or `"NVIDIA A100-SXM4-80GB"`.

    float32 gives the TF32 peak while TF32 matmuls are on; `"tf32"` asks for it outright. An unknown device or
    dtype gives a warning and None, never a guess.
    """
    name = _device_name(device)
    row = _find_row(name)
    if row is None:
        _warn(f"The peak FLOPs of {name!r} are not known")
        return None
    column = _COLUMNS.get(str(dtype).lower().removeprefix("torch."), "")
    if column == "fp32" and row["tf32"] != _NO_SUCH_MODE and torch.backends.cuda.matmul.fp32_precision == "tf32":
        column = "tf32"
    tflops = row.get(column, "")
    if tflops in ("", _NO_SUCH_MODE):
        _warn(f"The peak FLOPs of {name!r} in {'tf32' if column == 'tf32' else dtype} are not known")
        return None
    return int(Decimal(tflops) * 10**12)


def _warn(problem: str) -> None:
    warnings.warn(f"{problem}, so there is no MFU. State the peak yourself to get one.", stacklevel=3)


def _device_name(device: torch.device | str) -> str:
    kind = str(device).partition(":")[0]
    if kind == "cuda" and torch.cuda.is_available():
        return torch.cuda.get_device_name(device)
    if kind == "xla":
        try:
            environment = importlib.import_module("torch_xla._internal.tpu").get_tpu_env()
        except ImportError:
            return str(device)
        return f"TPU {environment.get('TYPE') or environment['ACCELERATOR_TYPE']}"
    return str(device)


def _find_row(name: str) -> dict[str, str] | None:
    """Every token must be accounted for: one more ("Laptop", "Ti", "MIG") means another device."""
    tokens = _tokens(name)
    without_memory = frozenset(token for token in tokens if not re.fullmatch(r"\d+gb", token))
    return _table().get(tokens) or _table().get(without_memory)


def _tokens(name: str) -> frozenset[str]:
    name = re.sub(r"sxm\d", "sxm", name.lower())
    name = re.sub(r"\b(v\d[a-z]*)-\d+$", r"\1", name)  # a TPU slice's size, as in v4-8
    return frozenset(re.findall(r"[a-z0-9]+", name)) - _BRANDS


@functools.cache
def _table() -> dict[frozenset[str], dict[str, str]]:
    lines = resources.files(__package__).joinpath("peaks.csv").read_text(encoding="utf-8").splitlines()
    rows = csv.DictReader(line for line in lines if not line.startswith("#"))
    return {_tokens(name): row for row in rows for name in row["names"].split("|")}
