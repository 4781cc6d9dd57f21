"""Puts on the CPU whatever the script puts on a GPU."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from harness import torch_compat
from harness.rank.patching import Function, Patch

_WHY = "Whatever is put on a GPU is on the CPU, in other threads and in backward passes too."
_THREADS = Patch(_WHY, "threading:Thread.start", changes=True)
_BACKWARD = Patch(_WHY, torch_compat.run_backward, changes=True)
_DEFAULT_DEVICE = Patch(_WHY, torch_compat.device_context.member("__init__"), changes=True)
_LOADING = Patch(_WHY, "torch:load", changes=True)
_MODULES = Patch(_WHY, "torch.nn:Module.cuda", changes=True)
_GENERATORS = Patch(_WHY, "torch:Generator", changes=True)


def is_cuda(device: object) -> bool:
    if isinstance(device, torch.device):
        return device.type == "cuda"
    return device.startswith("cuda") if isinstance(device, str) else type(device) is int


def on_cpu(device: Any) -> Any:
    return "cpu" if is_cuda(device) else device


def install(on_use: Callable[[], None]) -> "DeviceMapper":
    mapper = DeviceMapper(on_use)
    mapper.__enter__()  # type: ignore[no-untyped-call]

    def mapped(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        with mapper:
            return function(*args, **kwargs)

    def start_thread(start: Function, thread: threading.Thread) -> None:
        vars(thread)["run"] = functools.partial(mapped, thread.run)
        start(thread)

    def load(original: Function, /, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        return original(f, "meta" if str(map_location) == "meta" else "cpu", *args, **kwargs)

    # A mode holds for one thread, and not inside the call that it passes on, which for backward() is all the hooks.
    _THREADS.wrap(start_thread)
    _BACKWARD.wrap(mapped)
    _DEFAULT_DEVICE.wrap(lambda init, context, device: init(context, on_cpu(device)))
    _LOADING.wrap(load)
    _MODULES.wrap(lambda _, module, *args, **kwargs: module.to("cuda"))
    _GENERATORS.replace(lambda name, original: _AnyGenerator)
    return mapper


class DeviceMapper(TorchFunctionMode):
    def __init__(self, on_use: Callable[[], None]) -> None:
        super().__init__()
        self._on_use, self._parse_to = on_use, torch_compat.parse_to.value
        self.has_placed = False

    def __torch_function__(self, func: Function, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.record_stream:
            return None
        if func in (Tensor.cuda, Tensor.pin_memory):
            func, args, kwargs = Tensor.to, (args[0], "cpu"), {}
        elif is_cuda(kwargs.get("device")) or kwargs.get("pin_memory"):
            kwargs = {name: value for name, value in kwargs.items() if name != "pin_memory"} | {"device": "cpu"}
        elif func is Tensor.to and len(args) > 1 and is_cuda(args[1]):
            args = (args[0], "cpu", *args[2:])
        elif func is Tensor.type and len(args) > 1 and isinstance(args[1], str) and ".cuda." in args[1]:
            args = (args[0], args[1].replace(".cuda.", "."), *args[2:])
        elif func is torch.device and args and type(args[0]) is int:
            args = ("cuda", *args)
        elif func is self._parse_to and args and is_cuda(args[0]):
            args = ("cpu", *args[1:])
        else:
            return func(*args, **kwargs)
        self.has_placed |= func is not torch.device
        self._on_use()
        return func(*args, **kwargs)


_GENERATOR = torch.Generator


class _MakesGenerators(type):
    def __call__(cls, device: Any = "cpu") -> Any:
        return _GENERATOR(on_cpu(device))

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _GENERATOR)


class _AnyGenerator(metaclass=_MakesGenerators):
    """torch.Generator's constructor passes through no mode, and cannot be patched."""
