"""Lets CUDA's autocast and GradScaler take effect on the CPU, where torch would switch them off."""

from collections.abc import Callable
from typing import Any

import torch

from harness.rank.interventions.cuda_on_cpu.devices import is_cuda, on_cpu
from harness.rank.patching import Function, wrap


def install(on_use: Callable[[], None]) -> None:
    def autocast(
        init: Function,
        context: Any,
        /,
        device_type: str,
        dtype: Any = None,
        enabled: bool = True,
        *args: Any,
        **kw: Any,
    ) -> None:
        if is_cuda(device_type) and enabled:
            # The CPU's default is bfloat16, and CUDA's float16. An enclosing context has chosen for both.
            dtype = dtype or (torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float16)
            on_use()
        init(context, on_cpu(device_type), dtype, enabled, *args, **kw)

    def scaler(init: Function, self: Any, /, device: Any = "cuda", *args: Any, **kwargs: Any) -> None:
        init(self, on_cpu(device), *args, **kwargs)
        if is_cuda(device) and self.is_enabled():
            on_use()

    wrap(torch.autocast, "__init__", autocast)
    wrap(torch.amp.GradScaler, "__init__", scaler)
    for name in ("is_autocast_enabled", "get_autocast_dtype"):
        wrap(torch, name, lambda ask, device_type="cuda": ask(on_cpu(device_type)))
    wrap(torch, "get_autocast_gpu_dtype", lambda _: torch.get_autocast_dtype("cpu"))
