"""Starts the runs that the checks have declared side by side, where cores would otherwise be idle."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass

from harness.evidence.run import Run
from harness.evidence.spec import JobEnv, RunSpec, Training
from harness.launch import limits
from harness.launch.node_group import NodeGroup
from harness.launch.speed_settings import parallel_runs
from harness.launch.supervisor import Supervisor

_MEMORY_MARGIN = 2  # a reference in one process holds more than a rank does


@dataclass
class FinishedRun:
    run: Run
    output: list[tuple[int, bytes]]  # with the rank that printed it

    def replay_output(self, log: Callable[[int, bytes], None]) -> Run:
        for rank, text in self.output:
            log(rank, text)
        return self.run


class ParallelRuns:
    def __init__(self, node_group: NodeGroup, job_env: JobEnv) -> None:
        self._node_group, self._job_env = node_group, job_env
        self._started: dict[str, Future[FinishedRun]] = {}
        self._cancelled = threading.Event()
        self._cleanup = ExitStack()

    def start(self, specs: Sequence[RunSpec], at_once: int) -> None:
        """All fork servers are set up before the first thread starts, because the node groups share them."""
        self.wait_until_idle()
        node_groups = [self._node_group.side_group(spec, self._job_env) for spec in specs]
        ready = [
            (spec, self._cleanup.enter_context(node_group))
            for spec, node_group in zip(specs, node_groups, strict=True)
            if node_group
        ]
        executor = self._cleanup.enter_context(ThreadPoolExecutor(at_once))
        for spec, node_group in ready:
            self._started[spec.model_dump_json()] = executor.submit(self._run, spec, node_group)

    def take(self, spec: RunSpec) -> FinishedRun | None:
        """Waits for the run of this spec and returns it, or None if it was not started."""
        started = self._started.pop(spec.model_dump_json(), None)
        return started.result() if started else None

    def wait_until_idle(self) -> None:
        wait(self._started.values())

    def close(self) -> None:
        self._cancelled.set()
        for started in self._started.values():
            started.cancel()
        self._cleanup.close()

    def _run(self, spec: RunSpec, node_group: NodeGroup) -> FinishedRun:
        output: list[tuple[int, bytes]] = []
        supervisor = Supervisor(node_group, spec, self._job_env, lambda rank, text: output.append((rank, text)))
        return FinishedRun(supervisor.run(self._cancelled), output)


def runs_at_once(main: Run, job_env: JobEnv) -> int:
    """How many runs like the main one this machine has room for."""
    # Each run has a view of its own, but all of them would share what the user has allowed.
    if job_env.device != "cpu" or not main.complete or job_env.allow_write or job_env.allow_host:
        return 1
    if chosen := parallel_runs(job_env.env):
        return chosen
    threads = sum(rank.environment.get("threads", 1) for rank in main.ranks)
    memory = max((rank.ended.peak_memory or 0 for rank in main.ranks if rank.ended), default=0) * len(main.ranks)
    return min(int(limits.cores() // threads), limits.free_memory() // (_MEMORY_MARGIN * memory) if memory else 1)


def may_run_in_parallel(spec: RunSpec) -> bool:
    """Whether this is a training run in which nothing is timed, and which depends on no other run's files."""
    program = spec.program
    return isinstance(program, Training) and not (program.view or program.is_timed)
