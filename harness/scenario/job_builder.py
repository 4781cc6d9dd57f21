"""Builds the job of one cell of a matrix: fills in the defaults, and checks the rules that span several keys."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from harness.errors import UsageError
from harness.evidence.faults import Fault
from harness.evidence.spec import DeterminismSpec
from harness.scenario import limits
from harness.scenario.job import BuiltIn, Expectation, Job, Script, Workload
from harness.scenario.matrix import Cell
from harness.scenario.model import Scenario, WrittenDeterminism, WrittenFault
from harness.scenario.options import AUTO, Options
from harness.scenario.spelling import quoted, suggestion
from harness.scenario.validation import dotted
from harness.scenario.workload import DEFAULT_STEPS, WorkloadError, WrittenWorkload, resolve_workload
from harness.scenario.yaml_reader import YamlValue
from harness.wording import count
from harness.workloads import shapes

DEFAULT_WORLD_SIZE = 2
_SLOW_LINK_SECONDS = 0.02


@dataclass(frozen=True)
class JobBuilder:
    scenario: Scenario
    root: YamlValue
    cell: Cell
    checks: Mapping[str, tuple[Options, YamlValue]]

    def job(self, source: Path | None, folder: Path) -> Job:
        values = self.cell.values
        per_node, nodes = values.get("ranks_per_node"), values.get("nodes", 1)
        world_size = values.get("world_size", AUTO if per_node else DEFAULT_WORLD_SIZE)
        build = functools.partial(self._build, source, folder)
        if world_size == AUTO:
            job = build(*self._provisional_size(per_node, nodes))
            return replace(job, is_auto_sized=True, resize=build)
        if not per_node:
            return build(world_size, nodes)
        if world_size % per_node or ("nodes" in values and world_size != nodes * per_node):
            on_nodes = count(nodes, "node") if "nodes" in values else "a whole number of nodes"
            message = (
                f"world_size {world_size} is not {on_nodes} with {count(per_node, 'rank')} on each; "
                "change world_size, or remove it"
            )
            raise self._error(["ranks_per_node"], message)
        return replace(build(world_size, world_size // per_node), states_nodes=True)

    def _provisional_size(self, per_node: int | None, nodes: int) -> tuple[int, int]:
        """A world size and nodes that suit the other keys, so that only the real machines can make those wrong."""
        scenario, values = self.scenario, self.cell.values
        if per_node and "nodes" in values:
            return per_node * nodes, nodes
        named = [rank for fault in scenario.faults for rank in (fault.rank, fault.peer)]
        named.append(scenario.expect.rank if scenario.expect else None)
        least = max((per_node or DEFAULT_WORLD_SIZE) * nodes, *((rank or 0) + 1 for rank in named))
        unit = math.lcm(per_node or nodes, values.get("model_parallel_size", 1))
        world_size = math.ceil(least / unit) * unit
        return world_size, world_size // per_node if per_node else nodes

    def _build(self, source: Path | None, folder: Path, world_size: int, nodes: int) -> Job:
        scenario, values = self.scenario, self.cell.values
        written = values.get("workload") or WrittenWorkload.model_validate({})
        splits_model = values.get("strategy") in ("tensor", "spatial")
        determinism = values.get("determinism") or WrittenDeterminism.model_validate({})
        job = Job(
            name=self.cell.name,
            source=source,
            folder=folder,
            world_size=world_size,
            workload=self._default_workload(written),
            checks={name: options for name, (options, _) in self.checks.items()},
            backend=values.get("backend", "gloo"),
            device=scenario.device,
            seed=values.get("seed", 0),
            determinism=DeterminismSpec(
                mode=determinism.mode or ("off" if written.is_script else "strict"),
                cublas_workspace=determinism.cublas_workspace,
                launch_blocking=determinism.launch_blocking,
            ),
            timeout=scenario.timeout,
            env=scenario.env,
            duration=scenario.duration,
            nodes=nodes,
            ranks_per_node=values.get("ranks_per_node"),
            states_nodes="nodes" in values,
            image=values.get("image"),
            model_parallel_size=values.get("model_parallel_size", world_size if splits_model else 1),
            states_model_parallel_size="model_parallel_size" in values,
            faults=tuple(map(_fault, scenario.faults)),
            expect=Expectation(scenario.expect.fail, scenario.expect.rank) if scenario.expect else None,
            allow_unverified=scenario.allow_unverified,
            strict=scenario.strict,
            thorough=scenario.thorough,
            start=scenario.start,
            cuda_on_cpu=scenario.cuda_on_cpu,
        )
        self._check_layout(job)
        try:
            job = replace(job, workload=resolve_workload(written, job))
        except WorkloadError as error:
            raise self._workload_error(error) from None
        self._check_faults(job)
        self._check_options(job)
        return job

    def _default_workload(self, written: WrittenWorkload) -> Workload:
        """What the scenario's other keys say about the workload."""
        values = self.cell.values
        for key in ("strategy", "precision"):
            if written.is_script and key in values:
                raise self._error([key], "this key applies only to built-in workloads, not to a script; remove it")
            if getattr(written, key):
                raise self._error(
                    ["workload", key],
                    "this key does not belong under `workload`; move it to the top level of the scenario",
                )
        if written.is_script:
            return Script(None, steps=DEFAULT_STEPS)
        strategy = values.get("strategy", "ddp")
        name = "convnet" if strategy == "spatial" else "mlp"
        return BuiltIn(name, DEFAULT_STEPS, 0, shapes.Shape(), strategy, values.get("precision", "32-true"))

    def _check_layout(self, job: Job) -> None:
        ranks_per_node, remainder = divmod(job.world_size, job.nodes)
        if remainder:
            raise self._error(
                ["nodes"],
                f"world_size {job.world_size} does not divide among {job.nodes} nodes; "
                f"it counts the ranks of all nodes, so use a multiple of {job.nodes}",
            )
        if ranks_per_node > limits.MAX_RANKS_PER_NODE:
            raise self._error(
                ["world_size"],
                f"{ranks_per_node:,} ranks on one node are past the limit of {limits.MAX_RANKS_PER_NODE}; "
                "use fewer ranks or more nodes",
            )
        if job.world_size % job.model_parallel_size:
            raise self._error(
                ["model_parallel_size"],
                f"world_size {job.world_size} does not divide by model_parallel_size {job.model_parallel_size}; "
                f"use a world_size that is a multiple of {job.model_parallel_size}",
            )
        if job.cuda_on_cpu == "on" and (job.backend == "nccl" or job.device == "cuda"):
            raise self._error(
                ["cuda_on_cpu"],
                "this job asks for real GPUs, so its CUDA calls cannot run on the CPU; "
                "leave this out, or use backend gloo and device cpu",
            )
        if job.backend == "nccl" and job.device == "cpu":
            raise self._error(
                ["device"], "the backend nccl works only with CUDA tensors; remove `device`, or use backend gloo"
            )

    def _check_faults(self, job: Job) -> None:
        for index, fault in enumerate(job.faults):
            self._check_index(["faults", index, "rank"], fault.rank, job.world_size)
            self._check_index(["faults", index, "peer"], fault.peer, job.world_size)
            self._check_index(["faults", index, "node"], fault.node, job.nodes)
            if fault.node is not None and job.nodes == 1:
                raise self._error(
                    ["faults", index], f"the fault {fault.kind} needs a second node; set `nodes` to 2 or more"
                )
            if fault.step > job.workload.steps:
                raise self._error(
                    ["faults", index, "step"],
                    f"step {fault.step} is never reached, as the workload takes {count(job.workload.steps, 'step')}; "
                    "use an earlier step, or raise workload.steps",
                )
        if job.expect:
            self._check_index(["expect", "rank"], job.expect.rank, job.world_size)
            if job.expect.fail not in job.checks:
                hint = suggestion(job.expect.fail, job.checks, "checks")
                raise self._error(
                    ["expect", "fail"], f"{quoted(job.expect.fail)} is not among the checks that this job runs{hint}"
                )

    def _check_index(self, path: list[str | int], index: int | None, total: int) -> None:
        if index is not None and index >= total:
            noun = "node" if path[-1] == "node" else "rank"
            raise self._error(path, f"there is no {noun} {index} among {count(total, noun)}; use 0 to {total - 1}")

    def _check_options(self, job: Job) -> None:
        for name, (options, written) in self.checks.items():
            try:
                problem = options.problem(job)
            except UsageError as error:
                problem = str(error)
            if problem:
                raise written.error(f"checks.{name}", problem + self._which_job())

    def _workload_error(self, error: WorkloadError) -> UsageError:
        """Points at the first of the error's keys that the scenario has, or else at the workload as a whole."""
        for key in (*error.keys, "workload", *self.cell.written):
            top, _, inner = key.partition(".")
            if (value := self.cell.written.get(top)) and (value := value.get(inner) if inner else value):
                # The SCRIPT and ARGS of `harness check` are in no file, and their keys were never typed.
                return value.error(key if value.where else "", str(error) + self._which_job())
        return self._error(["workload"], str(error))

    def _error(self, path: list[str | int], message: str) -> UsageError:
        value = self.cell.written.get(str(path[0])) or self.root.get(str(path[0])) or self.root
        for part in path[1:]:
            value = value.as_list()[part] if isinstance(part, int) else value.get(part) or value
        return value.error(dotted(tuple(path)), message + self._which_job())

    def _which_job(self) -> str:
        is_matrix = any(len(getattr(self.scenario, key)) > 1 for key in self.cell.values)
        return f" (this is in the job {self.cell.name}, which the key `exclude` can leave out)" if is_matrix else ""


def _fault(written: WrittenFault) -> Fault:
    defaults = {"seconds": _SLOW_LINK_SECONDS} if written.kind == "slow_link" else {}
    return Fault.model_validate(defaults | written.model_dump(exclude_none=True))
