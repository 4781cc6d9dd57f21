"""What a rank, or a fork server, is started with."""

import os
from typing import Literal, get_args

from harness.evidence.position import Locator
from harness.evidence.record import Record
from harness.evidence.spec import JobEnv, RunSpec

Protection = Literal["overlay", "landlock", "none"]
PROTECTIONS: tuple[str, ...] = get_args(Protection)  # the best first

REFUSAL_HINT = (
    "That is no fault of the script. Give it a relative path, which leads to a scratch copy, or a new folder "
    "elsewhere.\nWhere user namespaces are allowed, an overlay takes such writes instead."
)


class View(Record):
    """What a user's script sees of their folders."""

    protection: Protection
    protected: list[str]  # real paths
    private: str  # a scratch folder that lives as long as the view
    root: str = ""  # stands for / in a mirror; an overlay keeps the real paths

    @property
    def writable(self) -> list[str]:
        """Libraries need their caches, even where the whole home folder is protected."""
        cache = os.path.realpath(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
        return (
            [] if any(f"{folder}/".startswith(f"{cache}/") for folder in self.protected) or not self.root else [cache]
        )


class ImportPlan(Record):
    """The start of a script, for a fork server to run on behalf of all ranks."""

    statements: list[str]
    variables: dict[str, str]  # those of rank 0
    on_cpu: bool
    scratch: str = ""  # an empty folder

    def first(self, count: int | None) -> "ImportPlan":
        """At most this many statements. It is of no use to end with one that only sets a variable."""
        statements = self.statements[:count]
        while statements and statements[-1].startswith("os.environ"):
            statements.pop()
        return self.model_copy(update={"statements": statements})

    def note(self, why: str) -> str:
        """For the log, when the last statement cannot be shared."""
        return f"[harness: each rank runs `{self.statements[-1]}` and the later imports itself, because it {why}]"


class Assignment(Record):
    spec: RunSpec
    job_env: JobEnv
    rank: int
    node: int
    variables: dict[str, str]
    scratch: str  # the job's, on this node
    view: View | None = None
    dump_file: str  # for faulthandler
    parent_pipes: int = (
        0  # descriptors for a script that starts its own ranks: this rank's, and on rank 0 all the parent's
    )

    @property
    def locator(self) -> Locator:
        return Locator(self.job_env.cwd, self.view.root if self.view else None)
