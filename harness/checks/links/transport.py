"""Finds NCCL ranks that fell back to sockets although their host has a fast network."""

from harness import wording
from harness.errors import Unverified
from harness.evidence.run import Run
from harness.judging.base import Runs, probe_spec, require_complete
from harness.results.verdict import Finding
from harness.scenario.job import Job

_SOCKETS = "NET/Socket"
_HINT = (
    "NCCL needs libibverbs with its providers, and /dev/infiniband. Give a container both.\n"
    "If sockets are intended, set NCCL_IB_DISABLE=1."
)


def require_known_transport(runs: Runs, run: Run) -> None:
    """Raises Unverified unless every NCCL rank said how it connects, since all links may be equally slow on sockets."""
    if runs.job_env.backend == "nccl" and (unknown := [rank.rank for rank in run.ranks if not rank.transports]):
        message = f"NCCL's log does not show which transport connects {wording.ranks(unknown)}"
        raise Unverified("unknown_transport", message, "Unset NCCL_DEBUG_FILE and NCCL_DEBUG_SUBSYS.")


def sockets_beside_rdma(job: Job, runs: Runs, run: Run) -> list[Finding]:
    """An active InfiniBand port makes this an error. Many plain Ethernet cards offer RoCE, so that gets a warning."""
    on_sockets = [rank.rank for rank in run.ranks if _SOCKETS in rank.transports]
    variables = run.ranks[0].environment.get("variables", {})
    if not on_sockets or variables.get("NCCL_IB_DISABLE") == "1" or variables.get("NCCL_NET") == "Socket":
        return []
    listed = runs.get(probe_spec(job, "RDMA ports", "harness.checks.links.probe:list_rdma_ports"))
    require_complete(listed)
    if not (ranks := [rank for rank in on_sockets if listed.ranks[rank].observations[0]]):
        return []
    ports = listed.ranks[ranks[0]].observations[0]
    finding = Finding(
        code="sockets_beside_rdma",
        severity="error" if "InfiniBand" in ports.values() else "warning",
        message=f"NCCL uses sockets on {wording.ranks(ranks)}, and not the active {wording.listing(ports, 4)}",
        ranks=ranks,
        hint=_HINT,
    )
    return [finding]
