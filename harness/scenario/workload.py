"""The `workload` key: as it is written, and as a job runs it."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, model_validator

from harness.errors import UsageError
from harness.scenario import limits
from harness.scenario.fields import Precision, Step, Strategy, Text
from harness.scenario.job import BuiltIn, Job, Script, Workload
from harness.scenario.node import quoted, suggestion
from harness.scenario.options import AnyCase, Arguments
from harness.scenario.placeholders import fill_placeholders, per_rank_batch
from harness.scenario.shorthand import Shorthand
from harness.wording import listing
from harness.workloads import shapes

DEFAULT_STEPS = 20

_BUILT_IN_KEYS = ("strategy", "precision", *shapes.Shape.model_fields)
_SCRIPT_KEYS = ("args", "preseed")
_LAUNCHER = re.compile(r"(python[\d.]*|torchrun|accelerate|deepspeed|mpirun|srun)(\s|$)")
_NO_SCRIPTS = {
    **dict.fromkeys((".yaml", ".yml"), "is YAML, not Python; run a scenario with `harness run`"),
    ".sh": "is a shell script; name the Python file that it starts",
    ".ipynb": "is a notebook; export it with `jupyter nbconvert --to script`",
}


class WrittenWorkload(Shorthand, shapes.Shape):
    """What the ranks train: a built-in model, a script or a module."""

    main_key = "name"

    name: AnyCase[Literal["mlp", "convnet", "transformer"]] | None = Field(None, description="A built-in workload.")
    script: Text | None = Field(None, description="A training script, relative to the scenario file.")
    module: Text | None = Field(None, description="A module to run, as with python -m.")
    args: Arguments = Field(
        [], description="May hold {seed}, {world_size}, {global_batch}, {per_rank_batch} and {steps}."
    )
    steps: Step | None = Field(None, description="Stop after this many optimizer steps (20).")
    global_batch: int | None = Field(None, ge=1, description="Samples in one step, over all ranks.")
    preseed: bool = Field(False, description="Seed the generators before the script starts.")
    strategy: Strategy | None = Field(None, description="In compare.against only: this built-in's own strategy.")
    precision: Precision | None = Field(None, description="In compare.against only: this built-in's own precision.")

    @classmethod
    def key_of(cls, value: Any) -> str:
        return "script" if isinstance(value, str) and re.search(r"\.py(\s|$)", value) else "name"

    @property
    def is_script(self) -> bool:
        return bool(self.script or self.module)

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> "WrittenWorkload":
        kinds = [key for key in ("name", "script", "module") if getattr(self, key)]
        if len(kinds) > 1:
            raise ValueError(f"{listing(kinds)} exclude each other; keep one")
        for key in _BUILT_IN_KEYS if self.is_script else _SCRIPT_KEYS:
            if getattr(self, key):
                raise ValueError(
                    f"{key} describes built-in workloads, not a script; remove it"
                    if self.is_script
                    else f"{key} applies to a script; add the key script or module, or remove it"
                )
        if self.module and not all(part.isidentifier() for part in self.module.split(".")):
            raise ValueError(f"expected a module such as my.train, got {quoted(self.module)}; for a file use script")
        return self


def resolve_workload(written: WrittenWorkload, job: Job) -> Workload:
    """What it leaves out comes from the job's own workload. Raises UsageError if the job cannot run it."""
    own = job.workload
    steps = written.steps or own.steps
    global_batch = written.global_batch or own.global_batch
    if written.is_script:
        path = _existing_script(written.script, job.folder) if written.script else None
        script = Script(path, written.module, tuple(written.args), steps, global_batch, written.preseed)
        _check_script(script, replace(job, workload=script))
        return script

    like = own if isinstance(own, BuiltIn) else BuiltIn("mlp", steps, 0, shapes.Shape())
    name = written.name or like.name
    strategy = written.strategy or like.strategy
    knobs = written.model_dump(include=set(shapes.Shape.model_fields), exclude_none=True)
    if name == like.name:
        inherited = like.shape.model_dump(exclude_none=True, exclude=set() if strategy == "spatial" else {"halo"})
        knobs = inherited | knobs
    shape = shapes.Shape(**knobs)
    parts = job.model_parallel_size
    global_batch = global_batch or shapes.default_global_batch(
        shapes.data_parallel_size(strategy, job.world_size, parts)
    )
    if strategy == "ddp" and like.strategy != "ddp":
        parts = 1  # the job's mesh is for its own strategy
    if problem := shapes.problem(name, strategy, shape, job.world_size, parts, global_batch):
        raise UsageError(problem)
    _check_size(name, shapes.sizes(name, shape), global_batch)
    return BuiltIn(name, steps, global_batch, shape, strategy, written.precision or like.precision)


def _check_size(name: str, size: shapes.Sizes, global_batch: int) -> None:
    """Lower bounds: the ranks would die of what passes them, and that would read as a fault of the machine."""
    limit = f"past the limit of {limits.MAX_ELEMENTS:,} elements; use less"
    if size.depth * size.width**2 > limits.MAX_ELEMENTS:
        raise UsageError(f"width {size.width:,} and depth {size.depth:,} make weights {limit}")
    pixels = size.image_size**2 if name == "convnet" else 1
    if global_batch * size.width * pixels > limits.MAX_ELEMENTS:
        images = f" of image_size {size.image_size:,}" if name == "convnet" else ""
        raise UsageError(f"global_batch {global_batch:,}{images} makes a batch {limit}")


def _existing_script(written: str, folder: Path) -> Path:
    # Links stay unresolved, so that a script that is linked into the folder still lies inside it.
    path = Path(os.path.abspath(folder / os.path.expanduser(written)))
    if os.path.isdir(path):
        raise UsageError(f"the script {quoted(written)} is a folder; name the file to run")
    if path.suffix.lower() in _NO_SCRIPTS:
        raise UsageError(f"the script {quoted(written)} {_NO_SCRIPTS[path.suffix.lower()]}")
    if not os.path.isfile(path):
        if _LAUNCHER.match(written):
            raise UsageError(f"name the script alone, without {written.split()[0]}: the harness starts the ranks")
        if re.search(r"\.py\s", written):
            raise UsageError(f"there is no script {quoted(written)}; name the file alone, and give the rest as args")
        neighbours = sorted(file.name for file in path.parent.glob("*.py")) if os.path.isdir(path.parent) else []
        hint = suggestion(path.name, neighbours, "scripts there") if neighbours else ""
        raise UsageError(f"there is no script {quoted(written)} (looked for {path}){hint}")
    if not os.access(path, os.R_OK):
        raise UsageError(f"the script {path} cannot be read; check its permissions")
    return path


def _check_script(script: Script, job: Job) -> None:
    if script.global_batch:
        per_rank_batch(script.global_batch, job.data_parallel_size)
    fill_placeholders(
        script.args,
        seed=job.seed,
        world_size=job.world_size,
        data_parallel_size=job.data_parallel_size,
        global_batch=script.global_batch,
        steps=script.steps,
    )
