"""A node group whose nodes are reached through their agents."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.errors import Unverified
from harness.evidence.faults import Fault
from harness.evidence.spec import JobEnv, RunSpec
from harness.instruments.base import base_of
from harness.launch.node_group import Hardware, Message, ranks_per_node
from harness.launch.remote.connection import wait
from harness.launch.remote.peer import Peer

# How long a node may leave a request unanswered, in seconds.
_TO_IMPORT_TORCH = 660
_TO_DO_A_CHORE = 120
_AT_LEAST = 10


class RemoteNodeGroup:
    def __init__(self, peers: Sequence[Peer], address: str, is_script: bool, is_for_base: bool = False) -> None:
        """The other nodes reach node 0 at `address`."""
        self.peers, self._address = peers, address
        self.idle_nodes: Mapping[int, str] = {}
        self._is_script, self._is_for_base = is_script, is_for_base
        self.shares_files = len(peers) == 1
        self._in_run: Sequence[Peer] = ()
        self._patience: float = _AT_LEAST

    def hardware(self, job_env: JobEnv) -> list[Hardware]:
        asked = {"job_env": job_env.model_dump_json(), "for_script": self._is_script}
        answers = call(self.peers, "hardware", _TO_IMPORT_TORCH + job_env.timeout, **asked)
        for peer, answer in zip(self.peers, answers, strict=True):
            if answer is None:
                raise Unverified("node_lost", f"node {peer.node} {peer.fate or peer.trouble} before any rank started")
        return list(map(Hardware.model_validate, answers))

    def start(self, spec: RunSpec, job_env: JobEnv) -> None:
        base = base_of(spec)
        if (base.checkout or base.python or base.image) and not self._is_for_base:
            message = "a base with a revision, a Python or an image of its own can be started only on this machine"
            raise Unverified("unfit_base", message, "Run the comparison without --launcher docker, torchrun or srun.")
        per_node = ranks_per_node(spec, job_env)
        self._in_run = self.peers[: spec.world_size // per_node]
        self._patience = max(job_env.timeout, _AT_LEAST)
        run: dict[str, Any] = {"spec": spec.model_dump_json(), "job_env": job_env.model_dump_json()}
        ranks = [list(range(first, first + per_node)) for first in range(0, spec.world_size, per_node)]
        for peer in self._in_run:
            peer.trouble = None
            peer.ask("prepare", ranks=ranks[peer.node], store_address=None if peer.node else self._address, **run)
        port = _answers(self._in_run, _TO_IMPORT_TORCH)[0]
        if self.lost_nodes():
            return
        for peer in self._in_run:
            peer.ask("start", ranks=ranks[peer.node], address=self._address, port=port)
        _answers(self._in_run, _TO_DO_A_CHORE)

    def side_group(self, spec: RunSpec, job_env: JobEnv) -> None:
        """An agent serves one run at a time."""

    def poll(self, timeout: float) -> list[Message]:
        _listen(self._in_run, 0 if any(peer.messages for peer in self._in_run) else timeout, self._patience)
        return self._collect()

    def inspect(self) -> None:
        for peer in self._in_run:
            peer.ask("inspect")

    def abort(self, ranks: list[int]) -> None:
        for peer in self._in_run:
            peer.ask("abort", ranks=ranks)

    def stop(self) -> list[Message]:
        # Nodes stop one after the other, and what ranks say once their peers are being killed is no evidence.
        call(self._in_run, "flush", _TO_DO_A_CHORE)
        evidence = self._collect()
        call(self._in_run, "stop", _TO_DO_A_CHORE)
        return evidence + [message for message in self._collect() if isinstance(message.content, bytes)]

    def lost_nodes(self) -> dict[int, str]:
        return {peer.node: fate for peer in self._in_run if (fate := peer.trouble or peer.fate)}

    def inject(self, fault: Fault) -> None:
        raise AssertionError("only containers take node faults")

    def share(self, folder: str, with_all: bool) -> None:
        """A node that is lost meanwhile is named by the next run."""
        if self.shares_files:
            return
        listed = [sizes or {} for sizes in call(self.peers, "list", _TO_DO_A_CHORE, folder=folder)]
        for name, size in {name: size for sizes in listed for name, size in sizes.items()}.items():
            source = next(peer for peer in self.peers if name in listed[peer.node])
            lacking = [peer for peer in self.peers[: None if with_all else 1] if name not in listed[peer.node]]
            offset = 0
            while lacking and offset < size:
                place = {"folder": folder, "name": name, "offset": offset}
                if not (chunk := call([source], "read", _TO_DO_A_CHORE, **place)[0]):
                    return
                call(lacking, "write", _TO_DO_A_CHORE, body=chunk, **place)
                offset += len(chunk)

    def download(self, folder: str, target: Path) -> None:
        """Copies all that the nodes have in this folder of their scratch space to this machine."""
        target.mkdir(exist_ok=True)
        for peer, sizes in zip(self.peers, call(self.peers, "list", _TO_DO_A_CHORE, folder=folder), strict=True):
            for name, size in (sizes or {}).items():
                with (target / Path(name).name).open("wb") as file:
                    while (offset := file.tell()) < size:
                        place = {"folder": folder, "name": name, "offset": offset}
                        if not (chunk := call([peer], "read", _TO_DO_A_CHORE, **place)[0]):
                            raise Unverified("node_lost", f"node {peer.node} was lost while its recording was read")
                        file.write(chunk)

    def end_job(self) -> None:
        call(self.peers, "end_job", _TO_DO_A_CHORE)
        self._collect()

    def _collect(self) -> list[Message]:
        messages = [message for peer in self.peers for message in peer.messages]
        for peer in self.peers:
            peer.messages.clear()
        return messages


def call(peers: Sequence[Peer], do: str, patience: float, **arguments: Any) -> list[Any]:
    """Asks them all at once. The answer of a lost node is None."""
    for peer in peers:
        peer.ask(do, **arguments)
    return _answers(peers, patience)


def _answers(peers: Sequence[Peer], patience: float) -> list[Any]:
    while any(peer.busy for peer in peers):
        _listen(peers, 0.1, patience)
    return [peer.answer() for peer in peers]


def _listen(peers: Sequence[Peer], seconds: float, patience: float) -> None:
    wait([peer.connection for peer in peers], seconds)
    for peer in peers:
        peer.listen(patience)
