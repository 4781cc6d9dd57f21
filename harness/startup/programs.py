"""Runs what the rank was started for: a training script as `__main__`, or a probe."""

import builtins
import importlib
import os
import runpy
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from importlib.machinery import SourceFileLoader
from pathlib import Path

import torch
import torch.distributed as dist

from harness.evidence import one_process
from harness.evidence.assignment import Assignment, View
from harness.evidence.run import Observation
from harness.evidence.spec import Probe, Training
from harness.instruments.counters.importing import compile_script
from harness.rank.context import Context
from harness.rank.event_sender import EventSender
from harness.rank.patching import Function
from harness.sandbox.folders import holds_no_files, lies_in
from harness.seeding import seed_everything
from harness.startup import shared_imports

_CONFIGS, _LARGEST_CONFIG = (".json", ".yaml", ".yml", ".toml"), 1 << 20


def run_as_main(assignment: Assignment, program: Training, sender: EventSender) -> None:
    view = assignment.view
    root = view.root if view else ""
    if view:
        os.chdir(root + os.path.realpath(assignment.job_env.folder))
        os.environ["PWD"] = os.getcwd()
    private = view.private if view else assignment.scratch
    checkpoint = os.path.join(private, "harness-checkpoint")
    arguments = [_in_view(argument, view).replace("{checkpoint}", checkpoint) for argument in program.args]
    arguments = [argument.replace("{local_rank}", assignment.variables["LOCAL_RANK"]) for argument in arguments]
    if program.alone_of:
        arguments = [_with_config_for_one(argument, program.alone_of, private) for argument in arguments]
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = shared_imports.main_module()
    vars(main)["__builtins__"] = builtins
    if program.script is None:
        sys.argv = ["-m", *arguments]
        if program.is_user_script:
            sys.path.insert(0, os.getcwd())
        shared_imports.adopt(assignment, sender)
        vars(runpy)["_run_module_as_main"](program.module)
        return
    folder, name = os.path.split(program.script)
    path = main.__file__ = os.path.join(root + os.path.realpath(folder), name)
    main.__loader__ = SourceFileLoader("__main__", path)
    sys.argv = [path, *arguments]
    sys.path.insert(0, root + os.path.dirname(os.path.realpath(program.script)))
    shared_imports.adopt(assignment, sender)
    exec(compile_script(path), vars(main))


def run_as_started(work: Callable[[], None]) -> None:
    """The function of a process that the script started."""
    work()


def _with_config_for_one(argument: str, world_size: int, private: str) -> str:
    """If the argument names a config file with degrees of parallelism, returns that of a copy in which they are 1."""
    option, equals, path = argument.rpartition("=")
    if not (path.endswith(_CONFIGS) and os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_CONFIG):
        return argument
    text = Path(path).read_text(encoding="utf-8", errors="surrogateescape")
    if (changed := one_process.in_config(text, world_size)) == text:
        return argument
    copy = Path(tempfile.mkdtemp(dir=private), os.path.basename(path))
    copy.write_text(changed, encoding="utf-8", errors="surrogateescape")
    return f"{option}{equals}{copy}"


def _in_view(argument: str, view: View | None) -> str:
    """An absolute path leads into the mirror, so that it does for compiled code and other programs too."""
    option, equals, path = argument.rpartition("=")
    is_path = os.path.isabs(path) and os.path.isdir("/".join(path.split("/")[:2])) and not holds_no_files(path)
    if view and view.root and is_path and not lies_in(os.path.realpath(path), view.real):
        return option + equals + view.root + path
    return argument


def run_probe(assignment: Assignment, probe: Probe, device: torch.device, sender: EventSender) -> None:
    job_env = assignment.job_env
    module, _, name = probe.function.partition(":")
    function = getattr(importlib.import_module(module), name)
    with _any_algorithm() if probe.any_algorithm and job_env.backend == "nccl" else nullcontext():
        _call_probe(assignment, function, probe, device, sender)


@contextmanager
def _any_algorithm() -> Iterator[None]:
    """A group that is made under deterministic algorithms never uses NVLS, which training on NVSwitch does."""
    was_on, warn_only = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    torch.use_deterministic_algorithms(False)
    yield
    torch.use_deterministic_algorithms(was_on, warn_only=warn_only)


def _call_probe(
    assignment: Assignment, function: Function, probe: Probe, device: torch.device, sender: EventSender
) -> None:
    job_env = assignment.job_env
    dist.init_process_group(job_env.backend, device_id=device if job_env.backend == "nccl" else None)
    seed_everything(job_env.seed)
    context = Context(
        assignment.rank,
        assignment.spec.world_size,
        job_env.backend,
        device,
        job_env.seed,
        Path(job_env.folder),
        Path(assignment.scratch),
    )
    for value in function(context, probe.options):
        sender.send(Observation(value=value))
    if dist.is_initialized():
        dist.barrier()  # a rank that left early would cut off those still receiving from it
