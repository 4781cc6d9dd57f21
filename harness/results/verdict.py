"""The verdict records: what `summary.json` and `rank-N.json` hold. Their fields are a public contract."""

import math
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, WithJsonSchema
from pydantic.json_schema import SkipJsonSchema

SCHEMA_VERSION = 1

Status = Literal["pass", "fail", "unverified", "skip", "error"]
_WORST_FIRST: tuple[Status, ...] = ("fail", "error", "unverified", "pass", "skip")


def _strict_json(value: Any) -> Any:
    """JSON has no NaN or infinity, so they are written as the strings that `float` reads back."""
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, list | tuple):
        return [_strict_json(item) for item in value]
    if isinstance(value, dict):
        return {key: _strict_json(item) for key, item in value.items()}
    return value


_AS_STRICT_JSON = PlainSerializer(_strict_json, when_used="json")
_NUMBER_SCHEMA = WithJsonSchema({"anyOf": [{"type": "number"}, {"enum": ["NaN", "Infinity", "-Infinity"]}]})
Number = Annotated[int | float, _AS_STRICT_JSON, _NUMBER_SCHEMA]
JsonValue = Annotated[Any, _AS_STRICT_JSON, WithJsonSchema({})]


class _Record(BaseModel):
    model_config = ConfigDict(extra="ignore", defer_build=True)


class Placement(_Record):
    """Where a rank ran."""

    rank: int
    host: str
    device: str | None = None
    gpu_uuid: str | None = None


class Source(_Record):
    """A line of the user's code."""

    file: str
    line: int
    text: str = Field(default="", description="Empty if the file could not be read.")


class Finding(_Record):
    """One thing that went wrong. A field is null where it is unknown."""

    code: str
    message: str
    severity: Literal["error", "warning"] = Field(
        default="error", description="A warning is a proven fact that many correct scripts choose."
    )
    accepted: bool = Field(default=False, description="The scenario's `accept` says that it is intended.")
    rank: int | None = Field(default=None, description="The culprit, where one can be told.")
    ranks: list[int] | None = Field(default=None, description="Every rank that is involved, unless rank_count is set.")
    rank_count: int | None = Field(
        default=None, description="In a rank's file, how many ranks are involved if there are too many to list."
    )
    host: str | None = Field(
        default=None, description="The culprit's, or that of all ranks involved if they share one."
    )
    device: str | None = Field(default=None, description="The culprit's, as in cuda:3.")
    placements: list[Placement] = Field(default=[], description="Of the culprit, or else of the first ranks involved.")
    step: int | None = Field(default=None, description="Optimizer steps count from 1; 0 is the state before the first.")
    tensor: str | None = None
    location: str | None = Field(default=None, description="file:line")
    source: Source | None = Field(default=None, description="The line that is most likely to need the edit.")
    # The kinds of line in which to look for `source`, where they are not those that the code's entry in codes.yaml
    # names.
    look_at: SkipJsonSchema[tuple[str, ...] | None] = Field(default=None, exclude=True)
    expected: JsonValue = None
    actual: JsonValue = None
    hint: str | None = None
    stack: str | None = Field(default=None, description="The culprit's traceback or stack.")


class ChartSpec(_Record):
    """How `report.html` draws what a check measured."""

    kind: Literal["lines", "limit", "flags", "bars", "sizes", "pairs", "trend"] = Field(
        description="lines: series by step. limit: a series and its limit by step. flags: each rank's true or false "
        "by step. bars: each rank's metrics, or the medians of its series. sizes: bandwidth by message size. "
        "pairs: bandwidth between ranks. trend: every series by time."
    )
    title: str
    unit: str = Field(default="", description="Of the values, after `scale`.")
    labels: dict[str, str] = Field(default={}, description="The series or metrics to draw, and their legend.")
    scale: float = Field(default=1, description="For lines and bars: the values are multiplied by it.")
    worst: Literal["highest", "lowest"] = Field(default="highest", description="What a bar for many ranks shows.")


class Check(_Record):
    """The outcome of one check. Errors come before warnings, and each in causal order."""

    name: str
    status: Status
    reason: str | None = Field(default=None, description="A stable short word that says why it is not a pass.")
    message: str = Field(default="", description="The first line is the result, and any others add detail.")
    findings: list[Finding] = []
    metrics: dict[str, Number] = {}
    series: dict[str, list[JsonValue]] = {}
    chart: ChartSpec | None = None
    rerun: str | None = Field(default=None, description="A command that shows the finding again, or gets further.")
    expected_failure: bool = Field(default=False, description="It failed as the scenario's `expect` asks.")
    accepted: bool = Field(default=False, description="It failed or is unverified only in ways that `accept` names.")

    @property
    def warnings(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "warning"]

    @property
    def effective_status(self) -> Status:
        """What it counts as in its job."""
        return "pass" if self.accepted else self.status


class FileProtection(_Record):
    """How the user's files were kept from their script."""

    protection: str = Field(description="The weakest that was in force: overlay, landlock or none.")
    folders: list[str] = Field(default=[], description="What it covered, which is / for all files.")
    outside_writes: list[str] = Field(default=[], description="The paths below which the script's writes were real.")


class HeldBackTraffic(_Record):
    """What the script meant to send to one host."""

    host: str
    what: str = Field(description="request, connection or wandb run.")
    count: int = Field(description="Over all of the job's runs.")


class ServiceProtection(_Record):
    """How the services that the script talks to were kept from changing."""

    connections_filtered: bool = Field(description="If not, only HTTP requests from Python were held back.")
    held_back: list[HeldBackTraffic] = []


class RankVerdict(_Record):
    """`<job>/rank-N.json`."""

    schema_version: int = SCHEMA_VERSION
    job: str
    rank: int
    world_size: int
    status: Status
    backend: str | None = Field(default=None, description="The backend that this rank was seen to use.")
    environment: dict[str, JsonValue] = {}
    faults: list[dict[str, JsonValue]] = Field(default=[], description="The faults that were injected into this job.")
    files: FileProtection | None = Field(default=None, description="Null where no script of the user's ran.")
    checks: list[Check] = []


class JobResult(_Record):
    """One cell of a scenario's matrix."""

    name: str
    status: Status
    message: str = Field(
        default="", description="What the checks do not say: how `expect` came out, or why nothing ran."
    )
    scenario: str | None = Field(default=None, description="The scenario file; null for `harness check`.")
    world_size: int
    backend: str
    transports: list[str] = Field(
        default=[], description="How NCCL connected the ranks, in its own words: P2P, SHM, NET/IB or NET/Socket."
    )
    seed: int = 0
    determinism: str = "off"
    precision: str | None = None
    strategy: str | None = None
    workload: str = ""
    script: str | None = Field(default=None, description="The user's script, from the folder that the harness ran in.")
    nodes: int = 1
    image: str | None = None
    allow_unverified: bool = False
    strict: bool = Field(default=False, description="Warnings fail.")
    notes: list[str] = Field(default=[], description="How the script was run, where that bears on the verdict.")
    idle: list[str] = Field(default=[], description="The nodes and GPUs that were there, and ran no rank.")
    unused_accepts: list[str] = Field(default=[], description="The entries of `accept` that matched nothing.")
    faults: list[dict[str, JsonValue]] = Field(default=[], description="The faults that were injected.")
    files: FileProtection | None = Field(default=None, description="Null where no script of the user's ran.")
    services: ServiceProtection | None = Field(default=None, description="Null where no script of the user's ran.")
    seconds: float = 0
    running: bool = Field(default=False, description="`harness monitor` wrote this while the job was still running.")
    part_of: str | None = Field(
        default=None, description="Equal in the results of `harness diagnose` from the nodes of one job."
    )
    environment: dict[str, JsonValue] = Field(default={}, description="Rank 0's.")
    checks: list[Check] = []

    def check(self, name: str) -> Check:
        """The check of this name; KeyError if the job has none."""
        return {check.name: check for check in self.checks}[name]


class Summary(_Record):
    """`summary.json`."""

    schema_version: int = SCHEMA_VERSION
    status: Status
    exit_code: int
    message: str = Field(default="", description="Why the run ended early, if it did.")
    harness_version: str = ""
    started: str = Field(default="", description="ISO 8601, UTC.")
    seconds: float = 0
    merged: bool = Field(default=False, description="`harness report` made it from other results.")
    jobs: list[JobResult] = []


def worst(statuses: Iterable[Status]) -> Status:
    """The status of a whole, from those of its parts. No parts is no evidence."""
    return min(statuses, key=_WORST_FIRST.index, default="unverified")


def exit_code(jobs: Iterable[JobResult]) -> int:
    """0, 1, 3 or 4. Signals and usage errors are the caller's to add."""
    statuses: list[Status] = [
        "pass" if job.status == "unverified" and job.allow_unverified else job.status for job in jobs
    ]
    return {"fail": 1, "error": 4, "pass": 0}.get(worst(statuses), 3)
