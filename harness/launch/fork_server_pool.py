"""Keeps a machine's fork servers warm: one for each environment and hash seed, and their forks with more imports."""

import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from harness.errors import HarnessError
from harness.evidence.assignment import ImportPlan
from harness.evidence.spec import Setting
from harness.launch import variables
from harness.launch.fork_server import ForkServer, FreshForkServer, ImportRefused
from harness.sandbox.folders import remove_tree

_MOST_ENVIRONMENTS = 4
_MOST_FORKED_SERVERS = 4  # for each of them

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

    def get(self, setting: Setting, index: int) -> ForkServer:
        """It may still be importing torch."""
        return self._family(setting, index).fresh

    def with_imports(
        self, setting: Setting, indices: Sequence[int], plan: ImportPlan, on_refusal: Callable[[str], None]
    ) -> dict[int, ForkServer]:
        """A ready server for each index, which has run as many of the plan's statements as it safely can."""
        families = {index: self._family(setting, index) for index in indices}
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
        while self._families:
            self._families.popitem()[1].close()

    def close(self) -> None:
        self.close_servers()
        remove_tree(self.scratch)

    def _family(self, setting: Setting, index: int) -> _Family:
        hash_seed = variables.hash_seeds(setting)[index]
        cwd = _working_folder(setting)
        key = (hash_seed, cwd, *sorted(setting.env.items()))
        family = self._families.pop(key, None)
        if family is None or not family.fresh.alive:
            environment = variables.fork_server_variables(setting.env, hash_seed, self.scratch)
            family = _Family(FreshForkServer(environment, cwd, self.scratch))
        self._families[key] = family
        if len(self._families) > _MOST_ENVIRONMENTS:
            self._families.pop(next(iter(self._families))).close()
        return family

    def _fork_with(self, family: _Family, index: int, plan: ImportPlan) -> ForkServer:
        server = family.with_imports.pop((index, _key(plan)), None)
        if server is None or not server.alive:
            folder = tempfile.mkdtemp(prefix="i", dir=self.scratch)
            server = family.fresh.fork_server(plan.model_copy(update={"scratch": folder}).model_dump_json())
        family.with_imports[index, _key(plan)] = server
        if len(family.with_imports) > _MOST_FORKED_SERVERS:
            family.with_imports.pop(next(iter(family.with_imports))).close()
        return server


def _working_folder(setting: Setting) -> str | None:
    """Relative paths in the scenario's `env` are relative to the scenario."""
    return setting.folder if setting.env and os.path.isdir(setting.folder) else None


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
