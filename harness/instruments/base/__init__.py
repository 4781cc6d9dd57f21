"""Runs a workload as its base: with the files of a git revision, in another Python, or in a container image."""

import os

from harness.evidence.instruments import Intervention
from harness.evidence.position import is_library
from harness.evidence.record import Record
from harness.evidence.spec import JobEnv, RunSpec, Training


class Checkout(Record):
    """A revision's files. Those of the work tree /home/ann/gpt lie in `root`/home/ann/gpt."""

    work_tree: str
    root: str

    def path_of(self, path: str) -> str:
        """Returns the revision's counterpart of an absolute path in the work tree, and any other text as it is."""
        if not os.path.isabs(path) or "\0" in path or is_library(path + os.sep):
            return path
        folder, name = os.path.split(path)
        # The last part stays unresolved if it can, since a tracked link may lead elsewhere in the revision.
        for real in (os.path.normpath(os.path.join(os.path.realpath(folder), name)), os.path.realpath(path)):
            if _lies_in(real, self.work_tree) and not _lies_in(real, self.root):
                is_shared = os.path.realpath(self.root + real) == real  # through a link, as untracked data is
                return path if is_shared else self.root + real
        return path

    def argument(self, text: str) -> str:
        option, equals, path = text.rpartition("=")
        return option + equals + self.path_of(path)


class RunAsBase(Intervention):
    listener = "in_rank:WorkTreeGuard"

    checkout: Checkout | None = None
    python: str | None = None
    image: str | None = None


def base_of(spec: RunSpec) -> RunAsBase:
    found = spec.program.instrument(RunAsBase) if isinstance(spec.program, Training) else None
    return found or RunAsBase()


def in_checkout(spec: RunSpec, job_env: JobEnv) -> tuple[RunSpec, JobEnv]:
    """Returns both with their paths leading into the revision's files, if the run is to use any."""
    checkout, program = base_of(spec).checkout, spec.program
    if not (checkout and isinstance(program, Training)):
        return spec, job_env
    script = program.script and checkout.path_of(program.script)
    program = program.model_copy(update={"script": script, "args": list(map(checkout.argument, program.args))})
    env = {name: os.pathsep.join(map(checkout.path_of, value.split(os.pathsep))) for name, value in job_env.env.items()}
    moved = {"folder": checkout.path_of(job_env.folder), "cwd": checkout.path_of(job_env.cwd), "env": env}
    return spec.model_copy(update={"program": program}), job_env.model_copy(update=moved)


def _lies_in(path: str, folder: str) -> bool:
    return (path + os.sep).startswith(folder.rstrip(os.sep) + os.sep)
