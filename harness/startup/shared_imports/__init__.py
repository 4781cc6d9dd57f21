"""Runs a script's first imports once, in a fork server, and lets each rank confirm that they hold for it too."""

import os
import random
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from harness.evidence.assignment import Assignment, ImportPlan
from harness.evidence.run import Ended
from harness.instruments.cuda_on_cpu import CudaOnCpu
from harness.instruments.shared_gpus import ShareGpus
from harness.rank import aliases
from harness.rank.event_sender import EventSender
from harness.startup.shared_imports import known_packages
from harness.startup.shared_imports.guard import ImportGuard, ImportTrace

_loaded: tuple[ImportPlan, ImportTrace] | None = None


def load(plan: ImportPlan, refuse: Callable[[int, str], NoReturn]) -> list[str]:
    """In a fork server. `refuse` is told the first statement that is unsafe, and why. Returns the files read."""
    global _loaded
    guard = ImportGuard(plan, refuse)
    guard.run()
    aliases.find_in_new_objects()
    guard.remove_stand_ins()
    _loaded = plan, guard.trace
    return sorted(guard.trace.files_read)


def adopt(assignment: Assignment, sender: EventSender) -> None:
    """Just before the script starts. If an import would have gone differently here, the run starts anew without it."""
    if _loaded is None:
        return
    plan, trace = _loaded
    if difference := min(_differences(assignment, trace), default=None):
        statement, why = difference
        note = plan.first(statement + 1).note(why)
        print(note, file=sys.stderr, flush=True)
        sender.stop(Ended(how="unable", reason="harness_error", message=note, shareable_imports=statement))
    for name, value in trace.variables_written.items():
        os.environ.pop(name, None) if value is None else os.environ.update({name: value})
    for generator in trace.unseeded_generators:
        generator.seed()
    for _ in range(trace.words_drawn):  # if the harness has seeded the generator, the imports would have advanced it
        random.getrandbits(32)
    known_packages.refresh()
    os.write(2, Path(trace.output).read_bytes())


def main_module() -> ModuleType:
    """An empty module to run the script in."""
    return sys.modules["__main__"] if _loaded else ModuleType("__main__")


def _differences(assignment: Assignment, trace: ImportTrace) -> Iterator[tuple[int, str]]:
    for name, (statement, value) in trace.variables_read.items():
        if os.environ.get(name) != value:
            yield statement, f"reads the variable {name}"
    for names, statement in trace.variable_listings.items():
        if set(os.environ) != names:
            yield statement, "goes through all environment variables"
    for path, statement in trace.relative_paths.items():
        if os.path.lexists(path):
            yield statement, f"looks for {path} in the current folder"
    for folder in set(sys.path) - set(trace.python_path):
        for name in {entry.partition(".")[0] for entry in _entries(folder)} & trace.modules_sought.keys():
            spec = PathFinder.find_spec(name, [folder])
            if spec and (spec.origin or not getattr(sys.modules.get(name), "__file__", None)):
                yield trace.modules_sought[name], f"would find the module {name} in {folder}"
    if trace.asked_about_cuda is not None and (assignment.spec.has(CudaOnCpu) or assignment.spec.has(ShareGpus)):
        yield trace.asked_about_cuda, "asks about CUDA"


def _entries(folder: str) -> list[str]:
    return os.listdir(folder) if os.path.isdir(folder) else []
