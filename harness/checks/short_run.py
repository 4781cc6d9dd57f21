"""One more run, with short datasets, for scripts whose first epoch outlasts the steps. Several checks share it."""

import math
from dataclasses import dataclass
from itertools import zip_longest

from harness import wording
from harness.checks.base import Runs, try_run
from harness.checks.ranks import data_ranks
from harness.checks.training import training_program
from harness.evidence import instruments
from harness.evidence.instruments import Recorder, RecordEvaluations, RecordPhases, ShortenDatasets
from harness.evidence.phases import Phases
from harness.evidence.run import Run
from harness.evidence.spec import RunSpec
from harness.scenario.checklist import ALWAYS
from harness.scenario.job import Job

NAME = "short epochs"
_STEPS_IN_EPOCH = 3
_FEWEST_SAMPLES = 12  # so that two shuffled epochs cannot agree by chance
_MOST_STEPS = 500  # to reach the script's end, where ranks with uneven epochs hang
_KEPT = (
    *(instruments.RecordSamples, instruments.RecordGenerators, instruments.RecordUpdates),
    *(instruments.RecordNoise, instruments.RecordFiles),
)


@dataclass(frozen=True)
class Plan:
    shortening: ShortenDatasets
    steps: int

    def spec(self, job: Job, runs: Runs, name: str = NAME, world_size: int | None = None) -> RunSpec:
        kept: list[Recorder] = [
            recorder for recorder in runs.main.recorders if isinstance(recorder, _KEPT) and name == NAME
        ]
        if runs.main.has(RecordEvaluations) and name == NAME:
            kept.append(RecordEvaluations(folder="evaluations-of-short-epochs"))
        steps = self.steps * (job.world_size if world_size == 1 else 1)
        program = training_program(job, runs.job_env, world_size=world_size, steps=steps)
        return RunSpec(
            name=name,
            world_size=world_size or job.world_size,
            program=program.with_instruments(self.shortening, RecordPhases(), *kept),
            counts_for_liveness=False,
        )


def plan(job: Job, main: Run, stretch: int = 1) -> Plan | None:
    """None where the main run has shown all that short datasets would. `stretch` makes the epochs longer."""
    is_stopped = any(rank.ended and rank.ended.how == "stopped" for rank in main.ranks)
    is_wanted = job.is_script and not job.faults and getattr(job.checks[ALWAYS], "short_epochs", True)
    if not (is_wanted and is_stopped and main.complete and all(rank.steps and rank.has(Phases) for rank in main.ranks)):
        return None
    seen = [rank[Phases] for rank in main.ranks]
    loaders = [phases.training for phases in seen if phases.training]
    lengths = [loader.length for loader in loaders if loader.length]
    is_uneven = len(set(lengths)) > 1
    if not loaders or (all(phases.epochs > 1 for phases in seen if phases.training) and not is_uneven):
        return None
    batches_in_step = max(phases.batches for phases in seen) / len(main.ranks[0].steps)
    optimizers = len({step.optimizer for step in main.ranks[0].steps})
    accumulated = max(1, max(step.backward_passes for step in main.ranks[0].steps[-optimizers:]))
    accumulated = accumulated if batches_in_step > 0.75 * accumulated else max(1, round(batches_in_step))
    global_batch = (loaders[0].batch_size or 1) * accumulated * len(data_ranks(main))
    steps = stretch * max(_STEPS_IN_EPOCH, math.ceil(_FEWEST_SAMPLES / global_batch))
    shortening = ShortenDatasets(
        amounts={},
        training_size=min((loader.size for loader in loaders if loader.size and not loader.is_stream), default=None),
        global_batch=global_batch,
        steps=steps,
        world_size=job.world_size,
        loader_lengths=lengths,
    )
    # The ranks' parts of one dataset lose the same amount, so that their difference stays.
    for built in zip_longest(*(phases.built for phases in seen)):
        if sizes := [loader.size for loader in built if loader and loader.size]:
            amount = shortening.amount(min(sizes), next(loader.batch_size for loader in built if loader))
            shortening.amounts = dict.fromkeys(sizes, amount) | shortening.amounts
    # A dataset that was split by rank beforehand loses less of its epoch for each sample.
    is_split = bool(lengths and loaders[0].size and lengths[0] * (loaders[0].batch_size or 1) > 0.75 * loaders[0].size)
    in_epoch = (steps + 1) * optimizers * (len(data_ranks(main)) if is_split else 1)
    return Plan(shortening, _MOST_STEPS if is_uneven else 2 * in_epoch + optimizers)


def short_run(job: Job, runs: Runs) -> Run | None:
    """It may have crashed or hung, which `liveness` judges."""
    if not (planned := plan(job, runs.get(runs.main))):
        return None
    return try_run(runs, planned.spec(job, runs))


def both_runs(job: Job, runs: Runs) -> list[Run]:
    return [run for run in (runs.get(runs.main), short_run(job, runs)) if run]


def prefix(run: Run) -> str:
    """Of a finding's message, since its steps are those of that run."""
    return "with shortened datasets, " if run.spec.has(ShortenDatasets) else ""


def reached(run: Run) -> str:
    """'2 epoch ends, 2 evaluations and no save'."""
    seen = [rank[Phases] for rank in run.ranks if rank.has(Phases)]
    counts = {"epoch end": "epoch_ends", "evaluation": "evaluations", "save": "saves"}
    most = {noun: max((getattr(phases, field) for phases in seen), default=0) for noun, field in counts.items()}
    return wording.listing(wording.count(number, noun) if number else f"no {noun}" for noun, number in most.items())
