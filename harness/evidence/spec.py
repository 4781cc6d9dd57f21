"""What the ranks of one run are asked to do. Checks that ask for equal specs share one run."""

from typing import Any, Literal

from pydantic import Field

from harness.evidence.record import Record

NODE_FAULTS = ("stop_node", "partition")


class Determinism(Record):
    mode: Literal["strict", "warn", "off", "fast"] = "strict"
    cublas_workspace: str = ":4096:8"
    launch_blocking: bool = False


class Fault(Record):
    """Injected at optimizer step `step`: into `rank`, or for NODE_FAULTS into `node`."""

    kind: Literal["kill", "hang", "slow", "bitflip", "nan", "stop_node", "partition"]
    rank: int | None = None
    node: int | None = None
    step: int = 1
    seconds: float = 0.25  # what `slow` adds to each step from `step` on


class Probe(Record):
    """Calls `function(context, options)` on every rank, inside a process group, and keeps what it yields."""

    kind: Literal["probe"] = "probe"
    function: str  # module:name
    options: dict[str, Any] = {}


class Anchoring(Record):
    """How a run takes part in `parity`. Dropout is off in all of them."""

    role: Literal["store", "follow", "watch"]  # follow: compare with what was stored, and then take its place
    folder: str = "anchors"  # in the job's scratch space
    store_weights: bool = False
    autocast: bool = True
    batch_factor: int = 1  # a loader's batch is this many of the script's batches...
    repeat_batch: bool = False  # ...or its one batch this many times
    perturbation: float = 0  # rounding units by which the weights are changed while gradients are computed
    perturbation_seed: int = 0


class Training(Record):
    """Runs a script or module under the observer."""

    kind: Literal["training"] = "training"
    script: str | None = None
    module: str | None = None
    args: list[str] = []  # `{checkpoint}` stands for a path in the view's scratch space
    steps: int  # park after this many
    users: bool = True  # the user's own code: it gets a view of the folder and mixed hash seeds
    preseed: bool = False
    model_group_size: int = 1  # this many ranks in a row share their samples
    view: str | None = None  # runs that name the same view see each other's files
    swap_hash_seeds: bool = False
    map_cuda: bool = False
    faults: list[Fault] = []
    anchoring: Anchoring | None = None
    record_state: bool = False  # digests of the optimizer and of random generators, before each step
    trace_nonfinite: bool = False  # look at gradients before they are reduced
    count_flops: bool = False
    sketch_shares: bool = False  # hash the whole dataset, which takes seconds if it is large


class RunSpec(Record):
    name: str  # names the logs, and tells a second run from the first
    world_size: int
    program: Probe | Training = Field(discriminator="kind")
    vital: bool = True  # a crash or hang in it fails `liveness`; otherwise the check that asked decides


class Setting(Record):
    """What all runs of a job have in common."""

    backend: Literal["gloo", "nccl"]
    device: Literal["cpu", "cuda"]
    seed: int
    determinism: Determinism
    timeout: float
    folder: str
    cwd: str = "/"  # the user's; locations below it are written relative to it
    env: dict[str, str] = {}
    nodes: int = 1
    start: Literal["auto", "fork", "spawn"] = "auto"
