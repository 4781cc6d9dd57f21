"""Gives each run of a user's script a view of their folders, with the best protection that this system allows."""

import os
from dataclasses import dataclass
from pathlib import Path

from harness.errors import HarnessError, UsageError
from harness.evidence.assignment import PROTECTIONS, View
from harness.evidence.spec import JobEnv, RunSpec, Training
from harness.results.folder import own_entries
from harness.sandbox import folders, landlock, overlay
from harness.sandbox.mirror import Mirror


@dataclass
class OpenView:
    view: View
    namespaces: list[int]
    lasts: bool  # for the job, and not only for one run


class Views:
    def __init__(self, scratch: Path, label: str) -> None:
        self._scratch, self._label = scratch, label
        self._open: dict[str, OpenView] = {}
        self._protected: dict[tuple[str, ...], list[Path]] = {}

    def get(self, spec: RunSpec, job_env: JobEnv, rank: int) -> OpenView | None:
        """The ranks of a run share one. Each copy of a script has its own, since each is rank 0."""
        program = spec.program
        if not (isinstance(program, Training) and program.is_user_script):
            return None
        name = str(rank) if spec.copies else program.view or ""
        if name not in self._open:
            try:
                view, namespaces = self._make(self._scratch / f"{self._label}{name}", program, job_env)
            except OSError as error:
                remedy = "Point TMPDIR at a folder with more room."
                raise HarnessError(f"cannot copy {job_env.folder} to scratch space: {error}. {remedy}") from error
            self._open[name] = OpenView(view, namespaces, lasts=bool(program.view))
        return self._open[name]

    def end_run(self) -> None:
        """Once its processes are gone."""
        for name in [name for name, opened in self._open.items() if not opened.lasts]:
            self._close(self._open.pop(name))

    def end_job(self) -> None:
        while self._open:
            self._close(self._open.popitem()[1])
        self._protected.clear()

    def _make(self, private: Path, program: Training, job_env: JobEnv) -> tuple[View, list[int]]:
        script = [
            os.path.dirname(path)
            for path in (program.script, os.path.realpath(program.script or ""))
            if program.script and path
        ]
        own = (job_env.folder, *script, job_env.cwd)
        if own not in self._protected:
            self._protected[own] = folders.find_protected(own)
        protected = self._protected[own]
        hidden = own_entries(Path(job_env.cwd).resolve())
        (private / "tmp").mkdir(parents=True)
        allowed = _allowed_protections(job_env)
        # A process that is spawned may have threads before it can enter a namespace.
        if "overlay" in allowed and job_env.start != "spawn":
            whole = folders.outermost(path if path.is_dir() else path.parent for path in protected)
            named = folders.outermost([*whole, *folders.named_in(program.args, job_env.folder)])
            optional = [path for path in named if not any(folder.is_relative_to(path) for folder in whole)]
            if mounted := overlay.mount(whole, optional, hidden, private, self._scratch.parent):
                return View(protection="overlay", protected=mounted[1], private=str(private)), mounted[0]
        mirror = Mirror(private / "root", protected)
        mirror.build([Path(folder).resolve() for folder in own[:-1]], hidden)
        has_landlock = "landlock" in allowed and landlock.version()
        return View(
            protection="landlock" if has_landlock else "none",
            protected=list(map(str, protected)),
            private=str(private),
            root=str(mirror.root),
        ), []

    def _close(self, opened: OpenView) -> None:
        for descriptor in opened.namespaces:
            os.close(descriptor)
        folders.remove_shared_memory(Path(opened.view.private, folders.SHARED_MEMORY_LIST))
        folders.remove_tree(opened.view.private)


def _allowed_protections(job_env: JobEnv) -> tuple[str, ...]:
    best = job_env.env.get("HARNESS_PROTECTION") or os.environ.get("HARNESS_PROTECTION") or PROTECTIONS[0]
    if best not in PROTECTIONS:
        raise UsageError(f"HARNESS_PROTECTION is {best!r}; use overlay, landlock or none")
    return PROTECTIONS[PROTECTIONS.index(best) :]
