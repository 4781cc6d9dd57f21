"""The CPU and gloo stand in for CUDA and NCCL."""

from harness.evidence.instruments import Intervention, Recorder
from harness.evidence.record import Kind


class RecordCudaAmp(Recorder):
    listener = "mixed_precision:CudaAmpRecorder"


class CudaOnCpu(Intervention):
    listener = "in_rank:CudaMapper"

    gpus: int | None = None  # that the script is told of; by default, one for each rank of its node


class CudaMapped(Kind):
    was_asked: bool = False  # whether there are GPUs, or how many
    was_used: bool = False  # as a device or a backend
    mixed_precision: bool = False
    left_uncompiled: bool = False  # the script called torch.compile


class CudaAmp(Kind):
    was_switched_off: bool = False  # the script asked for CUDA's autocast or GradScaler, and there is no GPU
