"""Ranks that hold parts of one layer must be given the same samples."""

from harness import wording
from harness.evidence.run import Run
from harness.evidence.training import ReplicatedInputs, Samples
from harness.results.verdict import Finding


def other_samples_in_group(run: Run) -> list[Finding]:
    """Different inputs alone are no fault: sequence parallelism gives each rank its slice, and declares that."""
    for steps in zip(*(rank.steps for rank in run.ranks), strict=False):
        for group in sorted({group for step in steps for group in step[ReplicatedInputs].digests}):
            ranks = list(map(int, group.split(",")))
            declared = {steps[rank][ReplicatedInputs].digests.get(group) for rank in ranks}
            if len(declared - {None}) > 1 and len({tuple(steps[rank][Samples].rows) for rank in ranks}) > 1:
                finding = Finding(
                    code="other_samples_in_group",
                    message=f"{wording.ranks(ranks)} hold parts of the same layers, but get different samples "
                    f"from step {steps[0].number}",
                    ranks=ranks,
                    step=steps[0].number,
                    hint="Tensor parallelism adds up their outputs as if they came from one batch.\n"
                    "Shard the data by the rank in the mesh's data-parallel dimension, not by the global rank.",
                )
                return [finding]
    return []
