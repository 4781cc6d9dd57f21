"""The runs of both implementations. They alternate, so that a machine's drift reaches both alike."""

from dataclasses import replace

from harness.checks.base import Runs
from harness.checks.training import observe, require_training, training
from harness.evidence.run import Run
from harness.evidence.spec import RunSpec
from harness.scenario.job import BuiltIn, Job, Workload


class Trial:
    def __init__(self, job: Job, other: Workload, runs: Runs) -> None:
        is_unsplit = isinstance(other, BuiltIn) and other.strategy == "ddp"
        layout = replace(job, model_parallel_size=1) if is_unsplit else job
        # Observed as the main run is, so that both peaks hold the same memory of the harness's.
        against = training(layout, runs.setting, other).with_instruments(*runs.main.recorders)
        self._specs = runs.main, RunSpec(name="against", world_size=job.world_size, program=against)
        self._runs = runs
        self.name = f"the other {other}" if str(other) == str(job.workload) else str(other)
        self.own: list[Run] = []
        self.other: list[Run] = []

    def add_round(self) -> None:
        for spec, done in zip(self._specs, (self.own, self.other), strict=True):
            name = f"{spec.name} {len(done) + 1}" if done else spec.name
            run = observe(self._runs, spec.model_copy(update={"name": name}))
            require_training(run)
            done.append(run)
