"""What the ranks of one run are asked to do. Checks that ask for equal specs share one run."""

from typing import Any, Literal

from pydantic import Field

from harness.evidence.faults import Fault
from harness.evidence.instruments import Instrument, Recorder, UsesScratch
from harness.evidence.record import ByKind, K, Record, by_kind


class DeterminismSpec(Record):
    mode: Literal["strict", "warn", "off", "fast"] = "strict"
    cublas_workspace: str = ":4096:8"
    launch_blocking: bool = False


class Probe(Record):
    """Calls `function(context, options)` on every rank, inside a process group, and keeps what it yields."""

    kind: Literal["probe"] = "probe"
    function: str  # module:name
    options: dict[str, Any] = {}
    any_algorithm: bool = False  # its sums are exact in any order, so NCCL may also use NVLS


class Spawning(Record):
    """Of a script that starts its own ranks."""

    target: str | None = None  # the function that they run, once it is known; other processes are its helpers
    ranks: int | None = None  # how many it starts, where it has said so
    helpers: list[str] = []  # functions whose processes ended without joining a group
    may_be_helper: bool = False  # all that is known is that it started a process of its own


class Training(Record):
    """Runs a script or module under the observer."""

    kind: Literal["training"] = "training"
    script: str | None = None
    module: str | None = None
    args: list[str] = []  # `{checkpoint}` stands for a path in the view's scratch space
    steps: int  # the harness stops the ranks after this many
    is_user_script: bool = True  # it gets a view of the folder and mixed hash seeds
    preseed: bool = False
    model_group_size: int = 1  # this many ranks in a row share their samples
    alone_of: int | None = None  # it runs as one process, though its config files may ask for this many ranks
    view: str | None = None  # runs that name the same view see each other's files
    swap_hash_seeds: bool = False
    spawning: Spawning | None = None  # it is then started once, without torchrun's variables
    starts_helpers: bool = False  # the processes that it starts are known to be no ranks
    shareable_imports: int | None = None  # the fork servers may run at most this many of its first imports
    written_paths: list[str] = []  # where an earlier try wrote, and had no overlay
    without_overlay: bool = False
    is_sealed: bool = False  # nothing is allowed out, since the script is made to save or end before its time
    instruments: ByKind = {}

    @property
    def is_timed(self) -> bool:
        return any(one.needs_idle_machine for one in self.instruments.values() if isinstance(one, Instrument))

    def with_instruments(self, *instruments: Instrument) -> "Training":
        return self.model_copy(update={"instruments": self.instruments | by_kind(*instruments)})

    def instrument(self, kind: type[K]) -> K | None:
        return next((one for one in self.instruments.values() if isinstance(one, kind)), None)

    def without_recordings(self) -> "Training":
        """For a repeat of a run, which must not overwrite what the first one left in scratch space."""
        kept = (
            one for one in self.instruments.values() if not (isinstance(one, Recorder) and isinstance(one, UsesScratch))
        )
        return self.model_copy(update={"instruments": by_kind(*kept)})


class RunSpec(Record):
    name: str  # names the logs, and tells a second run from the first
    world_size: int
    program: Probe | Training = Field(discriminator="kind")
    counts_for_liveness: bool = True  # otherwise the check that asked decides what a crash or hang means
    copies: bool = False  # each process runs the program alone, as rank 0 of a world of one

    @property
    def recorders(self) -> list[Recorder]:
        instruments = self.program.instruments.values() if isinstance(self.program, Training) else ()
        return [instrument for instrument in instruments if isinstance(instrument, Recorder)]

    @property
    def recording_folders(self) -> list[str]:
        return [recorder.folder for recorder in self.recorders if isinstance(recorder, UsesScratch)]

    @property
    def spawning(self) -> Spawning | None:
        return self.program.spawning if isinstance(self.program, Training) else None

    @property
    def has_parent(self) -> bool:
        """A process of the script's own starts the ranks. A single one runs in the script's first process."""
        return self.spawning is not None and self.world_size > 1 and not self.copies

    def has(self, kind: type[Instrument]) -> bool:
        return isinstance(self.program, Training) and kind.filed_as() in self.program.instruments


class JobEnv(Record):
    """What all runs of a job have in common."""

    backend: Literal["gloo", "nccl"]
    device: Literal["cpu", "cuda"]
    seed: int
    determinism: DeterminismSpec
    timeout: float
    folder: str
    cwd: str = "/"  # the user's; locations below it are written relative to it
    env: dict[str, str] = {}
    nodes: int = 1
    start: Literal["auto", "fork", "spawn"] = "auto"
    shared_gpus: int | None = None  # a node's GPUs, where they are fewer than its ranks
    hardware_faults: list[Fault] = []
    allow_write: list[str] = []  # absolute
    allow_host: list[str] = []
