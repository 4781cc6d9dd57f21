"""What a base's rank stores of a step. Nothing is keyed by a line or a class, since any commit may move those."""

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from harness.evidence.record import Record
from harness.instruments import random_states
from harness.instruments.replay import places
from harness.instruments.replay.recording import States, Stored, Value
from harness.rank import names, tensors
from harness.rank.flat_shards import expand, parameters_of
from harness.rank.hooks.observer import Observer

MOST_CALLS = 256  # in a step; any more are an evaluation that left gradients on
_OUTPUT_SAMPLE = 4096
_KERNEL_FLAGS = ("foreach", "fused", "capturable", "differentiable")  # they choose how, and not what
_PRIME = 1_000_003


class ModelCall(Record):
    arguments: Value
    random: States
    output: Stored | None = None  # a sample of it
    output_shape: list[int] = []


class BaseStep(Record):
    before: dict[str, Stored] = {}
    buffers_before: dict[str, Stored] = {}
    calls: list[ModelCall] = []
    losses: list[Value] = []  # the arguments of each
    unclipped: dict[str, Stored] = {}
    gradients: dict[str, Stored] = {}
    optimizer: str = ""
    is_fused: bool = False
    settings: dict[str, dict[str, list[float]]] = {}  # for each parameter that the optimizer holds
    random_state: int = 0
    after: dict[str, Stored] = {}
    buffers_after: dict[str, Stored] = {}


class ModelTensors:
    """Names the tensors before a forward pass. The observer's own names are known only at the first update."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self.names = names.Names()
        self._parameters: set[str] = set()
        self._buffers: set[str] = set()

    def first_seen_in_step(self, model: nn.Module | None) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Returns the parameters and the buffers that this step has not met yet."""
        optimized = [parameter for optimizer in self._observer.optimizers() for parameter in parameters_of(optimizer)]
        self.names.learn([one for one in optimized if not nn.parameter.is_lazy(one)], [] if model is None else [model])
        parameters = {name: one for name, one in self.names.parameters().items() if name not in self._parameters}
        buffers = {name: one for name, one in self.names.buffers().items() if name not in self._buffers}
        self._parameters.update(parameters)
        self._buffers.update(buffers)
        return parameters, buffers

    def end_step(self) -> None:
        self._parameters.clear()
        self._buffers.clear()

    def named(self, parameters: list[Tensor]) -> dict[str, Tensor]:
        return {self.names[one]: one for one in parameters if one in self.names}

    def settings(self, optimizer: Optimizer) -> dict[str, dict[str, list[float]]]:
        """By parameter, since the groups may have been rearranged. What a scheduler notes in a group is left out."""
        declared = getattr(optimizer, "defaults", None) or optimizer.param_groups[0]
        found: dict[str, dict[str, list[float]]] = {name: {} for name in self.named(parameters_of(optimizer))}
        for group, numbers in zip(optimizer.param_groups, places.settings_of(optimizer), strict=True):
            flags = {key: [float(on)] for key, on in group.items() if isinstance(on, bool) and key not in _KERNEL_FLAGS}
            for name in self.named(expand(group["params"])):
                found[name] = {key: value for key, value in (numbers | flags).items() if key in declared}
        return found


def is_fused(optimizer: Optimizer) -> bool:
    """Whether it may keep its own scalars in float32, and not in Python's floats."""
    return any(group.get("fused") or group.get("capturable") for group in optimizer.param_groups)


def first_output(output: object) -> Tensor | None:
    found = (tensors.dense(leaf) for leaf in tensors.leaves(output) if leaf.dim() and leaf.is_floating_point())
    return next((one for one in found if one.numel()), None)


def sample(tensor: Tensor, most: int = _OUTPUT_SAMPLE) -> Tensor:
    """Elements from all over the tensor, at places that depend only on its size."""
    flat = tensor.reshape(-1)
    return flat if len(flat) <= most else flat[torch.arange(most, device=flat.device) * _PRIME % len(flat)]


def random_state(device: torch.device) -> int:
    """Identifies the state from which dropout draws. On the CPU that is a draw, since its bytes vary by version."""
    generators = random_states.global_ones(device)
    if "cuda" in generators:
        return random_states.digest(generators["cuda"])
    copy = torch.Generator().set_state(generators["torch"].get_state())
    return int(torch.randint(2**31, (), generator=copy, device="cpu"))
