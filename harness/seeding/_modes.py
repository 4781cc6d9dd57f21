"""The determinism modes, for a process or for a block."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from harness.seeding import _flags, _l2_fetch, _tf32

_MODES = ("strict", "warn", "off", "fast")
_REPEATABLE_WORKSPACES = (":4096:8", ":16:8")
_FAST_L2_FETCH_BYTES = 128


@dataclass(frozen=True)
class Determinism:
    """A mode (`strict`, `warn`, `off` or `fast`) with its details.

    `cublas_workspace` applies to `strict` and `warn`. `launch_blocking` makes CUDA calls synchronous in any mode.
    """

    mode: str
    cublas_workspace: str = ":4096:8"
    launch_blocking: bool = False

    def __post_init__(self) -> None:
        if self.mode not in _MODES:
            raise ValueError(f"The determinism mode must be one of {', '.join(_MODES)}, not {self.mode!r}")
        if self.cublas_workspace not in _REPEATABLE_WORKSPACES:
            raise ValueError(
                f"cublas_workspace must be {' or '.join(map(repr, _REPEATABLE_WORKSPACES))}, "
                f"the sizes with which cuBLAS is repeatable, not {self.cublas_workspace!r}"
            )
        if not isinstance(self.launch_blocking, bool):
            raise TypeError(f"launch_blocking must be True or False, not {self.launch_blocking!r}")


def set_determinism(mode: str | Determinism) -> None:
    """Apply a mode to this process, in place of any earlier one. Does not start CUDA.

    CUDA reads its variables as it starts, so call this first. Only `fast` needs a call after the GPU is chosen,
    to set that GPU's L2 fetch granularity.
    """
    wanted = mode if isinstance(mode, Determinism) else Determinism(mode)
    repeatable = wanted.mode in ("strict", "warn")

    variables: dict[str, str] = {}
    if repeatable:
        # Horovod fuses whichever tensors are ready, so the order of its sums depends on timing.
        variables.update(CUBLAS_WORKSPACE_CONFIG=wanted.cublas_workspace, HOROVOD_FUSION_THRESHOLD="0")
    if wanted.launch_blocking:
        if torch.cuda.is_initialized() and os.environ.get("CUDA_LAUNCH_BLOCKING") != "1":
            warnings.warn("launch_blocking has no effect once CUDA has started. Set the mode earlier.", stacklevel=2)
        variables.update(CUDA_LAUNCH_BLOCKING="1")
    _flags.set_variables(variables)

    _flags.set_algorithms(deterministic=repeatable, warn_only=wanted.mode == "warn")
    torch.backends.cudnn.deterministic = repeatable
    torch.backends.cudnn.benchmark = wanted.mode == "fast"
    if repeatable:
        _tf32.switch_off()
    elif wanted.mode == "fast":
        _tf32.switch_on()
        _l2_fetch.write(_FAST_L2_FETCH_BYTES)
    else:
        _tf32.reset()


@contextmanager
def determinism(mode: str | Determinism) -> Iterator[None]:
    """Apply a mode for a block, then restore the flags and variables that were there."""
    with _flags.restored():
        set_determinism(mode)
        yield


@contextmanager
def allow_nondeterminism() -> Iterator[None]:
    """Let a block use nondeterministic ops, without error or warning. Precision stays as it is."""
    with _flags.restored():
        _flags.set_algorithms(deterministic=False)
        torch.backends.cudnn.deterministic = False
        yield
