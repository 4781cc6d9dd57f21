"""Node 0's launcher. Its own ranks have an agent like any other node's, in a thread."""

import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from harness import wording
from harness.errors import Unverified
from harness.evidence.spec import Setting
from harness.launch.cluster import copies, meeting
from harness.launch.cluster.place import Place
from harness.launch.fleet import Fleet
from harness.launch.local import refuse_container_job
from harness.launch.remote import agent
from harness.launch.remote.fleet import RemoteFleet, call
from harness.launch.remote.line import Line
from harness.launch.remote.peer import Peer
from harness.scenario.job import Job

_SECONDS_TO_ANSWER = 60


class ClusterLauncher:
    def __init__(self, place: Place, jobs: Sequence[Job]) -> None:
        self._place, self._jobs = place, jobs
        self._callers: dict[int, meeting.Caller] = {}
        self._obstacle: Unverified | None = None
        self._peers: list[Peer] = []
        self._address = "127.0.0.1"
        self._own_agent: threading.Thread | None = None

    @property
    def lines(self) -> dict[int, Line]:
        """To the other nodes that have joined."""
        return {node: caller.line for node, caller in self._callers.items()}

    @contextmanager
    def fleet(self, job: Job) -> Iterator[Fleet]:
        self._gather()
        refuse_container_job(job)
        if job.nodes > self._place.nodes:
            message = f"this job needs {job.nodes} nodes, and {self._place.nodes} were started"
            raise Unverified("too_few_nodes", message, f"Start more, or use --set nodes={self._place.nodes}.")
        peers = self._peers[: job.nodes]
        for peer in peers[1:]:
            peer.line.send("job", name=job.name)
        call(peers, "greet", _SECONDS_TO_ANSWER)
        if lost := next((peer for peer in peers if peer.fate), None):
            raise Unverified("node_lost", f"before this job, node {lost.node} {lost.fate}", "See its own output.")
        fleet = RemoteFleet(peers, self._address if job.nodes > 1 else "127.0.0.1", job.is_script)
        fleet.idle_nodes = {node: caller.host for node, caller in sorted(self._callers.items()) if node >= job.nodes}
        try:
            yield fleet
        finally:
            fleet.end_job()

    def gpus_of_nodes(self, job: Job, setting: Setting) -> list[int]:
        with self.fleet(job) as fleet:
            return [hardware.gpus for hardware in fleet.hardware(setting)]

    def close(self) -> None:
        for line in (*self.lines.values(), *(peer.line for peer in self._peers[:1])):
            line.close()
        if self._own_agent:
            self._own_agent.join()

    def _gather(self) -> None:
        """Once. What goes wrong here keeps every job from running."""
        if not (self._peers or self._obstacle):
            try:
                self._meet()
            except Unverified as obstacle:
                self._obstacle = obstacle
        if self._obstacle:
            raise self._obstacle

    def _meet(self) -> None:
        meeting.receive_callers(self._place, self._callers)
        if missing := [node for node in range(1, self._place.nodes) if node not in self._callers]:
            message = f"{wording.numbered('node', missing)} did not join within {self._place.join_seconds:g} s"
            raise Unverified("node_missing", message, meeting.NOT_JOINED)
        facts = {0: copies.facts_of(self._jobs)} | {node: caller.facts for node, caller in self._callers.items()}
        if differences := copies.differences(facts):
            remedy = "Give every node the same files, packages and command."
            raise Unverified("nodes_differ", "; ".join(differences), remedy)
        # Where the others did reach this node, their ranks can reach its stores.
        self._address = self.lines[1].socket.getsockname()[0].removeprefix("::ffff:")
        ours, theirs = socket.socketpair()
        self._peers = [Peer(node, line) for node, line in sorted({0: Line(ours), **self.lines}.items())]
        self._own_agent = threading.Thread(target=agent.serve, args=(theirs,), daemon=True)
        self._own_agent.start()
