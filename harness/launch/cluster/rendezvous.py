"""How the nodes find each other: node 0 listens until all have called, and then no longer."""

import ipaddress
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass

from harness.errors import Unverified
from harness.evidence.machine import host_name
from harness.launch.cluster.cluster_env import JOIN_VARIABLE, ClusterEnv
from harness.launch.cluster.copies import Facts
from harness.launch.remote.connection import NodeConnection, wait

NOT_JOINED = (
    "Read that node's own output, and check that it can open connections to node 0. "
    f"If it is only slow to start, raise {JOIN_VARIABLE}."
)

# The kernel notices within 30 s that a peer is gone, however busy both processes are.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 5, "TCP_USER_TIMEOUT": 30_000, "TCP_NODELAY": 1}


@dataclass(frozen=True)
class Caller:
    connection: NodeConnection
    facts: Facts
    host: str


def receive_callers(cluster: ClusterEnv, callers: dict[int, Caller]) -> None:
    """On node 0. Fills `callers` with the nodes that call in time, so that an interruption loses none."""
    strangers: list[NodeConnection] = []
    with _listen(cluster) as listener:
        listener.setblocking(False)
        if cluster.has_store:
            _port_in_store(cluster, str(listener.getsockname()[1]))
        deadline = time.monotonic() + cluster.join_seconds
        while len(callers) < cluster.nodes - 1 and (left := deadline - time.monotonic()) > 0:
            wait(strangers, left, listener)
            with suppress(BlockingIOError, ConnectionError):
                strangers.append(keep_alive_over(listener.accept()[0]))
            strangers = [
                connection
                for connection in strangers
                if not _introduced(connection, cluster, callers) and connection.open
            ]
    for connection in strangers:
        connection.close()


def call_node_0(cluster: ClusterEnv, facts: Facts) -> NodeConnection:
    deadline = time.monotonic() + cluster.join_seconds
    port = int(_port_in_store(cluster)) if cluster.has_store else cluster.port
    while True:
        try:
            connection = keep_alive_over(socket.create_connection((cluster.address, port), timeout=10))
        except OSError as error:
            if time.monotonic() < deadline:
                time.sleep(0.2)
                continue
            why = f"{cluster.address} port {port}: {error.strerror or error}"
            raise _node_0_missing(cluster, why) from error
        connection.send("hello", run=cluster.run, node=cluster.node, facts=facts, host=host_name())
        return connection


def _introduced(connection: NodeConnection, cluster: ClusterEnv, callers: dict[int, Caller]) -> bool:
    """A port scanner, or a node of another launch, is hung up on."""
    if (frame := connection.receive()) is None:
        return False
    node = frame.fields.get("node", 0)
    if frame.fields.get("run") == cluster.run and node in range(1, cluster.nodes) and node not in callers:
        callers[node] = Caller(connection, frame.fields["facts"], frame.fields.get("host", "unknown"))
    else:
        connection.close()
    return True


def _listen(cluster: ClusterEnv) -> socket.socket:
    port = 0 if cluster.has_store else cluster.port
    try:
        return listen_for(cluster.address, port)
    except OSError as error:
        message = f"node 0 cannot listen on port {port}: {error.strerror}"
        raise Unverified("no_port", message, "Set MASTER_PORT to a free port, on every node.") from error


def listen_for(address: str, port: int) -> socket.socket:
    """On every interface unless `address` is loopback, since node 0 may resolve its name otherwise than others do."""
    if _is_loopback(address):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        return socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(("", port), family=family, dualstack_ipv6=both, backlog=socket.SOMAXCONN)


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def keep_alive_over(connected: socket.socket) -> NodeConnection:
    with suppress(OSError):  # it may have been reset already
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEP_ALIVE.items():
            if hasattr(socket, name):
                connected.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return NodeConnection(connected)


def _port_in_store(cluster: ClusterEnv, *port: str) -> str:
    """Node 0 posts its port in torchrun's store, and the others read it there."""
    arguments = [cluster.address, str(cluster.port), str(cluster.join_seconds), f"harness/{cluster.run}/port", *port]
    command = [sys.executable, "-m", "harness.rank.store_client", *arguments]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode == 0:
        return done.stdout.split()[-1]
    why = done.stderr.strip().rpartition("\n")[2]
    if port:
        raise Unverified("no_store", f"node 0 cannot use torchrun's store: {why}", "Run `harness doctor`.")
    raise _node_0_missing(cluster, why)


def _node_0_missing(cluster: ClusterEnv, why: str) -> Unverified:
    return Unverified("node_missing", f"node 0 did not join within {cluster.join_seconds:g} s ({why})", NOT_JOINED)
