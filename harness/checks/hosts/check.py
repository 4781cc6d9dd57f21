"""`hosts`: the nodes agree in software and settings, and report no hardware errors."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from pydantic import Field

from harness import wording
from harness.evidence.run import RankEvidence, Run
from harness.judging.base import (
    READ_LOGS,
    Definition,
    Judgement,
    Runs,
    concluded,
    probe_spec,
    require_complete,
    skipped,
    unverified,
)
from harness.judging.gpu_health import gpu_findings
from harness.judging.ranks import group_ranks_by, minority
from harness.results.verdict import Finding
from harness.scenario.job import Job
from harness.scenario.options import OneOrMany, Options


class HostsOptions(Options):
    ignore: OneOrMany[str] = Field(
        [], description="Settings that may differ and ports that may be down, as in mlx5_2:*."
    )


@dataclass(frozen=True)
class NodeFacts:
    ranks: list[RankEvidence]
    facts: dict[str, Any]

    @property
    def host(self) -> str:
        return str(self.ranks[0].environment["host"])

    @property
    def port_rates(self) -> dict[str, str]:
        return {f"{name} rate": port["rate"] for name, port in self.facts["ports"].items() if _is_up(port)}

    @property
    def settings(self) -> dict[str, Any]:
        models = Counter(gpu.get("name") or "unknown" for gpu in self.facts["gpus"])
        gpus = wording.listing(f"{count} x {name}" for name, count in sorted(models.items())) or "none"
        return {"driver": self.facts.get("driver"), "GPUs": gpus, **self.facts["settings"], **self.port_rates}


def judge(job: Job, options: HostsOptions, runs: Runs) -> Judgement:
    run = runs.get(probe_spec(job, "hosts", "harness.checks.hosts.probe:probe"))
    require_complete(run)
    per_node = job.world_size // job.nodes
    if not all(rank.observations for rank in run.ranks[::per_node]):
        return unverified("missing_cases", "not every node reported its hardware and settings", READ_LOGS)
    nodes = [
        NodeFacts(run.ranks[first.rank : first.rank + per_node], first.observations[0])
        for first in run.ranks[::per_node]
    ]
    # Local nodes share one machine. Cloned images may share a name, and nothing else.
    machines = list({repr([node.host, node.facts["gpus"], node.facts["ports"]]): node for node in nodes}.values())
    findings = [finding for node in machines for gpu in node.facts["gpus"] for finding in _of_gpu(node, gpu)]
    findings += [*_ports_down(machines, options), *_differences(nodes, options), *_without_rank(job, run, machines)]
    gpus, ports = (sum(len(node.facts[key]) for node in machines) for key in ("gpus", "ports"))
    if not any(finding.severity == "error" for finding in findings):
        if unseen := _unseen_gpus(job, runs, machines):
            unseen.findings += findings
            return unseen
        if len(nodes) == 1 and not (gpus or ports):
            return skipped("nothing_to_judge", "the only node has no NVIDIA GPU and no InfiniBand port")
    unread = sum(gpu.get("ecc_errors") is None for node in machines for gpu in node.facts["gpus"])
    return concluded(
        findings,
        f"NVML reports no error on {wording.count(gpus, 'GPU')}"
        if gpus
        else f"no error was found on {wording.count(len(nodes), 'node')}, and NVML shows no GPU",
        f"The software and settings of {len(nodes):,} nodes were compared." if len(nodes) > 1 else "",
        f"The ECC counters of {wording.count(unread, 'GPU')} could not be read." if unread else "",
        f"The check examined {wording.count(ports, 'InfiniBand or RoCE port')}." if ports else "",
        metrics={"nodes": len(nodes), "gpus": gpus, "ports": ports},
    )


def _unseen_gpus(job: Job, runs: Runs, nodes: Sequence[NodeFacts]) -> Judgement | None:
    """Returns an unverified judgement if NVML could not be read or misses a GPU, or if the job ran on the CPU."""
    for node in nodes:
        is_nvidia = runs.job_env.device == "cuda" and node.facts["settings"]["CUDA"]
        if is_nvidia and (why := node.facts.get("no_nvml")):
            hint = "Install nvidia-ml-py. A container also needs the driver's `utility` capability."
            return unverified("no_nvml", f"the health of the GPUs of {node.host} could not be read: {why}", hint)
        if node.facts["gpus"] and job.is_auto_sized and not job.is_for_cpu and runs.job_env.device == "cpu":
            message = f"{node.host} has {wording.count(len(node.facts['gpus']), 'GPU')}, but the job ran on the CPU"
            hint = "Run `harness doctor` on every node. To test only the CPUs, add --set backend=gloo."
            return unverified("gpus_unused", message, hint)
        on_bus, driven = node.facts["gpus_on_bus"], len(node.facts["gpus"])
        if 0 < driven < on_bus and not node.facts["may_hide_gpus"]:
            message = f"the PCI bus of {node.host} has {on_bus} NVIDIA GPUs, but the driver shows {driven}"
            return unverified("gpus_without_driver", message, "Look for NVRM errors in `dmesg`.")
    return None


def _without_rank(job: Job, run: Run, nodes: Sequence[NodeFacts]) -> Iterator[Finding]:
    """Yields a warning for GPUs that NVML shows, but that `world_size: auto` missed because torch cannot see them."""
    used = {rank.environment.get("gpu_uuid") for rank in run.ranks} - {None}
    for node in nodes if used and job.is_auto_sized and not job.ranks_per_node else ():
        if unused := [gpu["index"] for gpu in node.facts["gpus"] if gpu.get("uuid") not in used]:
            yield Finding(
                code="gpus_without_rank",
                severity="warning",
                message=f"{wording.numbered('GPU', unused, 16)} of {node.host} had no rank to test with",
                host=node.host,
                hint="Does CUDA_VISIBLE_DEVICES hide them?",
            )


def _of_gpu(node: NodeFacts, gpu: dict[str, Any]) -> Iterator[Finding]:
    uuid = gpu.get("uuid")
    rank = next((rank.rank for rank in node.ranks if uuid and rank.environment.get("gpu_uuid") == uuid), None)
    return gpu_findings(gpu, node.host, rank)


def _is_up(port: dict[str, str]) -> bool:
    return port["state"].startswith("ACTIVE")


def _ports_down(nodes: Sequence[NodeFacts], options: HostsOptions) -> Iterator[Finding]:
    """Yields a finding for each port that should be up and is not.

    Many machines have ports that were never cabled. So an InfiniBand port that is down on every node, beside another
    that is up, gets only a warning. A port that is active on one node and down on another is an error.
    """
    up = {name for node in nodes for name, port in node.facts["ports"].items() if _is_up(port)}
    unused: dict[str, None] = {}
    for node in nodes:
        ports = node.facts["ports"]
        for name, port in ports.items():
            if _is_up(port) or _is_ignored(name, options) or (name not in up and port["link_layer"] != "InfiniBand"):
                continue
            if name not in up and port["state"] == "DOWN" and any(map(_is_up, ports.values())):
                unused[name] = None
                continue
            elsewhere = ", while it is active on other nodes" if name in up else ""
            message = f"port {name} of {node.host} is in the state {port['state'] or 'unknown'}{elsewhere}"
            hint = "Look at its cable, its switch port and the subnet manager. If it is unused, list it under `ignore`."
            yield Finding(code="port_down", message=message, host=node.host, device=name, hint=hint)
    if unused:
        message = (
            f"the InfiniBand port{'s' if len(unused) > 1 else ''} {wording.listing(unused, 8)}"
            f" {'are' if len(unused) > 1 else 'is'} down on every node"
        )
        yield Finding(
            code="ports_unused",
            severity="warning",
            message=message,
            hint="If they are not cabled, list them under `ignore`.",
        )


def _differences(nodes: Sequence[NodeFacts], options: HostsOptions) -> Iterator[Finding]:
    settings = [node.settings for node in nodes]
    port_rates = {name for node in nodes for name in node.port_rates}  # a port that is down has its own finding
    for name in dict.fromkeys(name for own in settings for name in own if not _is_ignored(name, options)):
        known = [(index, own.get(name)) for index, own in enumerate(settings) if name in own or name not in port_rates]
        if len(groups := group_ranks_by(known)) == 1:
            continue
        sides = (
            f"{'unset' if (value := settings[group[0]].get(name)) is None else value} on"
            f" {wording.listing((nodes[i].host for i in group), 3)}"
            for group in groups[::-1][:4]
        )
        odd = [nodes[index] for index in minority(groups)]
        yield Finding(
            code="nodes_differ",
            severity="warning",
            message=f"the nodes differ in {name}: {'; '.join(sides)}",
            host=odd[0].host if len(odd) == 1 else None,
            hint="Make it the same on every node. If the difference is intended, list that name under `ignore`.",
        )


def _is_ignored(name: str, options: HostsOptions) -> bool:
    return any(fnmatchcase(name.lower(), pattern.lower()) for pattern in options.ignore)


CHECK = Definition(
    "hosts",
    HostsOptions,
    judge,
    claim="the nodes agree in their settings, and report no hardware errors",
    position=210,
    judges_hardware=True,
)
