"""Stops a script after one of its own saves, and finds out how to start it again from there."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from harness.checks.resume.records import (
    PATH,
    CheckpointFiles,
    KeepBucketOrder,
    Loaded,
    RecordCheckpointFiles,
    RecordSaves,
    RecordState,
    ResumeOption,
    Save,
    SavedFile,
    Saves,
    State,
    WatchLoading,
)
from harness.evidence.instruments import Instrument
from harness.evidence.run import RankEvidence, Run
from harness.evidence.spec import RunSpec
from harness.evidence.training import Step
from harness.instruments.counters import SkipAhead
from harness.instruments.generators import RecordGenerators
from harness.instruments.samples import RecordSamples
from harness.judging import short_run, whole_run
from harness.judging.base import Runs
from harness.judging.training import training_program
from harness.judging.variants import Variant
from harness.scenario.job import Job, Script

_STEPS_COMPARED = 2
_MOST_TRIES = 8
_MOST_FILES = 3
_TEXT = (".txt", ".json", ".jsonl", ".csv", ".yaml", ".yml", ".md", ".png", ".jpg", ".wav")


@dataclass(frozen=True)
class Way:
    """A way to restart the script."""

    option: ResumeOption
    path: int = 0  # which of the checkpoint's possible paths it is given
    is_users: bool = False


@dataclass(frozen=True)
class Restarter:
    job: Job
    runs: Runs
    variant: Variant  # in which the script saves
    saves: list[int]  # the steps after which it does
    optimizers: int

    def train(self, name: str, past: int, *more: Instrument) -> Run:
        """Returns a run that goes a little past this step, and leaves its files in a view of the same name."""
        instruments = (RecordCheckpointFiles(), RecordSaves(with_digests=True), *more)
        # The restart does not skip ahead, so this run must stop doing so too.
        until = {"until": past}
        skipping = tuple(
            one.model_copy(update=until) for one in self.variant.interventions if isinstance(one, SkipAhead)
        )
        return self._run(
            replace(self.variant, interventions=skipping),
            name,
            name,
            past + _STEPS_COMPARED * self.optimizers,
            (),
            instruments,
        )

    def restart(self, saved: Run, way: Way, world_size: int | None = None) -> Run:
        """One step more is taken than is compared, since loading a distributed checkpoint takes an empty one."""
        path = self.path(saved, way)
        words = [word.replace(PATH, path.replace("{", "{{").replace("}", "}}")) for word in way.option.words]
        large = {one.path for one in checkpoints_in(files_of(saved))}
        given = {one.path for one in files_of(saved) if way.option.takes_path and one.path == path}
        watching = WatchLoading(paths=sorted(large | given))
        view = saved.spec.name.removesuffix(f", {self.variant.name}")
        name = "restart" if view == "until a save" else f"restart after {view}"
        variant, steps = replace(self.variant, interventions=()), (_STEPS_COMPARED + 1) * self.optimizers
        return self._run(variant, name, view, steps, words, [watching], world_size)

    def path(self, saved: Run, way: Way) -> str:
        paths = possible_paths(files_of(saved), self.saves[0])
        return paths[min(way.path, len(paths) - 1)] if paths else PATH

    def start_afresh(self, world_size: int) -> Run:
        name = "a fresh start on fewer ranks"
        return self._run(replace(self.variant, interventions=()), name, name, 1, (), (), world_size)

    def ways(self, saved: Run, users_words: Sequence[str]) -> list[Way]:
        """Returns the ways to try: an option that says "resume", none at all, and then one such as `--checkpoint`."""
        options = [ResumeOption(words=list(users_words), is_explicit=True)]
        if not users_words:
            found = saved.ranks[0][CheckpointFiles].options
            options = sorted([*found, *options], key=lambda option: not option.is_explicit)
        paths = range(len(possible_paths(files_of(saved), self.saves[0])))
        ways = [Way(one, index, bool(users_words)) for one in options for index in (paths if one.takes_path else [0])]
        return [way for index, way in enumerate(ways) if index < _MOST_TRIES or not way.option.words]

    def _run(
        self,
        variant: Variant,
        name: str,
        view: str,
        steps: int,
        words: Sequence[str],
        more: Sequence[Instrument],
        world_size: int | None = None,
    ) -> Run:
        varied, world_size = variant.runs(self.job, self.runs), world_size or self.job.world_size
        script = varied.job.workload
        assert isinstance(script, Script)
        alone = (*script.one_process_args, *words) if script.one_process_args else ()
        script = replace(script, args=(*script.args, *words), one_process_args=alone)
        program = training_program(
            varied.job, self.runs.job_env, script, world_size, steps=steps, view=view, is_sealed=True
        )
        state = RecordState(with_squares=self.job.thorough)
        keep_buckets = [KeepBucketOrder()] if self.job.world_size > 2 else []
        program = program.with_instruments(state, RecordGenerators(), RecordSamples(), *keep_buckets, *more)
        return varied.get(RunSpec(name=name, world_size=world_size, program=program))


def find_saves(job: Job, runs: Runs) -> Restarter | None:
    """Returns the restarter for the first run in which training goes on after a save.

    Saves that hold the optimizer's state come first, since a script may also export its weights.
    """
    found = []
    for variant, run in _runs_with_saves(job, runs):
        saves = [one for one in saves_of(run) if 0 < one.step < len(run.ranks[0].steps)]
        full = [one for one in saves if "optimizer" in one.has]
        optimizers = run.optimizers
        restarter = Restarter(job, runs, variant, sorted({one.step for one in full or saves}), optimizers)
        if full and (len(restarter.saves) > 1 or not job.thorough):
            return restarter
        found += [(not full, len(restarter.saves) < 2, restarter)] if saves else []
    return min(found, key=lambda one: one[:2])[2] if found else None


def _runs_with_saves(job: Job, runs: Runs) -> Iterator[tuple[Variant, Run]]:
    yield Variant("as written", "", job.workload.steps), runs.get(runs.main)
    if (short := short_run.choose(job, runs)) and short.run.complete:
        yield short.plan, short.run
    if (whole := whole_run.choose(job, runs)) and whole.run and whole.is_judged:
        yield whole.endless, whole.run


def saves_of(run: Run) -> list[Save]:
    return [save for rank in run.ranks if rank.has(Saves) for save in rank[Saves].saves]


def files_of(run: Run) -> list[SavedFile]:
    return [file for rank in run.ranks if rank.has(CheckpointFiles) for file in rank[CheckpointFiles].files]


def checkpoints_in(files: list[SavedFile]) -> list[SavedFile]:
    """Returns the files that may hold weights, the largest first."""
    binary = sorted((one for one in files if not one.path.endswith(_TEXT)), key=lambda one: (-one.size, one.path))
    return [one for one in binary if 10 * one.size >= binary[0].size]


def possible_paths(files: list[SavedFile], step: int) -> list[str]:
    """Returns what an option such as `--resume` may want: the largest file of the save, its folder, or the one above.

    The folder comes first if the save put several different files there, as the Trainer does. Otherwise the next
    largest files follow, since the largest may be an export of the whole model.
    """
    own = _of_save(files, step)
    if not (candidates := distinct_checkpoints(files, step)):
        return []
    file, folder = candidates[0], os.path.dirname(candidates[0])
    is_set = len({os.path.splitext(one.path)[1] for one in own if os.path.dirname(one.path) == folder}) > 2
    is_set |= file.endswith(".distcp")
    if is_set:
        return [folder, os.path.dirname(folder), file]
    return [file, folder, os.path.dirname(folder), *candidates[1:_MOST_FILES]]


def distinct_checkpoints(files: list[SavedFile], step: int) -> list[str]:
    """Returns the files of this save that an option may want, the largest first. Those of one size count as copies.

    A small file counts if it has the ending of a large one, as an adapter's checkpoint does beside a whole model.
    """
    own = sorted(_of_save(files, step), key=lambda one: (-one.size, one.path))
    endings = {os.path.splitext(one.path)[1] for one in checkpoints_in(own)}
    by_size: dict[int, str] = {}
    for one in (one for one in own if os.path.splitext(one.path)[1] in endings):
        by_size.setdefault(one.size, one.path)
    return list(by_size.values())


def _of_save(files: list[SavedFile], step: int) -> list[SavedFile]:
    return [one for one in files if one.step == step] or files


def loads_of(run: Run) -> list[Loaded]:
    return [loaded for rank in run.ranks for loaded in rank.all(Loaded)]


def real_steps(rank: RankEvidence) -> list[Step]:
    """Leaves out the empty step with which torch prepares an optimizer to load its state."""
    return rank.steps[next((index for index, step in enumerate(rank.steps) if step.backward_passes), 0) :]


def first_of_each_optimizer(steps: Sequence[Step]) -> dict[int, Step]:
    """Returns them in the order in which they were taken. Each shows the state of its own optimizer only."""
    found: dict[int, Step] = {}
    for step in steps:
        found.setdefault(step[State].optimizer_number, step)
    return found
