"""One machine or container: its fork servers, its scratch space, and the ranks of the current run."""

import itertools
import os
import resource
import selectors
import socket
import sys
from collections.abc import Iterable, Sequence
from multiprocessing import Pipe
from weakref import WeakKeyDictionary

from harness.errors import Unverified
from harness.evidence.assignment import Assignment, ImportPlan
from harness.evidence.run import HeldBack
from harness.evidence.spec import JobEnv, RunSpec, Training
from harness.instruments.base import base_of, in_checkout
from harness.launch import variables
from harness.launch.fork_server import ForkServer
from harness.launch.fork_server_pool import ForkServerPool
from harness.launch.node_group import Hardware, Message, node_of, ranks_per_node
from harness.launch.rank_pipes import RankPipes
from harness.launch.script_imports import leading_imports
from harness.launch.speed_settings import shares_imports
from harness.launch.views import Views
from harness.sandbox.connections import ConnectionRules
from harness.sandbox.folders import remove_tree

_START_CUDA_SECONDS = 120


class Host:
    def __init__(self, pool: ForkServerPool | None = None, label: str = "v") -> None:
        """The label keeps its files apart from those of other hosts of the same pool."""
        self.pool, self._label = pool or ForkServerPool(), label
        self.scratch = self.pool.scratch / "job"
        self.scratch.mkdir(exist_ok=True)
        self.trouble: str | None = None  # why the current run cannot go on here
        self._prepared: dict[int, ForkServer] = {}  # for the next run, by index
        self._notes: list[str] = []  # for its log
        self._in_use: set[ForkServer] = set()
        self._hardware: WeakKeyDictionary[ForkServer, Hardware] = WeakKeyDictionary()
        self._pipes: dict[int, RankPipes] = {}
        self._selector = selectors.DefaultSelector()
        self._views = Views(self.scratch, label)

    def fileno(self) -> int:
        """Readable when `poll` has something to do."""
        return self._selector.fileno()

    def warm(self, spec: RunSpec, job_env: JobEnv) -> None:
        """Starts the fork servers that this run will need, without waiting for them."""
        for rank in range(min(spec.world_size, 2)):
            self.pool.get(job_env, variables.server_index(spec, rank))

    def prepare(self, spec: RunSpec, job_env: JobEnv, ranks: Sequence[int]) -> None:
        """Waits until these ranks' fork servers have imported torch, and what they can of the script's packages."""
        _require_descriptors(spec.world_size)
        indices = [variables.server_index(spec, rank) for rank in ranks[:2]]
        spec, job_env = in_checkout(spec, job_env)
        plan = _import_plan(spec, job_env)
        self._prepared = self.pool.with_imports(job_env, indices, plan, self._notes.append, base_of(spec).python)

    def hardware(self, job_env: JobEnv, for_script: bool = False) -> Hardware:
        """Asked once of each fork server. A script needs two of those, which had better start side by side."""
        server, *_ = [self.pool.get(job_env, index) for index in range(1 + for_script)]
        if server not in self._hardware:
            self._hardware[server] = self._ask_for_hardware(server, job_env)
        return self._hardware[server]

    def _ask_for_hardware(self, server: ForkServer, job_env: JobEnv) -> Hardware:
        reader, writer = Pipe(duplex=False)
        with reader:
            with writer:
                self._use(server).fork("hardware", None, "", [writer.fileno()], job_env.start)
            try:
                if reader.poll(max(job_env.timeout, _START_CUDA_SECONDS)):
                    return Hardware.model_validate_json(reader.recv_bytes())
            except EOFError:
                pass
            finally:
                self.stop()
        raise Unverified("no_gpu", "asking torch for the GPUs crashed or hung", "Run `harness doctor`.")

    def open_store(self, job_env: JobEnv, interface: str) -> int:
        """A fresh store for one run, and its port. TCPStore would listen everywhere, so it is handed a socket."""
        family = socket.AF_INET6 if ":" in interface else socket.AF_INET
        with socket.create_server((interface, 0), family=family, backlog=socket.SOMAXCONN) as listener:
            self._use(next(iter(self._prepared.values()))).fork("store", None, "", [listener.fileno()], job_env.start)
            return int(listener.getsockname()[1])

    def start(self, spec: RunSpec, job_env: JobEnv, ranks: Iterable[int], address: str, port: int) -> None:
        spec, job_env = in_checkout(spec, job_env)
        self._clear_recording(spec)
        placed = {rank: node_of(rank, spec, job_env) for rank in ranks}
        several_nodes = len(set(placed.values())) > 1
        parent_pipes = _pipes_to_parent(spec)
        rules = ConnectionRules(job_env.allow_host, address, port)  # before any rank listens
        for rank, node in placed.items():
            rank_variables = variables.rank_variables(spec, job_env, rank, address, port)
            if several_nodes and job_env.backend == "nccl":
                gpus = variables.gpus_of_local_node(job_env, node, ranks_per_node(spec, job_env))
                rank_variables["CUDA_VISIBLE_DEVICES"] = gpus
            opened = self._views.get(spec, job_env, rank, rules)
            assignment = Assignment(
                spec=spec,
                job_env=job_env,
                rank=rank,
                node=node,
                variables=rank_variables,
                scratch=str(self.scratch),
                view=opened.view if opened else None,
                dump_file=str(self.scratch / f"dump-{self._label}{rank}.txt"),
                parent_pipes=len(parent_pipes.get(rank, ())),
            )
            pipes = self._pipes[rank] = RankPipes(assignment)
            for descriptor in pipes.open:
                self._selector.register(descriptor, selectors.EVENT_READ, pipes)
            while self._notes:
                pipes.write_output(self._notes.pop(0))
            server = self._use(self._prepared[variables.server_index(spec, rank)])
            descriptors = [*pipes.their_ends, *(opened.descriptors if opened else ()), *parent_pipes.get(rank, ())]
            server.fork("rank", rank, assignment.model_dump_json(), descriptors, job_env.start)
            pipes.close_their_ends()
            for descriptor in parent_pipes.get(rank, ()):
                os.close(descriptor)

    def poll(self, timeout: float) -> list[Message]:
        ready = self._selector.select(timeout)
        messages = [
            Message(refused.rank, HeldBack(what="connection", where=refused.address, program=refused.program))
            for refused in self._views.refused_connections()
        ]
        for key, _ in ready:
            if isinstance(key.data, RankPipes):
                messages += key.data.read(key.fd)
                if key.fd not in key.data.open:
                    self._selector.unregister(key.fd)
            elif (reply := key.data.receive()) is None:
                self.trouble = "lost the process that forks its ranks; it may have run out of memory"
                self._selector.unregister(key.fd)
            elif "exited" in reply:
                messages += self._pipes[reply["exited"]].exited(reply["code"])
            else:
                self.trouble = reply["failed"]
        return messages

    def inspect(self) -> None:
        for pipes in self._pipes.values():
            pipes.ask_for_snapshot()

    def abort(self, ranks: list[int]) -> None:
        for server in self._in_use:
            server.send(do="abort", ranks=ranks)

    def stop(self) -> list[Message]:
        # What ranks say once their peers are being killed is no evidence, so their pipes are read first.
        for key in list(self._selector.get_map().values()):
            self._selector.unregister(key.fd)
        messages = [message for pipes in self._pipes.values() for message in pipes.drain()]
        for server in self._in_use:
            server.send(do="stop")
        while self._in_use:
            self._in_use.pop().wait_until_stopped()
        while self._pipes:
            messages += [message for message in self._pipes.popitem()[1].close() if isinstance(message.content, bytes)]
        self._views.end_run()
        self.trouble = None
        return messages

    def end_job(self) -> None:
        self.stop()
        self._views.end_job()
        remove_tree(self.scratch)
        self.scratch.mkdir(parents=True, exist_ok=True)

    def close(self) -> None:
        self.pool.close_servers()
        self._selector.close()
        self._views.end_job()
        self.pool.close()

    def _use(self, server: ForkServer) -> ForkServer:
        server.wait_until_ready()
        if server not in self._in_use:
            self._in_use.add(server)
            self._selector.register(server.connection.fileno(), selectors.EVENT_READ, server)
        return server

    def _clear_recording(self, spec: RunSpec) -> None:
        """An earlier try may have been killed while it wrote."""
        for folder in spec.recording_folders:
            remove_tree(self.scratch / folder)


class SideHost(Host):
    """Runs one spec while its parent runs others. It has forks of the parent's fork servers to itself."""

    _numbers = itertools.count()

    def __init__(self, parent: Host, spec: RunSpec, job_env: JobEnv) -> None:
        super().__init__(parent.pool, f"s{next(self._numbers)}-")
        super().prepare(spec, job_env, range(spec.world_size))
        self._prepared = {index: server.fork_server() for index, server in self._prepared.items()}

    def prepare(self, spec: RunSpec, job_env: JobEnv, ranks: Sequence[int]) -> None:
        """Done already, in the thread that owns the pool."""

    def close(self) -> None:
        for server in self._prepared.values():
            server.close()
        self._selector.close()
        self._views.end_job()


def _import_plan(spec: RunSpec, job_env: JobEnv) -> ImportPlan:
    program = spec.program
    plan = ImportPlan(
        statements=[],
        variables=variables.rank_variables(spec, job_env, 0, "127.0.0.1", 0),
        on_cpu=job_env.device == "cpu",
    )
    is_forked = job_env.start != "spawn" and sys.platform == "linux"
    if shares_imports(job_env.env) and is_forked and isinstance(program, Training) and program.is_user_script:
        plan.statements = leading_imports(program, job_env)
        return plan.first(program.shareable_imports)
    return plan


def _pipes_to_parent(spec: RunSpec) -> dict[int, list[int]]:
    """Each rank's end of its pipe. Rank 0 forks the parent, so it gets the other ends too."""
    count = spec.world_size if spec.has_parent else 0
    pairs = [[end.detach() for end in socket.socketpair()] for _ in range(count)]
    return {rank: [own, *(other for _, other in pairs if not rank)] for rank, (own, _) in enumerate(pairs)}


def _require_descriptors(world_size: int) -> None:
    """Two for each rank here and in the fork server, and in a rank one for each peer and group."""
    needed = 48 + 4 * world_size
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard != resource.RLIM_INFINITY and hard < needed:
        message = f"{world_size} ranks need about {needed} open files, and the limit is {hard}"
        raise Unverified("too_few_descriptors", message, f"Raise it, for example with `ulimit -n {max(needed, 4096)}`.")
    if soft != resource.RLIM_INFINITY and soft < needed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
