"""Reads, saves and restores the process-wide flags that the determinism modes change."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from harness import torch_compat
from harness.seeding import _l2_fetch, _tf32

_VARIABLES = ("CUBLAS_WORKSPACE_CONFIG", "CUDA_LAUNCH_BLOCKING", "HOROVOD_FUSION_THRESHOLD")

# What the variables held before the current mode set them, so that the next mode can hand them back.
_displaced: dict[str, str | None] = {}


def read_settings() -> dict[str, bool | int | str | None]:
    """The seed and flags in force, read back from torch and the environment. Does not start CUDA."""
    return {
        "torch_seed": torch.initial_seed(),
        "python_hash_seed": os.environ.get("PYTHONHASHSEED"),
        "deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
        "warn_only": torch.is_deterministic_algorithms_warn_only_enabled(),
        "cudnn_deterministic": torch.backends.cudnn.deterministic,
        "cudnn_benchmark": torch.backends.cudnn.benchmark,
        "matmul_tf32": _tf32.is_on("cuda_matmul"),
        "cudnn_tf32": _tf32.is_on("cudnn_conv") or _tf32.is_on("cudnn_rnn"),
        "cpu_matmul_precision": _tf32.precision("cpu_matmul").replace("none", "ieee"),
        "l2_fetch_granularity": _l2_fetch.read(),
        **{name.lower(): os.environ.get(name) for name in _VARIABLES},
    }


def set_algorithms(*, deterministic: bool, warn_only: bool = False) -> None:
    current = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    if current != (deterministic, warn_only):  # the call imports the compiler, which takes seconds
        torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)


def set_variables(values: Mapping[str, str]) -> None:
    """Set a mode's variables in place of the last mode's."""
    _write_environment(_displaced)
    _displaced.clear()
    _displaced.update({name: os.environ.get(name) for name in values})
    _write_environment(values)


@contextmanager
def restored() -> Iterator[None]:
    """Put every flag and variable back on leaving the block."""
    deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    # use_deterministic_algorithms overwrites the compiler's own flag.
    compiler = sys.modules.get(torch_compat.compiler_config.module)
    compiler_deterministic = getattr(compiler, "deterministic", None)
    cudnn = torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark
    tf32 = _tf32.Tf32State.read()
    granularity = _l2_fetch.read()
    variables = {name: os.environ.get(name) for name in _VARIABLES}
    displaced = dict(_displaced)
    try:
        yield
    finally:
        set_algorithms(deterministic=deterministic, warn_only=warn_only)
        if compiler is not None and compiler_deterministic is not None:
            compiler.deterministic = compiler_deterministic  # type: ignore[attr-defined]
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = cudnn
        tf32.write()
        if granularity is not None and granularity != _l2_fetch.read():
            _l2_fetch.write(granularity)
        _write_environment(variables)
        _displaced.clear()
        _displaced.update(displaced)


def _write_environment(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
