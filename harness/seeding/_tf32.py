"""TF32 switches, kept consistent across torch's two APIs.

torch stores the old flags (`allow_tf32`) and the new ones (`fp32_precision`) apart, and reading an old one raises
once they disagree. The old setters write both and the new getters never raise, so: write old, read new.
"""

import os
from dataclasses import dataclass
from typing import Any

import torch

_backends: Any = torch.backends  # the new API has no type annotations

# Parents come first: a switch that is "none" reads as its parent.
_SWITCHES = {
    "all": _backends,
    "cuda": _backends.cudnn,
    "cuda_matmul": _backends.cuda.matmul,
    "cudnn_conv": _backends.cudnn.conv,
    "cudnn_rnn": _backends.cudnn.rnn,
    "cpu_matmul": _backends.mkldnn.matmul,
}


def precision(switch: str) -> str:
    return str(_SWITCHES[switch].fp32_precision)


def is_on(switch: str) -> bool:
    return precision(switch) == "tf32"


@dataclass(frozen=True)
class Tf32State:
    """Both APIs' switches."""

    old_matmul: str
    old_cudnn: bool
    precisions: dict[str, str]

    @classmethod
    def read(cls) -> "Tf32State":
        return cls(_old_matmul(), _old_cudnn(), {switch: precision(switch) for switch in _SWITCHES})

    def write(self) -> None:
        # Only what differs is written: cuDNN's untouched switches follow the global one, and written ones do not.
        if _old_matmul() != self.old_matmul:
            torch.set_float32_matmul_precision(self.old_matmul)
        if _old_cudnn() != self.old_cudnn:
            _backends.cudnn.allow_tf32 = self.old_cudnn
        for switch, wanted in self.precisions.items():
            for value in ("none", wanted):  # inherit where that gives the same
                if precision(switch) != wanted:
                    _SWITCHES[switch].fp32_precision = value


def switch_off() -> None:
    _write(matmul=False, cudnn=False)


def switch_on() -> None:
    _write(matmul=True, cudnn=True)


def reset() -> None:
    """Go back to torch's defaults, which NVIDIA's images change through a variable."""
    _write(matmul=os.environ.get("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE") == "1", cudnn=True)


def _write(*, matmul: bool, cudnn: bool) -> None:
    precisions = dict.fromkeys(_SWITCHES, "none")
    if matmul:
        precisions.update(cuda_matmul="tf32")
    if cudnn:
        precisions.update(cudnn_conv="tf32", cudnn_rnn="tf32")
    Tf32State("high" if matmul else "highest", cudnn, precisions).write()


def _old_matmul() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # it disagrees with the new CPU switch, or the new CUDA one
        pass
    try:
        allowed = _backends.cuda.matmul.allow_tf32
    except RuntimeError:
        allowed = not is_on("cuda_matmul")
    return "high" if allowed else "highest"


def _old_cudnn() -> bool:
    try:
        return bool(_backends.cudnn.allow_tf32)
    except RuntimeError:  # it disagrees with the new switches
        return not (is_on("cudnn_conv") and is_on("cudnn_rnn"))
