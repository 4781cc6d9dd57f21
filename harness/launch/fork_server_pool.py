"""Keeps a machine's fork servers warm: one for each environment and hash seed, and their forks with more imports."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from harness.errors import HarnessError
from harness.launch.fork_server import ForkServer, FreshForkServer, ImportRefused
from harness.sandbox.folders import remove_tree

if TYPE_CHECKING:  # `start_early` comes before pydantic's import
    from harness.evidence.assignment import ImportPlan
    from harness.evidence.spec import JobEnv

_HASH_SEEDS = ("1", "2")
_MOST_ENVIRONMENTS = 4
_MOST_FORKED_SERVERS = 4  # for each of them
# Each run starts without the files of the last one. These lie in scratch space instead, so a kernel is compiled once.
_KERNEL_CACHES = {
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TRITON_CACHE_DIR": "triton",
    "TORCH_EXTENSIONS_DIR": "extensions",
    "CUDA_CACHE_PATH": "cuda",
    "NUMBA_CACHE_DIR": "numba",
}
# It is named as Inductor's own cache is, by which the ranks tell generated code and its files from the user's.
_KERNELS_FOLDER = "torchinductor_kernels"

_PlanKey = tuple[bool, tuple[str, ...]]


@dataclass
class _Family:
    """A fresh server, and those that it has forked."""

    fresh: ForkServer
    with_imports: dict[tuple[int, _PlanKey], ForkServer] = field(default_factory=dict)  # least recently used first
    refused: set[_PlanKey] = field(default_factory=set)  # the last statement of each was refused

    def close(self) -> None:
        self.fresh.close()  # which ends the others
        for server in self.with_imports.values():
            server.close()


class ForkServerPool:
    def __init__(self) -> None:
        try:
            self.scratch = Path(tempfile.mkdtemp(prefix="harness-")).resolve()
        except OSError as error:
            raise HarnessError(f"cannot make scratch space: {error}. Point TMPDIR at a writable folder.") from error
        self._families: dict[tuple[object, ...], _Family] = {}  # least recently used first
        self._early: dict[str, _Family] = {}  # by hash seed; no job has asked for these yet
        self._packages: dict[str, Path] = {}  # for each other Python, the harness's dependencies that it lacks

    def start_early(self, count: int) -> None:
        """For jobs without `env`, so that torch is imported while the harness still reads the scenario."""
        self._early = {hash_seed: self._start({}, hash_seed, None) for hash_seed in set(_hash_seeds({})[:count])}

    def get(self, job_env: JobEnv, index: int) -> ForkServer:
        """It may still be importing torch."""
        return self._family(job_env, index).fresh

    def with_imports(
        self,
        job_env: JobEnv,
        indices: Sequence[int],
        plan: ImportPlan,
        on_refusal: Callable[[str], None],
        python: str | None = None,
    ) -> dict[int, ForkServer]:
        """A ready server for each index, which has run as many of the plan's statements as it safely can."""
        families = {index: self._family(job_env, index, python) for index in indices}
        while (plan := _without_refused(plan, list(families.values()))).statements:
            servers = {index: self._fork_with(family, index, plan) for index, family in families.items()}
            refusals = [refusal for server in servers.values() if (refusal := _wait_for_imports(server))]
            if not refusals:
                return servers
            refused = plan.first(refusals[0].statement + 1)
            on_refusal(refused.note(refusals[0].why))
            for family in families.values():
                family.refused.add(_key(refused))
        for family in families.values():
            family.fresh.wait_until_ready()
        return {index: family.fresh for index, family in families.items()}

    def drop_outdated(self) -> None:
        """Between runs. The next one then starts new servers in their place."""
        for key, family in list(self._families.items()):
            if not family.fresh.alive or family.fresh.is_outdated():
                self._families.pop(key).close()
                continue
            for server in family.with_imports.values():
                if server.alive and server.is_outdated():
                    server.close()

    def close_servers(self) -> None:
        self._close_early_servers()
        while self._families:
            self._families.popitem()[1].close()

    def close(self) -> None:
        self.close_servers()
        remove_tree(self.scratch)

    def _family(self, job_env: JobEnv, index: int, python: str | None = None) -> _Family:
        hash_seed = _hash_seeds(job_env.env)[index]
        cwd = _working_folder(job_env)
        key = (hash_seed, cwd, python, *sorted(job_env.env.items()))
        if job_env.env:
            self._close_early_servers()
        family = self._families.pop(key, None) or (None if python else self._early.pop(hash_seed, None))
        if family is None or not family.fresh.alive:
            family = self._start(job_env.env, hash_seed, cwd, python)
        self._families[key] = family
        if len(self._families) > _MOST_ENVIRONMENTS:
            self._families.pop(next(iter(self._families))).close()
        return family

    def _start(self, env: Mapping[str, str], hash_seed: str, cwd: str | None, python: str | None = None) -> _Family:
        """These variables are read when Python starts or torch is imported."""
        defaults = {
            "OMP_NUM_THREADS": "1",
            "TORCH_FR_BUFFER_SIZE": "2000",  # torch 2.9's flight recorder is off without it
        }
        caches = {name: str(self.scratch / _KERNELS_FOLDER / folder) for name, folder in _KERNEL_CACHES.items()}
        variables = {**defaults, **os.environ, **caches, **env, "PYTHONHASHSEED": hash_seed}
        if python:
            for name, first in (("PYTHONPATH", self._packages_for(python)), ("PATH", Path(python).parent)):
                variables[name] = os.pathsep.join(filter(None, [str(first), variables.get(name)]))
        return _Family(FreshForkServer(variables, cwd, self.scratch, python))

    def _packages_for(self, python: str) -> Path:
        from harness.launch import dependencies

        if python not in self._packages:
            folder = dependencies.provide(dependencies.survey(python), Path(tempfile.mkdtemp(dir=self.scratch)))
            (folder / "harness").symlink_to(Path(__file__).parents[1])  # for processes that are spawned
            self._packages[python] = folder
        return self._packages[python]

    def _close_early_servers(self) -> None:
        while self._early:
            self._early.popitem()[1].close()

    def _fork_with(self, family: _Family, index: int, plan: ImportPlan) -> ForkServer:
        server = family.with_imports.pop((index, _key(plan)), None)
        if server is None or not server.alive:
            folder = tempfile.mkdtemp(prefix="i", dir=self.scratch)
            server = family.fresh.fork_server(plan.model_copy(update={"scratch": folder}).model_dump_json())
        family.with_imports[index, _key(plan)] = server
        if len(family.with_imports) > _MOST_FORKED_SERVERS:
            family.with_imports.pop(next(iter(family.with_imports))).close()
        return server


def _hash_seeds(env: Mapping[str, str]) -> tuple[str, str]:
    pinned = env.get("PYTHONHASHSEED", os.environ.get("PYTHONHASHSEED", ""))
    return (pinned, pinned) if pinned.isdigit() else _HASH_SEEDS


def _working_folder(job_env: JobEnv) -> str | None:
    """Relative paths in the scenario's `env` are relative to the scenario."""
    return job_env.folder if job_env.env and os.path.isdir(job_env.folder) else None


def _key(plan: ImportPlan) -> _PlanKey:
    return plan.on_cpu, tuple(plan.statements)


def _without_refused(plan: ImportPlan, families: list[_Family]) -> ImportPlan:
    for count in range(len(plan.statements)):
        if any(_key(plan.first(count + 1)) in family.refused for family in families):
            return plan.first(count)
    return plan


def _wait_for_imports(server: ForkServer) -> ImportRefused | None:
    try:
        server.wait_until_ready()
    except ImportRefused as refusal:
        return refusal
    return None
