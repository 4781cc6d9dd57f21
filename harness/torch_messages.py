"""The words of torch's errors, where nothing else tells them apart. No other text decides a verdict.

Each entry is an exact part of a message. A test looks for it in the installed torch, so a reworded one is noticed.
"""


class Messages:
    def __init__(
        self,
        *in_every_build: str,
        in_cuda_builds: tuple[str, ...] = (),
        in_2_13: tuple[str, ...] = (),
        assembled: tuple[str, ...] = (),
    ) -> None:
        """`assembled` holds what torch puts together when it raises, or passes on from Python, libc or CUDA.

        `in_2_13` holds what torch 2.13 and later say, and older versions may not.
        """
        self.in_every_build, self.in_cuda_builds, self.in_2_13 = in_every_build, in_cuda_builds, in_2_13
        self._all = (*in_every_build, *in_cuda_builds, *in_2_13, *assembled)

    def occur_in(self, text: str) -> bool:
        return any(message in text for message in self._all)


NO_CUDA = Messages(
    "Torch not compiled with CUDA enabled",
    "Tried to instantiate dummy base class",
    "Distributed package doesn't have NCCL built in",
    "Cannot access accelerator device when none is available",
    "without ATen_cuda library",
    "PyTorch is not linked with support for ",
    "Attempting to deserialize object on a ",
    in_cuda_builds=(
        "No CUDA GPUs are available",
        "Found no NVIDIA driver",
        "ProcessGroupNCCL is only supported with GPUs",
    ),
    assembled=(
        "with arguments from the 'CUDA' backend",
        "has no attribute '_cuda_",
        "CUDA driver version is insufficient",
        "no CUDA-capable device is detected",
    ),
)
# Something refuses the CPU, though the script has been told of a GPU.
REFUSES_CPU = Messages(
    "FSDP needs a non-CPU accelerator device",
    "CUDA_HOME environment variable is not set",
    "could not create a primitive",
    in_2_13=("FlexAttention does not support backward on CPU",),
    assembled=(
        "with arguments from the 'CPU' backend",
        "is_cuda() to be true",
        *(f"not implemented for '{dtype}" for dtype in ("Half", "BFloat16", "Float8")),
    ),
)
MIXED_DTYPES = Messages(
    "same dtype",
    "same scalar type",
    "expected scalar type ",
    "Expected object of scalar type ",
    "Found dtype ",
    "to have dtype ",
    ") and weight type (",
    ") and bias type (",
    "mixed dtype (CPU)",
    "source and destination dtypes match",
)
NOT_IN_GLOO = Messages(
    "Cannot use ReduceOp",
    "Invalid scalar type",
    "No backend type associated with device type",
    "ProcessGroupGloo::allreduce: unsupported layout",
    "unsupported reduction operation",
    assembled=("gloo does not support", "Gloo does not support", "unsupported device type", " in Gloo process group"),
)
OUT_OF_MEMORY = Messages(assembled=("out of memory",))
SHARING_A_GPU = Messages(
    in_cuda_builds=("No CUDA GPUs are available", "Duplicate GPU detected"),
    assembled=(
        *("out of memory", "invalid device ordinal", "Invalid device id", "busy or unavailable"),
        "no kernel image is available",
    ),
)
# While gloo stands in for NCCL on GPUs, something has got past the stand-in.
BYPASSES_STAND_IN = Messages(in_cuda_builds=("NCCL error",), assembled=("Bad address", "ProcessGroupNCCL"))
BACKEND_TIMED_OUT = Messages("Timed out waiting ", "Timed out after ")
LOST_PEER = Messages(
    "Connection closed by peer",
    "Read error ",
    "Socket closed ",
    "Socket unexpectedly closed ",
    "Timed out waiting ",
    "Application timeout caused pair closure",
    in_cuda_builds=("communicator was aborted", "ncclRemoteError"),
    assembled=("Connection reset by peer", "Broken pipe", "remote process exited"),
)
CALLS_DO_NOT_MATCH = Messages(
    in_cuda_builds=("Watchdog caught collective operation timeout",), assembled=("gloo::EnforceNotMet",)
)
NO_KERNEL = Messages("not implemented for", "No available kernel", assembled=("CUBLAS_STATUS_NOT_SUPPORTED",))
NONDETERMINISTIC = " does not have a deterministic implementation"
WEIGHTS_ONLY = "Weights only load failed"
