"""The options of `compare`."""

import os
import shutil
from pathlib import Path
from typing import Literal

from pydantic import Field

from harness.checks.compare.revision import Revision
from harness.errors import UsageError
from harness.judging.timing import WARMUP_STEPS
from harness.scenario import WrittenWorkload, resolve_workload
from harness.scenario.job import Job, Script, Workload
from harness.scenario.options import AnyCase, NonEmptyText, OneOrMany, Options, ScriptArguments
from harness.scenario.spelling import quoted


class CompareOptions(Options):
    against: WrittenWorkload | None = Field(None, description="The implementation that the workload is held against.")
    base: NonEmptyText | None = Field(None, description="A git revision, whose files the other side runs.")
    base_python: NonEmptyText | None = Field(None, description="A Python, or its environment, for the other side.")
    base_image: NonEmptyText | None = Field(None, description="A container image for the other side.")
    base_args: ScriptArguments | None = Field(None, description="The other side's arguments, in place of the script's.")
    match: AnyCase[Literal["bits", "rounding"]] | None = Field(
        None, description="How closely the two must agree (`rounding` if a base is given, and else `bits`)."
    )
    aspects: OneOrMany[AnyCase[Literal["weights", "time", "memory"]]] = Field(
        ["weights", "time", "memory"], min_length=1, description="What to compare."
    )
    rtol: float = Field(0.1, ge=0, description="The share by which the workload's median step may be slower.")
    atol: float = Field(0.002, ge=0, description="Seconds that it may be slower besides.")
    memory_rtol: float | None = Field(
        None, ge=0, description="The share by which its peak memory may be higher (0 on CUDA, 0.1 on the CPU)."
    )

    @property
    def has_base(self) -> bool:
        return any(one is not None for one in (self.base, self.base_python, self.base_image, self.base_args))

    @property
    def allows_rounding(self) -> bool:
        return self.match == "rounding" if self.match else self.has_base

    def problem(self, job: Job) -> str | None:
        if not (self.against or self.has_base):
            return "there is nothing to compare with; set `against`, `base`, `base_python`, `base_image` or `base_args`"
        if self.base_python and self.base_image:
            return "a base runs either in another Python or in an image; name only one of them"
        if not job.is_script and not (self.against and self.against.is_script) and (self.base or self.base_args):
            return "a built-in workload has no revision and no arguments; compare it through `against`"
        other = self.other_workload(job)
        self.python(job)
        self.revision(job)
        if "time" in self.aspects and min(job.workload.steps, other.steps) <= WARMUP_STEPS and not self.allows_rounding:
            return f"the first {WARMUP_STEPS} steps are not timed; use more steps, or take time out of aspects"
        return None

    def other_workload(self, job: Job) -> Workload:
        other = resolve_workload(self.against, job) if self.against else job.workload
        if self.base_args is None or not isinstance(other, Script):
            return other
        keys = {"script": other.script and str(other.script), "module": other.module, "preseed": other.preseed}
        sizes = {"steps": other.steps, "global_batch": other.global_batch}
        return resolve_workload(WrittenWorkload.model_validate({**keys, **sizes, "args": self.base_args}), job)

    def python(self, job: Job) -> str | None:
        """Links stay unresolved, since a virtual environment's Python is one. Raises UsageError."""
        if not self.base_python:
            return None
        path = job.folder / os.path.expanduser(self.base_python)
        candidates = (str(path / "bin" / "python"), str(path), self.base_python)
        if found := next(filter(None, map(shutil.which, candidates)), None):
            return os.path.abspath(found)
        raise UsageError(f"there is no Python {quoted(self.base_python)}; name one such as ../old/bin/python")

    def revision(self, job: Job) -> Revision | None:
        """Raises UsageError."""
        if not self.base:
            return None
        script: Path | None = getattr(self.other_workload(job), "script", None)
        revision = Revision.find(self.base, script.resolve().parent if script else job.folder)
        if script and not revision.has(script):
            raise UsageError(f"the revision {revision} has no {script.name}; commit it, or name a revision that has it")
        return revision
