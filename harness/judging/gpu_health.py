"""Turns what NVML says of one GPU into findings."""

from collections.abc import Iterator
from typing import Any, Literal

from harness import wording
from harness.results.verdict import Finding

_RESET = "Drain the host and reset the GPU. If the error comes back, replace the GPU."


def gpu_findings(gpu: dict[str, Any], host: str, rank: int | None) -> Iterator[Finding]:
    def finding(code: str, problem: str, hint: str, severity: Literal["error", "warning"] = "error") -> Finding:
        uuid = gpu.get("uuid")
        return Finding(
            code=code,
            severity=severity,
            message=f"GPU {gpu['index']} of {host}{f' ({uuid})' if uuid else ''} {problem}",
            rank=rank,
            host=host,
            device=f"GPU {gpu['index']}",
            hint=hint,
        )

    if "lost" in gpu:
        yield finding("gpu_lost", f"does not answer: {gpu['lost']}", f"Look for an Xid in `dmesg`. {_RESET}")
    if errors := gpu.get("ecc_errors"):
        yield finding(
            "ecc_errors", f"has had {wording.count(errors, 'uncorrected ECC error')} since its last reset", _RESET
        )
    if gpu.get("unmapped_rows"):
        yield finding("rows_not_remapped", "has bad memory that is not yet remapped or retired", _RESET)
    if gpu.get("needs_recovery"):
        yield finding("needs_recovery", "must be recovered, as its driver says", f"`nvidia-smi -q` shows how. {_RESET}")
    if causes := gpu.get("throttled_by"):
        yield finding(
            "throttled", f"is throttled by {wording.listing(causes)}", "Look at its cooling and its power supply."
        )
    elif gpu.get("is_hot"):
        yield finding("runs_hot", "has lowered its clock to stay cool", "Look at its cooling.", "warning")
