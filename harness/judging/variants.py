"""A variant of the main run, such as one with short epochs, which checks judge just as they judge the main run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from harness.evidence.instruments import Intervention, Recorder, UsesScratch
from harness.evidence.run import Run
from harness.evidence.spec import JobEnv, RunSpec, Training
from harness.instruments.phases import RecordPhases
from harness.instruments.short_datasets import ShortenDatasets
from harness.judging.base import Runs
from harness.judging.training import training_program
from harness.scenario.job import Job


@dataclass(frozen=True)
class Variant:
    name: str
    prefix: str  # of a finding's message, since its steps are those of that run
    steps: int
    shortening: ShortenDatasets | None = None  # None for the script's own epochs
    interventions: tuple[Intervention, ...] = ()
    recorders: tuple[Recorder, ...] = ()  # besides those of the main run
    with_main_recorders: bool = True
    world_size: int | None = None
    is_sealed: bool = False

    def runs(self, job: Job, runs: Runs) -> "VariantRuns":
        return VariantRuns(self, job, runs)

    def get(self, job: Job, runs: Runs) -> Run:
        return runs.get(self.runs(job, runs).main)


class VariantRuns:
    """Stands in for a job's runs. Its `main` is the variant, and every further run of the script is varied alike."""

    def __init__(self, variant: Variant, job: Job, runs: Runs) -> None:
        self._variant, self._runs = variant, runs
        workload, world_size = replace(job.workload, steps=variant.steps), variant.world_size or job.world_size
        self.job = replace(job, workload=workload, world_size=world_size)
        kept = (one for one in runs.main.recorders if one.in_short_epochs and variant.with_main_recorders)
        program = training_program(self.job, runs.job_env).with_instruments(*kept, *variant.recorders)
        self.main = self.varied(RunSpec(name=variant.name, world_size=world_size, program=program))

    @property
    def job_env(self) -> JobEnv:
        return self._runs.job_env

    @property
    def shares_files(self) -> bool:
        return self._runs.shares_files

    @property
    def so_far(self) -> Sequence[Run]:
        return self._runs.so_far

    def get(self, spec: RunSpec) -> Run:
        return self._runs.get(self.varied(spec))

    def share(self, folder: str, with_all: bool) -> None:
        self._runs.share(self._own(folder), with_all)

    def varied(self, spec: RunSpec) -> RunSpec:
        if not isinstance(program := spec.program, Training):
            return spec
        variant = self._variant
        instruments = {
            name: one.model_copy(update={"folder": self._own(one.folder)}) if isinstance(one, UsesScratch) else one
            for name, one in program.instruments.items()
        }
        is_sealed = program.is_sealed or variant.is_sealed
        program = program.model_copy(update={"instruments": instruments, "is_sealed": is_sealed})
        program = program.with_instruments(RecordPhases(), *filter(None, [variant.shortening]), *variant.interventions)
        return spec.model_copy(update={"name": self._own(spec.name), "program": program, "counts_for_liveness": False})

    def _own(self, name: str) -> str:
        """A name for a run or a scratch folder that the main run does not use."""
        return name if name.endswith(self._variant.name) else f"{name}, {self._variant.name}"
