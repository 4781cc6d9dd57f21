"""Settings of glibc's allocator. They do nothing with another C library."""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def release_freed_tensors() -> None:
    """glibc would otherwise keep several freed buffers of some MiB in every rank."""
    _set(_M_MMAP_THRESHOLD, 1 << 20)


def keep_freed_tensors() -> None:
    """glibc would otherwise return a step's gradients to the system, and fault them in again in the next step."""
    _set(_M_MMAP_THRESHOLD, 32 << 20)  # the most that glibc would choose by itself
    _set(_M_TRIM_THRESHOLD, 1 << 30)


def _set(option: int, value: int) -> None:
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(option, value)
