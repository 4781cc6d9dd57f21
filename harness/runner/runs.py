"""Gives checks the runs that they ask for, each run once."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from harness import wording
from harness.checks.catalog import CHECKS
from harness.errors import HarnessError, Unverified
from harness.evidence.run import Event, FoundSecrets, Protected, Run
from harness.evidence.spec import JobEnv, RunSpec, Training
from harness.evidence.training import Step
from harness.judging import short_run, whole_run
from harness.judging.base import Runs
from harness.judging.training import main_spec
from harness.judging.variants import Variant
from harness.launch.node_group import NodeGroup
from harness.launch.supervisor import Supervisor
from harness.progress import Progress
from harness.runner import isolation
from harness.runner.attempts import Attempt, Request, Settled, Start, next_attempt
from harness.runner.logs import Logs
from harness.runner.parallel import ParallelRuns, may_run_in_parallel, runs_at_once
from harness.runner.time_left import TimeLeft
from harness.scenario.job import Job
from harness.torch_compat import MissingName

_KEPT_OUTPUT = 8192
_STEPS_TO_SKIP_AHEAD = 12  # a guess, for the estimate of the time left


class StartAgain(BaseException):
    """The script needs another world size or device, so the job must begin again. No check may catch this."""

    def __init__(self, job: Job) -> None:
        self.job = job


class JobRuns:
    def __init__(self, job: Job, node_group: NodeGroup, job_env: JobEnv, logs: Logs, progress: Progress) -> None:
        self.job_env = job_env
        declared = (CHECKS[name].recorders(job, options, job_env) for name, options in job.checks.items())
        self.main = main_spec(job, job_env, itertools.chain.from_iterable(declared))
        self.shares_files = node_group.shares_files
        self.so_far: list[Run] = []
        self.asked: list[Run] = []  # with repeats, so that the runner can tell which check used which
        self.starts: dict[str, Start] = {}  # by script or module
        self.checks_ahead: Sequence[str] = ()  # those that have yet to be judged, whose runs may start early
        self._job = job
        self._node_group, self._logs, self._progress = node_group, logs, progress
        self._told_exposure = False
        self._time_left = TimeLeft(
            [job.workload.steps] * (1 + sum(bool(CHECKS[name].next_runs) for name in job.checks))
        )
        self._short_plan: Variant | None = None
        self._known: dict[str, Run] = {}
        self._parallel = ParallelRuns(node_group, job_env)

    def get(self, spec: RunSpec) -> Run:
        key = spec.model_dump_json()
        if key not in self._known:
            made = self._make(spec)
            self._time_left.run_ended(len(made.ranks[0].steps))
            # The run's own spec also says how the script was started, and a check may ask for the run by that spec.
            self._known[key] = self._known[made.spec.model_dump_json()] = made
            self.so_far.append(made)
            if spec == self.main:
                self._after_main_run(made)
            elif self._short_plan and spec == self._short_plan.runs(self._job, self).main:
                self._after_short_epochs(self._short_plan, made)
            elif spec.name == whole_run.NAME:
                self._after_whole_run(made)
        run = self._known[key]
        self.asked.append(run)
        if unable := run.inability:
            if unable.reason == "harness_error":
                raise HarnessError(f"{unable.message}. This is a fault of the harness; the log has its traceback.")
            if unable.reason == "missing_torch_name":
                raise MissingName(unable.message)
            raise Unverified(unable.reason or "unable", unable.message, unable.hint, unable.retry)
        return run

    def share(self, folder: str, with_all: bool) -> None:
        self._node_group.share(folder, with_all)

    def close(self) -> None:
        self._parallel.close()

    def _make(self, spec: RunSpec) -> Run:
        request, attempts = self._request(spec), list[Attempt]()
        while isinstance(decided := next_attempt(request, attempts), Start):
            attempts.append(self._attempt(decided, request.spec_for(decided)))
        if not isinstance(decided, Settled):
            raise StartAgain(decided)
        if script := _script_of(spec):
            self.starts[script] = decided.known
        return decided.run

    def _request(self, spec: RunSpec) -> Request:
        known = self.starts.get(_script_of(spec)) or Start.of(self._job, self.job_env)
        return Request(self._job, self.job_env, spec, known)

    def _after_main_run(self, main: Run) -> None:
        if not (main.complete and all(rank.steps for rank in main.ranks)):
            return
        specs = self._next_runs(self.checks_ahead, self._job, self)
        self._short_plan = short_run.plan(self._job, main)
        steps = [spec.program.steps for spec in specs if isinstance(spec.program, Training)]
        steps += [self._short_plan.steps] * (len(specs) - 1) if self._short_plan else []
        self._time_left.expect(steps + [_STEPS_TO_SKIP_AHEAD] * len(specs) * whole_run.is_wanted(main))
        self._start_early(specs, main)

    def _after_short_epochs(self, plan: Variant, run: Run) -> None:
        """Only after a sound run, since the checks otherwise turn to one with longer epochs."""
        if not (run.complete and all(rank.steps for rank in run.ranks)) or short_run.has_nan(run):
            return
        if runs_at_once(run, self.job_env) > 1:
            whole = whole_run.next_runs(self._job, self, plan, run)
            self._start_early([*whole, *self._varied_next_runs("short epochs", plan)], run)

    def _after_whole_run(self, run: Run) -> None:
        if runs_at_once(run, self.job_env) > 1 and (whole := whole_run.choose(self._job, self)) and whole.is_judged:
            self._start_early(self._varied_next_runs("whole run", whole.plan), run)

    def _varied_next_runs(self, variant: str, plan: Variant) -> list[RunSpec]:
        names = [name for name in self.checks_ahead if variant in CHECKS[name].also_judges]
        varied = plan.runs(self._job, self)
        return list(map(varied.varied, self._next_runs(names, varied.job, varied)))

    def _next_runs(self, names: Sequence[str], job: Job, runs: Runs) -> list[RunSpec]:
        specs = list[RunSpec]()
        for name in names:
            with suppress(Unverified):  # the check's judge meets the same exception later, and reports it
                declare = CHECKS[name].next_runs
                specs += [one for one in declare(job, job.checks[name], runs) if one not in specs] if declare else ()
        return specs

    def _start_early(self, specs: Sequence[RunSpec], like: Run) -> None:
        new = (self._request(spec) for spec in specs if spec.model_dump_json() not in self._known)
        specs = list(filter(may_run_in_parallel, (request.spec_for(request.known) for request in new)))
        if len(specs) > 1 and (at_once := runs_at_once(like, self.job_env)) > 1:
            self._parallel.start(specs, at_once)

    def _attempt(self, start: Start, spec: RunSpec) -> Attempt:
        self._time_left.run_started()
        self._progress.run_started(spec.name, self._time_left.seconds())
        try:
            if early := self._parallel.take(spec):
                for rank in early.run.ranks:
                    self._logs.secrets.add(rank.secrets)
                return Attempt(start, self._logged(spec, early.replay_output), in_parallel=True)
            self._parallel.wait_until_idle()
            is_sealed = isinstance(spec.program, Training) and spec.program.is_sealed
            job_env = self.job_env.model_copy(update={"allow_write": [], "allow_host": []} if is_sealed else {})
            supervisor = partial(Supervisor, self._node_group, spec, job_env, on_event=self._on_event)
            return Attempt(start, self._logged(spec, lambda log: supervisor(log).run()))
        except OSError as error:
            raise HarnessError(f"cannot run {wording.count(spec.world_size, 'rank')}: {error}") from error

    def _logged(self, spec: RunSpec, get_run: Callable[[Callable[[int, bytes], None]], Run]) -> Run:
        last_output: dict[int, bytes] = {}

        def log(rank: int, output: bytes) -> None:
            self._logs.write(spec.name, rank, output)
            last_output[rank] = (last_output.get(rank, b"") + output)[-_KEPT_OUTPUT:]

        try:
            run = get_run(log)
        finally:
            self._logs.flush()
        for rank, output in last_output.items():
            run.ranks[rank].last_output = output.decode(errors="replace")
        run.log = self._logs.path_of(0)
        return isolation.without_blame(run, self.shares_files)

    def _on_event(self, event: Event) -> None:
        if isinstance(event, Step):
            self._time_left.stepped(event.number)
            self._progress.stepped(event.number, self._time_left.seconds())
        elif isinstance(event, FoundSecrets):
            self._logs.secrets.add(event.values)
        elif isinstance(event, Protected) and event.protection == "none" and not self._told_exposure:
            self._told_exposure = True
            self._progress.exposed()


def _script_of(spec: RunSpec) -> str:
    """Empty for a probe or a built-in workload."""
    program = spec.program
    return (program.script or program.module or "") if isinstance(program, Training) and program.is_user_script else ""
