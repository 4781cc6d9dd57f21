"""One machine or container: its node processes, its scratch space, and the ranks of the current run."""

import os
import resource
import selectors
import socket
import tempfile
from collections.abc import Iterable, Sequence
from multiprocessing import Pipe
from pathlib import Path
from weakref import WeakKeyDictionary

from harness.errors import HarnessError, Unverified
from harness.evidence.assignment import Assignment
from harness.evidence.instruments import RecordForReplay
from harness.evidence.spec import RunSpec, Setting
from harness.launch import variables
from harness.launch.fleet import Hardware, Message, node_of, ranks_per_node
from harness.launch.link import Link
from harness.launch.node import NodeProcess
from harness.launch.views import Views
from harness.sandbox.folders import remove_tree

_MAX_NODE_PROCESSES = 4
_STOP_SECONDS = 30
_START_CUDA_SECONDS = 120


class Host:
    def __init__(self) -> None:
        try:
            self._root = Path(tempfile.mkdtemp(prefix="harness-")).resolve()
        except OSError as error:
            raise HarnessError(f"cannot make scratch space: {error}. Point TMPDIR at a writable folder.") from error
        self.scratch = self._root / "job"
        self.scratch.mkdir()
        self.trouble: str | None = None  # why the current run cannot go on here
        self._nodes: dict[tuple[object, ...], NodeProcess] = {}  # least recently used first
        self._in_use: set[NodeProcess] = set()
        self._hardware: WeakKeyDictionary[NodeProcess, Hardware] = WeakKeyDictionary()
        self._links: dict[int, Link] = {}
        self._selector = selectors.DefaultSelector()
        self._views = Views(self.scratch)

    def fileno(self) -> int:
        """Readable when `poll` has something to do."""
        return self._selector.fileno()

    def warm(self, spec: RunSpec, setting: Setting, ranks: Sequence[int] | None = None) -> list[NodeProcess]:
        """Starts the node processes of these ranks, or of all, side by side, without waiting for them."""
        _require_descriptors(spec.world_size)
        first_two = (ranks or range(spec.world_size))[:2]
        return [self._node(setting, variables.hash_seed(spec, setting, rank)) for rank in first_two]

    def hardware(self, setting: Setting, for_script: bool = False) -> Hardware:
        """Asked once of each node process. A script needs two of those, which had better start side by side."""
        for seed in variables.hash_seeds(setting)[: 1 + for_script]:
            self._node(setting, seed)
        node = self._node(setting, variables.hash_seed(None, setting))
        if node not in self._hardware:
            self._hardware[node] = self._ask_for_hardware(setting)
        return self._hardware[node]

    def _ask_for_hardware(self, setting: Setting) -> Hardware:
        reader, writer = Pipe(duplex=False)
        with reader:
            with writer:
                self._use(setting).fork("hardware", None, "", [writer.fileno()], setting.start)
            try:
                if reader.poll(max(setting.timeout, _START_CUDA_SECONDS)):
                    return Hardware.model_validate_json(reader.recv_bytes())
            except EOFError:
                pass
            finally:
                self.stop()
        raise Unverified("no_gpu", "asking torch for the GPUs crashed or hung", "Run `harness doctor`.")

    def open_store(self, setting: Setting, interface: str) -> int:
        """A fresh store for one run, and its port. TCPStore would listen everywhere, so it is handed a socket."""
        family = socket.AF_INET6 if ":" in interface else socket.AF_INET
        with socket.create_server((interface, 0), family=family, backlog=socket.SOMAXCONN) as listener:
            self._use(setting).fork("store", None, "", [listener.fileno()], setting.start)
            return int(listener.getsockname()[1])

    def start(self, spec: RunSpec, setting: Setting, ranks: Iterable[int], address: str, port: int) -> None:
        self._clear_recording(spec)
        placed = {rank: node_of(rank, spec, setting) for rank in ranks}
        several_nodes = len(set(placed.values())) > 1
        lines = _lines_to_parent(spec)
        for rank, node in placed.items():
            rank_variables = variables.rank_variables(spec, setting, rank, address, port)
            if several_nodes and setting.backend == "nccl":
                gpus = variables.gpus_of_local_node(setting, node, ranks_per_node(spec, setting))
                rank_variables["CUDA_VISIBLE_DEVICES"] = gpus
            opened = self._views.get(spec, setting, rank)
            assignment = Assignment(
                spec=spec,
                setting=setting,
                rank=rank,
                node=node,
                variables=rank_variables,
                scratch=str(self.scratch),
                view=opened.view if opened else None,
                dump_file=str(self.scratch / f"dump-{rank}.txt"),
                lines=len(lines.get(rank, ())),
            )
            link = self._links[rank] = Link(assignment)
            for descriptor in link.open:
                self._selector.register(descriptor, selectors.EVENT_READ, link)
            process = self._use(setting, variables.hash_seed(spec, setting, rank))
            descriptors = [*link.their_ends, *(opened.namespaces if opened else ()), *lines.get(rank, ())]
            process.fork("rank", rank, assignment.model_dump_json(), descriptors, setting.start)
            link.close_their_ends()
            for descriptor in lines.get(rank, ()):
                os.close(descriptor)

    def poll(self, timeout: float) -> list[Message]:
        messages: list[Message] = []
        for key, _ in self._selector.select(timeout):
            if isinstance(key.data, Link):
                messages += key.data.read(key.fd)
                if key.fd not in key.data.open:
                    self._selector.unregister(key.fd)
            elif (reply := key.data.receive()) is None:
                self.trouble = "lost the process that forks its ranks; it may have run out of memory"
                self._selector.unregister(key.fd)
            elif "exited" in reply:
                messages += self._links[reply["exited"]].exited(reply["code"])
            else:
                self.trouble = reply["failed"]
        return messages

    def inspect(self) -> None:
        for link in self._links.values():
            link.ask_for_snapshot()

    def abort(self, ranks: list[int]) -> None:
        for node in self._in_use:
            node.send(do="abort", keys=ranks)

    def stop(self) -> list[Message]:
        # What ranks say once their peers are being killed is no evidence, so their lines close first.
        for key in list(self._selector.get_map().values()):
            self._selector.unregister(key.fd)
        messages = [message for link in self._links.values() for message in link.drain()]
        for node in self._in_use:
            node.send(do="stop")
        while self._in_use:
            node = self._in_use.pop()
            while node.connection.poll(_STOP_SECONDS) and (reply := node.receive()):
                if "stopped" in reply:
                    break
            else:
                node.close()
        while self._links:
            messages += [message for message in self._links.popitem()[1].close() if isinstance(message.content, bytes)]
        self._views.end_run()
        self.trouble = None
        return messages

    def end_job(self) -> None:
        self.stop()
        self._views.end_job()
        remove_tree(self.scratch)
        self.scratch.mkdir(parents=True, exist_ok=True)

    def close(self) -> None:
        while self._nodes:
            self._nodes.popitem()[1].close()
        self._selector.close()
        self._views.end_job()
        remove_tree(self._root)

    def _use(self, setting: Setting, hash_seed: str | None = None) -> NodeProcess:
        node = self._node(setting, hash_seed or variables.hash_seed(None, setting))
        node.wait_until_ready()
        if node not in self._in_use:
            self._in_use.add(node)
            self._selector.register(node.connection.fileno(), selectors.EVENT_READ, node)
        return node

    def _node(self, setting: Setting, hash_seed: str) -> NodeProcess:
        # Relative paths in the scenario's `env` are relative to the scenario.
        cwd = setting.folder if setting.env and os.path.isdir(setting.folder) else None
        key = (hash_seed, cwd, *sorted(setting.env.items()))
        node = self._nodes.pop(key, None)
        if node is None or not (node.alive or node in self._in_use):
            node = NodeProcess(variables.node_variables(setting, hash_seed, self._root), cwd, self._root)
        self._nodes[key] = node
        if len(self._nodes) > _MAX_NODE_PROCESSES:
            self._nodes.pop(next(iter(self._nodes))).close()
        return node

    def _clear_recording(self, spec: RunSpec) -> None:
        """An earlier try may have been killed while it wrote."""
        for recorder in spec.recorders:
            if isinstance(recorder, RecordForReplay):
                remove_tree(self.scratch / recorder.folder)


def _lines_to_parent(spec: RunSpec) -> dict[int, list[int]]:
    """Each rank's end of its line. Rank 0 forks the parent, so it gets the other ends too."""
    pairs = [[end.detach() for end in socket.socketpair()] for _ in range(spec.world_size * spec.has_parent)]
    return {rank: [own, *(other for _, other in pairs if not rank)] for rank, (own, _) in enumerate(pairs)}


def _require_descriptors(world_size: int) -> None:
    """Two for each rank here and in the node process, and in a rank one for each peer and group."""
    needed = 48 + 4 * world_size
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard != resource.RLIM_INFINITY and hard < needed:
        message = f"{world_size} ranks need about {needed} open files, and the limit is {hard}"
        raise Unverified("too_few_descriptors", message, f"Raise it, for example with `ulimit -n {max(needed, 4096)}`.")
    if soft != resource.RLIM_INFINITY and soft < needed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
