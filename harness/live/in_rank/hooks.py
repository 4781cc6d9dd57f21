"""Wraps a few of torch's functions, and makes a process a rank once it shows that it is one.

These are not `Patch`es, because a patch that fails ends the run, and here the job must go on.
"""

import functools
import multiprocessing.process
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

import torch
import torch.distributed as dist
from torch.compiler import is_compiling
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

from harness import torch_compat
from harness.live.in_rank.recorder import Recorder
from harness.live.in_rank.reporter import Reporter
from harness.live.protocol import CLAIMED_VARIABLE

Function = Callable[..., Any]

_recorder = Recorder()
_reporter: Reporter | None = None
_OF_PARENT: list[Recorder] = []


def install() -> None:
    """Every private name is looked up before anything is wrapped."""
    engine, loader = torch_compat.run_backward, torch_compat.loader_iterator.value
    waits = (torch_compat.broadcast_buffers, torch_compat.rebuild_buckets, torch_compat.future.member("wait"))
    torch_compat.verify(engine, *waits, torch_compat.world, torch_compat.sequence_number, torch_compat.graph_task_id)
    _hide_from_compiler(_observed(len).__code__, with_callees=False)
    _hide_from_compiler(_guarded.__code__, with_callees=True)
    _hide_from_compiler(_after_step.__code__, with_callees=True)
    os.register_at_fork(after_in_child=_forget_parent)

    joining = _observed(dist.init_process_group, _before_joining, _after_joining)
    for module in ("torch.distributed", torch_compat.C10D, torch_compat.DEVICE_MESH):
        if hasattr(sys.modules.get(module), "init_process_group"):
            vars(sys.modules[module])["init_process_group"] = joining
    _wrap(engine.owner, engine.name, Recorder.before_backward, Recorder.after_backward)
    for owner, name in [(dist.Work, "wait"), *((one.owner, one.name) for one in waits)]:
        _wrap(owner, name, Recorder.before_wait, Recorder.after_wait)
    _wrap(loader, "__next__", Recorder.before_batch, Recorder.after_batch)
    _wrap(DistributedDataParallel, "__init__", _first_argument, Recorder.note_ddp)
    _wrap(torch.optim.Optimizer, "__init__", _first_argument, Recorder.note_optimizer)
    _wrap(torch.cuda.CUDAGraph, "capture_begin", Recorder.begin_capture)
    _wrap(torch.cuda.CUDAGraph, "capture_end", _first_argument, Recorder.end_capture)
    _wrap(torch.cuda.CUDAGraph, "replay", Recorder.note_replay)
    _wrap(multiprocessing.process.BaseProcess, "run", _first_argument, _after_process)
    register_optimizer_step_post_hook(_after_step)

    rank, world_size = _number("RANK"), _number("WORLD_SIZE")
    # Kubeflow gives the launcher itself a RANK, but no LOCAL_RANK.
    if rank is not None and world_size and "LOCAL_RANK" in os.environ and CLAIMED_VARIABLE not in os.environ:
        _become_rank(rank, world_size, in_group=False)


def install_for_deepspeed(module: ModuleType) -> None:
    _wrap(module.DeepSpeedEngine, "__init__", _first_argument, Recorder.note_engine)


def _wrap(owner: Any, name: str, before: Function, after: Function | None = None) -> None:
    setattr(owner, name, _observed(getattr(owner, name), before, after))


def _observed(original: Function, before: Function | None = None, after: Function | None = None) -> Function:
    """Calls `before(recorder, args, kwargs)`, and unless that gives None, `after(recorder, that, result, error)`."""

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or (token := _guarded(before, args, kwargs)) is None:
            return original(*args, **kwargs)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            _guarded(after, token, None, error)
            raise
        _guarded(after, token, result, None)
        return result

    return call


def _guarded(hook: Function | None, *args: Any) -> Any:
    """After the first exception in a hook, only those run that keep the rank in touch, and the monitor is told why."""
    if hook is None or (_recorder.facts.failure and hook not in (_first_argument, _after_process)):
        return None
    try:
        return hook(_recorder, *args)
    except Exception as error:
        if _is_from_signal_handler(error):
            raise
        _recorder.facts.failure = f"{type(error).__name__}: {error}"[:500]
        if _reporter is None:
            with suppress(OSError):
                os.write(2, f"harness: this process runs on, but cannot be watched: {error!r}\n".encode())
        return None


def _is_from_signal_handler(error: Exception) -> bool:
    """The job's own handler may run in the middle of a hook. What it raises, as torchrun's does, is for the job."""
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    codes = {getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def _hide_from_compiler(code: Any, with_callees: bool) -> None:
    """torch.compiler.disable would import the compiler, and would break a graph that must stay whole."""
    action = torch_compat.frame_action.value
    strategy = torch_compat.frame_strategy.value(action.SKIP, action.SKIP if with_callees else action.DEFAULT)
    torch_compat.set_frame_strategy.value(code, strategy)


def _first_argument(recorder: Recorder, args: tuple[Any, ...], kwargs: object) -> Any:
    return args[0] if args else None


def _after_step(optimizer: Any, args: object, kwargs: object) -> None:
    if not is_compiling():
        _guarded(_step, optimizer)


def _step(recorder: Recorder, optimizer: Any) -> None:
    if _reporter is None and CLAIMED_VARIABLE not in os.environ:
        _become_rank(0, 1, in_group=False)  # a job of one process
    recorder.after_step(optimizer)


def _before_joining(recorder: Recorder, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """A rank may hang in this very call, so it says who it is beforehand if it can. Returns its meeting place."""
    given = dict(zip(("backend", "init_method", "timeout", "world_size", "rank", "store"), args, strict=False)) | kwargs
    rank, world_size = (
        _number(name.upper()) if given.get(name) in (None, -1) else int(given[name]) for name in ("rank", "world_size")
    )
    master_addr = _meeting_place(given.get("init_method"), given.get("store"))
    if rank is not None and world_size:
        _become_rank(rank, world_size, in_group=True, master_addr=master_addr)
    return master_addr


def _meeting_place(init_method: str | None, store: object) -> str:
    """The host at which the ranks meet. Without one they are all taken to be here, unless Slurm says otherwise."""
    host = store.host if isinstance(store, dist.TCPStore) else None
    if init_method and init_method.startswith("tcp://"):
        host = urlsplit(init_method).hostname
    return host or os.environ.get("MASTER_ADDR") or ("" if (_number("SLURM_NNODES") or 1) > 1 else "127.0.0.1")


def _after_joining(recorder: Recorder, master_addr: str, result: object, error: BaseException | None) -> None:
    if error is None:
        _become_rank(dist.get_rank(), dist.get_world_size(), in_group=True, master_addr=master_addr)
        recorder.facts.backend = str(dist.get_backend_config())


def _after_process(recorder: Recorder, token: object, result: object, error: BaseException | None) -> None:
    """multiprocessing keeps a child's exception from Python's own handling, and may leave without running atexit."""
    if _reporter:
        _reporter.finish(error)


def _become_rank(rank: int, world_size: int, in_group: bool, master_addr: str = "") -> None:
    global _reporter
    os.environ[CLAIMED_VARIABLE] = "1"
    if _reporter is None:
        _recorder.start(_guarded)
        _reporter = Reporter(_recorder)
    _reporter.introduce(rank, world_size, in_group, master_addr)


def _forget_parent() -> None:
    """A forked child, such as a loader's worker, is no rank until it joins a group itself."""
    global _recorder, _reporter
    if _reporter:
        _reporter.close_in_child()
        # Freeing the parent's CUDA events here would abort the child.
        _OF_PARENT.append(_recorder)
        _recorder, _reporter = Recorder(), None


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isascii() and text.isdigit() else None
