"""Starts the workload and what it is compared with."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from harness.checks.compare.options import CompareOptions
from harness.errors import Unverified
from harness.evidence.instruments import Instrument
from harness.evidence.run import Run
from harness.evidence.spec import RunSpec, Training
from harness.instruments.base import RunAsBase
from harness.instruments.faults import InjectFaults
from harness.judging.base import Runs
from harness.judging.blame import blame
from harness.judging.training import get_training_run, require_training, training_program
from harness.scenario.job import BuiltIn, Job


@dataclass
class PairedRuns:
    """Runs of both sides in turn, as they train when left alone."""

    job: Job
    runs: Runs
    name: str  # of the other side
    other_program: Training
    has_base: bool
    is_preseeded: bool = False  # by the harness, since the other side does not seed itself
    own: list[Run] = field(default_factory=list)
    other: list[Run] = field(default_factory=list)

    @classmethod
    @contextmanager
    def open(cls, job: Job, options: CompareOptions, runs: Runs) -> Iterator["PairedRuns"]:
        other, revision = options.other_workload(job), options.revision(job)
        is_unsplit = isinstance(other, BuiltIn) and other.strategy == "ddp"
        program = training_program(replace(job, model_parallel_size=1) if is_unsplit else job, runs.job_env, other)
        name = f"the other {other}" if str(other) == str(job.workload) and not options.has_base else str(other)
        name += f" at {revision}" if revision else ""
        name += f" in {place}" if (place := options.base_python or options.base_image) else ""
        name += "" if options.base_args is None else f" with {shlex.join(options.base_args) or 'no arguments'}"
        with revision.checked_out() if revision else nullcontext() as checkout:
            base = RunAsBase(checkout=checkout, python=options.python(job), image=options.base_image)
            yield cls(job, runs, name, program.with_instruments(base), options.has_base)

    def preseeded(self) -> "PairedRuns":
        return replace(self, is_preseeded=True, own=[], other=[])

    def add_round(self, most_steps: int | None = None) -> None:
        suffix = (", seeded" if self.is_preseeded else "") + (f" {len(self.own) + 1}" if self.own else "")
        main = self.runs.main
        assert isinstance(main.program, Training)
        own_steps, other_steps = (min(one.steps, most_steps or one.steps) for one in (main.program, self.other_program))
        program = self._seeded(main.program).model_copy(update={"steps": own_steps})
        own = main.model_copy(update={"name": main.name + suffix, "program": program})
        self.own.append(get_training_run(self.runs, own))
        require_training(self.own[-1])
        # Observed as the main run is, so that both peaks hold the same memory of the harness's.
        other = self.spec("base" if self.has_base else "against", True, *main.recorders, steps=other_steps)
        other = other.model_copy(update={"name": other.name + suffix, "counts_for_liveness": not self.has_base})
        if not (run := self.runs.get(other)).complete and self.has_base:
            message = f"the base, {self.name}, does not run: {blame(run, name_the_run=False)[0].message}"
            hint = f"Its output is in {run.log} in the results folder. If it takes other arguments, use --base-args."
            raise Unverified("base_failed", message, hint)
        try:
            require_training(get_training_run(self.runs, other))
        except Unverified as error:
            error.message = f"in the base, {error.message}" if self.has_base else error.message
            raise
        self.other.append(run)

    def spec(self, name: str, is_other: bool, *instruments: Instrument, **changes: Any) -> RunSpec:
        """For a further run of one side, whose failure only this check judges."""
        faults = [InjectFaults(faults=self.job.step_faults)] if self.job.step_faults else []
        own = training_program(self.job, self.runs.job_env).with_instruments(*faults)
        program = self.other_program if is_other else own
        program = self._seeded(program).model_copy(update=changes).with_instruments(*instruments)
        return RunSpec(name=name, world_size=self.job.world_size, program=program, counts_for_liveness=False)

    def _seeded(self, program: Training) -> Training:
        return program.model_copy(update={"preseed": True}) if self.is_preseeded else program
