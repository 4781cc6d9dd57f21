"""The current GPU's L2 fetch granularity, a CUDA runtime limit that torch does not expose."""

import ctypes
import warnings

import torch

_MAX_L2_FETCH_GRANULARITY = 0x05  # of enum cudaLimit


def read() -> int | None:
    """The granularity in bytes, or None where CUDA is not in use or does not say."""
    runtime = _runtime() if _cuda_in_use() else None
    value = ctypes.c_size_t()
    if runtime is None or runtime.cudaDeviceGetLimit(ctypes.byref(value), _MAX_L2_FETCH_GRANULARITY) != 0:
        return None
    return value.value


def write(granularity: int) -> None:
    """Set the granularity where CUDA is in use. It is only a hint to the driver, so warn if it does not hold."""
    if not _cuda_in_use():
        return
    if runtime := _runtime():
        runtime.cudaDeviceSetLimit(_MAX_L2_FETCH_GRANULARITY, ctypes.c_size_t(granularity))
    if (actual := read()) != granularity:
        outcome = "it cannot be read back" if actual is None else f"the driver reports {actual}"
        warnings.warn(f"Asked for an L2 fetch granularity of {granularity} bytes, but {outcome}.", stacklevel=3)


def _cuda_in_use() -> bool:
    return torch.version.cuda is not None and torch.cuda.is_initialized()  # a ROCm build has no such limit


def _runtime() -> ctypes.CDLL | None:
    major = str(torch.version.cuda).partition(".")[0]
    try:
        return ctypes.CDLL(f"libcudart.so.{major}")  # torch has loaded it; the wheels have no unversioned name
    except OSError:
        return None
