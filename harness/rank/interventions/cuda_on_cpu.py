"""Runs a script that hard-codes `cuda` and `nccl` on the CPU and gloo."""

import inspect
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import device_mesh, distributed_c10d
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from harness import torch_compat
from harness.evidence.instruments import CudaOnCpu
from harness.evidence.position import is_users
from harness.evidence.record import Kind
from harness.evidence.training import CudaMapped
from harness.rank.hooks.events import Listener
from harness.rank.interventions.batch_norm import allow_sync_batch_norm_on_cpu
from harness.rank.patching import Function, wrap

_NO_EFFECT = ("set_device", "synchronize", "empty_cache", "reset_peak_memory_stats", "reset_max_memory_allocated")
_ZERO = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")


class CudaMapper(Listener[CudaOnCpu]):
    needs = (torch_compat.parse_to, torch_compat.pass_batch_norm_handle)

    def install(self) -> None:
        self._record = CudaMapped()
        _install(self._note_use)

    def run_records(self, is_end: bool) -> Iterator[Kind]:
        yield self._record

    def _note_use(self) -> None:
        if not self._record.was_used:
            self._record.was_used = True
            self.observer.send_overview()


def _install(on_use: Callable[[], None]) -> None:
    """`on_use` is called whenever something is mapped."""
    devices = _Devices(on_use)
    devices.__enter__()  # type: ignore[no-untyped-call]
    allow_sync_batch_norm_on_cpu(on_use)

    def answer_for_the_script(answer: Function) -> Function:
        def wrapper(original: Function, *args: Any, **kwargs: Any) -> Any:
            # Libraries must go on seeing no GPU, or they would take their own CUDA paths.
            if not is_users(sys._getframe(2).f_code.co_filename):
                return original(*args, **kwargs)
            on_use()
            return answer()

        return wrapper

    for name, answer in _answers().items():
        wrap(torch.cuda, name, answer_for_the_script(answer))
    for name in ("set_device_index", "set_device_idx", "synchronize"):
        wrap(torch.accelerator, name, answer_for_the_script(lambda: None))

    def on_gloo(original: Function, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(original).bind(*args, **kwargs)
        call = bound.arguments
        for name, value in list(call.items()):
            if name == "backend" and "nccl" in str(value).lower():
                call[name] = "gloo"
            elif name in ("device_type", "map_location") and _is_cuda(value):
                call[name] = "cpu"
            elif name in ("device_id", "device_ids", "output_device") and value is not None:
                call[name] = None
            else:
                continue
            on_use()
        return original(*bound.args, **bound.kwargs)

    for name in ("init_process_group", "new_group", "barrier"):
        wrap((dist, distributed_c10d), name, on_gloo)
    wrap((device_mesh, dist), "init_device_mesh", on_gloo)

    def wrap_model(original: Function, *args: Any, **kwargs: Any) -> Any:
        # With a model that was never moved to a GPU, `device_ids` fails on real GPUs too.
        return on_gloo(original, *args, **kwargs) if devices.has_placed else original(*args, **kwargs)

    wrap(DistributedDataParallel, "__init__", wrap_model)
    wrap(torch, "load", on_gloo)
    wrap(nn.Module, "cuda", lambda _, module, *args, **kwargs: module.to("cuda"))


def _answers() -> dict[str, Function]:
    memory = psutil.virtual_memory().total
    return {
        **dict.fromkeys(_NO_EFFECT, lambda: None),
        **dict.fromkeys(_ZERO, lambda: 0),
        "is_available": lambda: True,
        "is_bf16_supported": lambda: True,
        "device_count": lambda: int(os.environ["LOCAL_WORLD_SIZE"]),
        "current_device": lambda: int(os.environ["LOCAL_RANK"]),
        "get_device_name": lambda: "CPU",
        "get_device_capability": lambda: (8, 0),
        "get_device_properties": lambda: SimpleNamespace(name="CPU", major=8, minor=0, total_memory=memory),
        "mem_get_info": lambda: (memory, memory),
        "get_rng_state": torch.get_rng_state,
        "current_stream": torch.cpu.Stream,
        "stream": nullcontext,
    }


def _is_cuda(device: object) -> bool:
    if isinstance(device, torch.device):
        return device.type == "cuda"
    return device.startswith("cuda") if isinstance(device, str) else type(device) is int


class _Devices(TorchFunctionMode):
    def __init__(self, on_use: Callable[[], None]) -> None:
        super().__init__()
        self._on_use, self._parse_to = on_use, torch_compat.parse_to.value
        self.has_placed = False
        torch.cuda.Event = _Event  # type: ignore[assignment, misc]

    def __torch_function__(self, func: Function, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (Tensor.cuda, Tensor.pin_memory):
            func, args, kwargs = Tensor.to, (args[0], "cpu"), {}
        elif _is_cuda(kwargs.get("device")) or kwargs.get("pin_memory"):
            kwargs = {name: value for name, value in kwargs.items() if name != "pin_memory"} | {"device": "cpu"}
        elif func is Tensor.to and len(args) > 1 and _is_cuda(args[1]):
            args = (args[0], "cpu", *args[2:])
        elif func is torch.device and args and type(args[0]) is int:
            args = ("cuda", *args)
        elif func is self._parse_to and args and _is_cuda(args[0]):
            args = ("cpu", *args[1:])
        else:
            return func(*args, **kwargs)
        if not torch.compiler.is_compiling():
            self.has_placed |= func is not torch.device
            self._on_use()
        return func(*args, **kwargs)


class _Event:
    """Times with the host's clock."""

    def __init__(self, *_: object, **__: object) -> None:
        self.record()

    def record(self, stream: object = None) -> None:
        self._time = time.perf_counter()

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: "_Event") -> float:
        return 1000 * (end._time - self._time)
