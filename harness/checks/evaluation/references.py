"""The runs in which one process evaluates with the ranks' weights, on its own samples or on theirs."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, zip_longest

from harness.checks.evaluation.numbers import Mismatch
from harness.checks.evaluation.records import (
    Evaluated,
    EvaluationVariant,
    RanksInputs,
    RecordEvaluations,
    ReplayEvaluations,
)
from harness.errors import Unverified
from harness.evidence.run import Run
from harness.evidence.spec import RunSpec
from harness.instruments.phases import RecordPhases
from harness.judging.base import Runs
from harness.judging.extra_runs import confirm
from harness.judging.training import training_program
from harness.scenario.job import Job

ByKey = dict[str, Evaluated]


@dataclass(frozen=True)
class ReferenceRuns:
    job: Job
    runs: Runs
    of_ranks: Run
    evaluations: list[Evaluated]  # rank 0's

    def run(self, name: str, *variants: EvaluationVariant) -> list[ByKey]:
        """For each variant, the evaluations that had the ranks' weights."""
        if self.job.nodes > 1 and len(variants) > 1:  # the weights are on node 0
            return [self.run(name, variant)[0] for variant in variants]
        self.runs.share(self._folder, with_all=False)
        numbers = self._numbers

        def evaluations(run: Run) -> list[ByKey]:
            """The last one of a copy that crashed may be cut short."""
            whole = (copy.all(Evaluated) if run.complete else copy.all(Evaluated)[:-1] for copy in run.ranks)
            return [{one.key: one for one in own if one.has_weights and one.key in numbers} for own in whole]

        def answers(run: Run) -> bool:
            return run.complete or all(len(own) == len(numbers) for own in evaluations(run))

        return evaluations(confirm(self.runs, self.spec(name, *variants), "what one process reports", answers))

    def on_ranks_samples(self, mismatch: Mismatch) -> tuple[Evaluated | None, Evaluated | None]:
        """One process's evaluation of all the ranks' batches, and of rank 0's. Either is None unless it had just those.

        A loader with indices loads the batches again. A stream cannot, so it is given what the ranks recorded. If the
        ranks took 20 batches of a stream where one process stops after 10, each of its batches is two of theirs.
        """
        ranks, alone = mismatch.ranks, mismatch.alone
        if batches_of([ranks]):
            of_all = [self.on_all_ranks(one.key) for one in self.evaluations]
            variants = [EvaluationVariant(batches=batches_of(one)) for one in (of_all, [own[:1] for own in of_all])]
        else:
            together = max(1, round(_forwards(ranks) / max(1, _forwards([alone]))))
            chosen = RanksInputs(ranks=self.job.world_size, together=together), RanksInputs(ranks=1, together=1)
            variants = [EvaluationVariant(ranks_inputs=one) for one in chosen]
        found: list[Evaluated | None] = [None, None]
        with suppress(Unverified):  # the script may not cope with batches that are not its own
            found = [one.get(alone.key) for one in self.run("evaluation of the ranks' batches", *variants)]
        as_ranks, as_first = (
            one if one and rows_of([one]) == rows_of(own) else None
            for one, own in zip(found, (ranks, ranks[:1]), strict=True)
        )
        return as_ranks, as_first

    def on_joined_batches(self, mismatch: Mismatch) -> Evaluated | None:
        """One process's evaluation of batches that each hold what all the ranks evaluated at the same time."""
        joined: dict[str, list[list[int]]] = {}
        for evaluated in self.evaluations:
            of_ranks = [batches_of([[own]]) for own in self.on_all_ranks(evaluated.key)]
            for loader in of_ranks[0]:
                turns = zip_longest(*(own.get(loader, ()) for own in of_ranks), fillvalue=())
                joined.setdefault(loader, []).extend(list(chain(*turn)) for turn in turns)
        with suppress(Unverified):
            (found,) = self.run("evaluation of the ranks' joined batches", EvaluationVariant(batches=joined))
            return found.get(mismatch.alone.key)
        return None

    def on_all_ranks(self, key: str) -> list[Evaluated]:
        return [one for rank in self.of_ranks.ranks for one in rank.all(Evaluated) if one.key == key]

    def spec(self, name: str, *variants: EvaluationVariant) -> RunSpec:
        job = self.job
        replay = ReplayEvaluations(
            folder=self._folder, ranks=job.world_size, numbers=self._numbers, variants=list(variants)
        )
        steps = (self.evaluations[-1].step + 2) * job.world_size
        program = training_program(job, self.runs.job_env, world_size=1, steps=steps, preseed=True)
        program = program.with_instruments(replay, RecordPhases())
        return RunSpec(name=name, world_size=len(variants), program=program, counts_for_liveness=False, copies=True)

    @property
    def _folder(self) -> str:
        return next(one.folder for one in self.of_ranks.spec.recorders if isinstance(one, RecordEvaluations))

    @property
    def _numbers(self) -> dict[str, int]:
        return {evaluated.key: evaluated.number for evaluated in self.evaluations}


def rows_of(evaluations: list[Evaluated]) -> Counter[int]:
    return Counter(row for own in evaluations for one in own.passes for row in one.rows)


def indices_of(evaluations: list[Evaluated]) -> Counter[tuple[str | None, int]]:
    passes = (one for own in evaluations for one in own.passes)
    return Counter((one.loader, index) for one in passes for batch in one.batches for index in batch)


def batches_of(of_all: list[list[Evaluated]]) -> dict[str, list[list[int]]]:
    found: dict[str, list[list[int]]] = {}
    for one in (one for ranks in of_all for own in ranks for one in own.passes if one.loader and one.batches):
        found.setdefault(one.loader or "", []).extend(one.batches)
    return found


def _forwards(evaluations: list[Evaluated]) -> int:
    return sum(one.forwards for own in evaluations for one in own.passes)
