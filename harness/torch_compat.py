"""Every private name of torch that the harness uses. Those of other packages stand where they are patched.

A rank verifies the names that it needs before the script starts, so a torch that renames one gives a clear error of
the harness's own, and never a false verdict. Names are looked up late: importing this module does not import torch.
"""

import functools
import importlib
import sys
from dataclasses import dataclass
from typing import Any

from harness.errors import HarnessError


class MissingName(HarnessError):
    pass


@dataclass(frozen=True)
class Private:
    module: str
    path: str
    set_in: str | None = None  # the method that sets it, where it is an attribute of instances

    @functools.cached_property
    def owner(self) -> Any:
        """The module or class that has it. Raises MissingName."""
        try:
            owner = functools.reduce(getattr, self.path.split(".")[:-1], importlib.import_module(self.module))
            if self.name in _names_in(getattr(owner, self.set_in)) if self.set_in else hasattr(owner, self.name):
                return owner
        except (ImportError, AttributeError):
            pass
        package = sys.modules.get(self.module.partition(".")[0])
        version = getattr(package, "__version__", None)
        whose = f"{package.__name__} {version}" if package and version else "this Python"
        raise MissingName(f"{whose} has no {self.module}.{self.path}, which the harness relies on")

    @functools.cached_property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def value(self) -> Any:
        return getattr(self.owner, self.name)

    @property
    def exists(self) -> bool:
        try:
            return self.owner is not None
        except MissingName:
            return False

    def member(self, name: str) -> "Private":
        return Private(self.module, f"{self.path}.{name}")

    def of(self, instance: object) -> Any:
        return getattr(instance, self.name)

    def set(self, instance: object, value: object) -> None:
        setattr(instance, self.name, value)

    def is_set(self, instance: object) -> bool:
        return bool(getattr(instance, self.name, None))


def verify(*names: Private) -> None:
    """Raises MissingName."""
    for name in names:
        _ = name.owner


def _names_in(function: Any) -> tuple[str, ...]:
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    return (*function.__code__.co_names, *function.__code__.co_consts)


C10D = "torch.distributed.distributed_c10d"
DEVICE_MESH = "torch.distributed.device_mesh"
_BINDINGS = "torch._C._distributed_c10d"
_FLAT = "torch.distributed.fsdp._flat_param"
_LOADER = "torch.utils.data.dataloader"

# Process groups
create_store = Private("torch.distributed.rendezvous", "_create_c10d_store")
default_store = Private(C10D, "_get_default_store")
world = Private(C10D, "_world")
backend_of_group = Private("torch.distributed", "ProcessGroup._get_backend")
sequence_number = Private(_BINDINGS, "Backend._get_sequence_number_for_group")
flight_records = Private(_BINDINGS, "_dump_fr_trace_json")
flight_records_with_stacks = Private(_BINDINGS, "_dump_fr_trace")
flight_recorder_hook = Private(_BINDINGS, "FlightRecorderHook")  # only where each backend has a recorder of its own
nccl_flight_records = Private(_BINDINGS, "_dump_nccl_trace_json")  # only where torch has NCCL
nccl_flight_records_with_stacks = Private(_BINDINGS, "_dump_nccl_trace")
premul_sum = Private("torch.distributed", "_make_nccl_premul_sum")
allgather_base = Private("torch.distributed", "ProcessGroup._allgather_base")
reduce_scatter_base = Private("torch.distributed", "ProcessGroup._reduce_scatter_base")
start_coalescing = Private("torch.distributed", "ProcessGroup._start_coalescing")
end_coalescing = Private("torch.distributed", "ProcessGroup._end_coalescing")
future = Private("torch", "_C.Future")
async_tensor = Private("torch.distributed._functional_collectives", "AsyncCollectiveTensor")

# DistributedDataParallel
broadcast_buffers = Private("torch.distributed", "_broadcast_coalesced")
rebuild_buckets = Private("torch.distributed", "Reducer._rebuild_buckets")
join_config = Private("torch.distributed.algorithms.join", "Joinable._join_config", set_in="__init__")
pass_batch_norm_handle = Private("torch.nn.parallel", "DistributedDataParallel._passing_sync_batchnorm_handle")

# Sharded tensors
local_tensor = Private("torch.distributed.tensor", "DTensor._local_tensor")
local_shape_and_offset = Private("torch.distributed.tensor._utils", "compute_local_shape_and_global_offset")
is_flat_parameter = Private(_FLAT, "FlatParameter._is_flat_param", set_in="__new__")
flattened_marker = Private("torch.distributed.fsdp._common_utils", "FSDP_FLATTENED")
strided_shard = Private("torch.distributed.tensor.placement_types", "_StridedShard")
flat_handle = Private("torch.distributed.fsdp._common_utils", "_FSDPState._handle", set_in="__init__")
flat_local_shard = Private(_FLAT, "FlatParamHandle._local_shard", set_in="init_flat_param_attributes")
offload_flat_parameter = Private(_FLAT, "FlatParamHandle.to_cpu")
FLAT_LAYOUT = (
    *(Private(_FLAT, f"FlatParameter.{name}", set_in="_init_metadata") for name in ("_param_infos", "_shapes")),
    Private(_FLAT, "FlatParamHandle._shard_param_infos", set_in="_init_shard_metadata"),
    *(
        Private(_FLAT, f"FlatParameter.{name}", set_in="_init_metadata")
        for name in ("_params", "_numels_with_padding", "_is_padding_mask")
    ),
)
OF_FLAT_PARAMETERS = (flat_handle, flat_local_shard, *FLAT_LAYOUT)
pipeline_stage = Private("torch.distributed.pipelining.stage", "_PipelineStageBase")

# Modules
compiled_module = Private("torch._dynamo.eval_frame", "OptimizedModule")
fallback_random = Private("torch._inductor.config", "fallback_random")
compiled_call = Private("torch.nn", "Module._compiled_call_impl")
hooks_with_kwargs = Private("torch.nn", "Module._forward_pre_hooks_with_kwargs", set_in="__init__")
checkpoint_wrapper = Private("torch.distributed.algorithms._checkpoint.checkpoint_wrapper", "ActivationWrapper")
batch_norm = Private("torch.nn.modules.batchnorm", "_BatchNorm")
dropout = Private("torch.nn.modules.dropout", "_DropoutNd")
parse_to = Private("torch", "_C._nn._parse_to")
device_context = Private("torch.utils._device", "DeviceContext")
autocast_enabled = Private("torch", "autocast._enabled", set_in="__init__")

# Autograd
graph_task_id = Private("torch", "_C._current_graph_task_id")
run_backward = Private("torch.autograd", "_engine_run_backward")
engine = Private("torch.autograd", "Variable._execution_engine")
input_metadata = Private("torch", "_C._functions.MulBackward0._input_metadata")
saved_self = Private("torch", "_C._functions.MulBackward0._saved_self")
saved_other = Private("torch", "_C._functions.MulBackward0._saved_other")
saved_alpha = Private("torch", "_C._functions.AddBackward0._saved_alpha")
saved_reduction = Private("torch", "_C._functions.NllLossBackward0._saved_reduction")
saved_total_weight = Private("torch", "_C._functions.NllLossBackward0._saved_total_weight")
saved_dim = Private("torch", "_C._functions.MeanBackward1._saved_dim")
raw_saved_other = Private("torch", "_C._functions.MulBackward0._raw_saved_other")
current_node = Private("torch", "_C._current_autograd_node")
next_node_number = Private("torch", "_C._autograd._get_sequence_nr")
node_number = Private("torch", "_C._functions.MulBackward0._sequence_nr")
dispatch_mode = Private("torch.utils._python_dispatch", "TorchDispatchMode")
active_dispatch_mode = Private("torch", "_C._get_dispatch_mode")
dispatch_mode_keys = Private("torch", "_C._TorchDispatchModeKey")
innermost_transform = Private("torch", "_C._functorch.peek_interpreter_stack")
tensor_version = Private("torch", "Tensor._version")

# Schedules
closed_form_rate = Private("torch.optim.lr_scheduler", "StepLR._get_closed_form_lr")
growth_tracker = Private("torch.amp", "GradScaler._growth_tracker", set_in="__init__")  # also a key of its state_dict

# Data loading
loader_iterator = Private(_LOADER, "_BaseDataLoaderIter")
reset_iterator = Private(_LOADER, "_BaseDataLoaderIter._reset")
next_index = Private(_LOADER, "_BaseDataLoaderIter._next_index")
map_fetcher = Private("torch.utils.data._utils.fetch", "_MapDatasetFetcher.fetch")
stream_fetcher = Private("torch.utils.data._utils.fetch", "_IterableDatasetFetcher.fetch")

# Keeping torch.compile out of the monitor's hooks, without importing it
set_frame_strategy = Private("torch", "_C._dynamo.eval_frame.set_code_exec_strategy")
frame_strategy = Private("torch", "_C._dynamo.eval_frame._FrameExecStrategy")
frame_action = Private("torch", "_C._dynamo.eval_frame._FrameAction")

# Matrix products in 8 bits
int_mm = Private("torch", "_int_mm")
scaled_mm = Private("torch", "_scaled_mm")

# The library
cpu_attention = Private("torch", "ops.aten._scaled_dot_product_flash_attention_for_cpu")
cpu_attention_backward = Private("torch", "ops.aten._scaled_dot_product_flash_attention_for_cpu_backward")
compiler_config = Private("torch._inductor.config", "deterministic")  # from torch 2.10
