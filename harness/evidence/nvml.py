"""Reads the health of this machine's GPUs from NVML, which does not start CUDA."""

import time
from collections.abc import Callable
from typing import Any

_RECOVERY_ACTION = 230  # NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, which older bindings lack; 0 means that none is needed
_SLOWDOWN_SAMPLES, _SECONDS_BETWEEN_SAMPLES = 5, 0.2


def read_gpus() -> dict[str, Any]:
    try:
        import pynvml
    except ImportError as error:
        return {"gpus": [], "no_nvml": str(error)}
    try:
        pynvml.nvmlInit()
        gpus = [_gpu(pynvml, index) for index in range(pynvml.nvmlDeviceGetCount())]
        return {"gpus": gpus, "driver": pynvml.nvmlSystemGetDriverVersion()}
    except pynvml.NVMLError as error:
        return {"gpus": [], "no_nvml": str(error)}


def is_gpu_memory_idle() -> bool:
    """Whether no GPU has just read or written its memory. A kernel that waits for a peer looks busy, but does not."""
    try:
        import pynvml

        pynvml.nvmlInit()
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        return bool(handles) and not any(pynvml.nvmlDeviceGetUtilizationRates(one).memory for one in handles)
    except Exception:  # what cannot be read is not known to be idle
        return False


def _gpu(nvml: Any, index: int) -> dict[str, Any]:
    def asked(question: Callable[..., Any], *arguments: Any) -> Any:
        """None for what this card, driver or user cannot tell. Any other error means that the GPU does not answer."""
        try:
            return question(*arguments)
        except (nvml.NVMLError_NotSupported, nvml.NVMLError_FunctionNotFound, nvml.NVMLError_NoPermission):
            return None

    try:
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        reasons = _lasting_reasons(nvml, lambda: asked(nvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle) or 0)
        throttles = {
            "a hardware slowdown": nvml.nvmlClocksThrottleReasonHwSlowdown,
            "overheating": nvml.nvmlClocksThrottleReasonHwThermalSlowdown,
            "the power brake": nvml.nvmlClocksThrottleReasonHwPowerBrakeSlowdown,
        }
        uncorrected = (nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC)
        *_, pending, failed = asked(nvml.nvmlDeviceGetRemappedRows, handle) or (0, 0)
        # Cards before Ampere retire pages instead of remapping rows.
        has_pages_to_retire = asked(nvml.nvmlDeviceGetRetiredPagesPendingStatus, handle)
        fields = asked(nvml.nvmlDeviceGetFieldValues, handle, [_RECOVERY_ACTION]) or ()
        return {
            "index": index,
            "name": asked(nvml.nvmlDeviceGetName, handle),
            "uuid": asked(nvml.nvmlDeviceGetUUID, handle),
            "ecc_errors": asked(nvml.nvmlDeviceGetTotalEccErrors, handle, *uncorrected),
            "unmapped_rows": bool(pending or failed or has_pages_to_retire),
            "needs_recovery": any(field.nvmlReturn == nvml.NVML_SUCCESS and field.value.uiVal for field in fields),
            "throttled_by": [name for name, bit in throttles.items() if reasons & bit],
            "is_hot": bool(reasons & nvml.nvmlClocksThrottleReasonSwThermalSlowdown),
        }
    except nvml.NVMLError_NoPermission:
        return {"index": index}
    except nvml.NVMLError as error:
        return {"index": index, "lost": str(error)}


def _lasting_reasons(nvml: Any, read: Callable[[], int]) -> int:
    """The bit for a hardware slowdown also shows for a moment while clocks change, so it counts only if it stays."""
    reasons, slowdown = read(), int(nvml.nvmlClocksThrottleReasonHwSlowdown)
    for _ in range(_SLOWDOWN_SAMPLES if reasons & slowdown else 0):
        time.sleep(_SECONDS_BETWEEN_SAMPLES)
        if not read() & slowdown:
            return reasons & ~slowdown
    return reasons
