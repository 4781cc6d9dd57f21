"""The shapes and dtypes that ranks passed to a collective which could not match."""

from harness import wording
from harness.checks.base import Runs
from harness.checks.short_run import try_run
from harness.checks.training import group_ranks_by
from harness.evidence.instruments import RecordCollectives, RecordForReplay
from harness.evidence.run import Run
from harness.evidence.spec import Training
from harness.results.verdict import Finding


def with_shapes(runs: Runs, run: Run, finding: Finding) -> Finding:
    """A rank that the backend aborts cannot tell, so the run is repeated with each call reported beforehand."""
    program = run.spec.program
    if finding.code not in ("collective_mismatch", "deadlock") or not isinstance(program, Training):
        return finding
    if run.outcome == "deadlocked" or not finding.location:
        return finding
    kept = {name: one for name, one in program.instruments.items() if not isinstance(one, RecordForReplay)}
    program = program.model_copy(update={"instruments": kept}).with_instruments(RecordCollectives())
    spec = run.spec.model_copy(update={"name": "collectives", "program": program, "counts_for_liveness": False})
    if (again := try_run(runs, spec)) is None:
        return finding
    there = [[call for call in rank.collective_calls if call.location == finding.location] for rank in again.ranks]
    for calls in zip(*there, strict=False):
        groups = group_ranks_by(enumerate(call.tensors for call in calls))
        if len(groups) > 1 and len({call.name for call in calls}) == 1:
            passed = [f"{wording.ranks(group)} passed {calls[group[0]].tensors}" for group in groups[:3]]
            hint = (
                f"The tensors differ: {wording.listing(passed)}.\n"
                "Pad them to one shape and cast them to one dtype first, or use all_gather_object."
            )
            return finding.model_copy(update={"hint": hint})
    return finding
