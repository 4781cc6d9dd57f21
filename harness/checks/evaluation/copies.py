"""Runs of one process that evaluate with the ranks' weights."""

from dataclasses import dataclass

from harness.checks.base import Runs
from harness.checks.short_run import try_run
from harness.checks.training import training
from harness.evidence.instruments import (
    EvaluationVariant,
    RecordEvaluations,
    RecordPhases,
    ReplayEvaluations,
    ShortenDatasets,
)
from harness.evidence.phases import Evaluated
from harness.evidence.run import Run
from harness.evidence.spec import RunSpec
from harness.scenario.job import Job

ByKey = dict[str, Evaluated]


@dataclass(frozen=True)
class Copies:
    job: Job
    runs: Runs
    of_ranks: Run
    evaluations: list[Evaluated]  # rank 0's

    def run(self, name: str, *variants: EvaluationVariant) -> list[ByKey]:
        """For each variant, the evaluations that had the ranks' weights."""
        job, runs, spec = self.job, self.runs, self.of_ranks.spec
        if job.nodes > 1 and len(variants) > 1:  # the weights are on node 0
            return [self.run(name, variant)[0] for variant in variants]
        folder = next(one.folder for one in spec.recorders if isinstance(one, RecordEvaluations))
        runs.share(folder, with_all=False)
        numbers = {evaluated.key: evaluated.number for evaluated in self.evaluations}
        replay = ReplayEvaluations(folder=folder, ranks=job.world_size, numbers=numbers, variants=list(variants))
        steps = (self.evaluations[-1].step + 2) * job.world_size
        program = training(job, runs.setting, world_size=1, steps=steps, preseed=True)
        shortening = [
            one for one in getattr(spec.program, "instruments", {}).values() if isinstance(one, ShortenDatasets)
        ]
        run = try_run(
            runs,
            RunSpec(
                name=name,
                world_size=len(variants),
                program=program.with_instruments(*shortening, replay, RecordPhases()),
                counts_for_liveness=False,
                copies=True,
            ),
        )
        evaluations = [copy.evaluations for copy in run.ranks] if run else [[] for _ in variants]
        return [{one.key: one for one in own if one.has_weights and one.key in numbers} for own in evaluations]
