"""Where the forward pass of a copy leaves its rank's."""

from dataclasses import replace

from harness.checks import operators
from harness.checks.parity import trial
from harness.checks.parity.conclusion import Conclusion
from harness.errors import Unverified
from harness.evidence.instruments import TraceOperators


def differing_operator(copies: Conclusion, max_bytes: int | None) -> str | None:
    """A sentence for a hint. Both runs are repeated up to the first step that was not reproduced."""
    steps = (step for step in copies.steps if step.obstacle and step.obstacle.reason == "not_reproduced")
    if (number := next((step.number for step in steps if step.mismatches), None)) is None:
        return None
    recording = copies.trial.recording
    job = replace(recording.job, workload=replace(recording.job.workload, steps=number))
    try:
        again = trial.replay_on_copies(trial.record(job, recording.runs, max_bytes, TraceOperators(step=number)))
    except Unverified:
        return None
    for rank, copy in zip(again.ranks.ranks, again.reference.ranks, strict=True):
        calls, others = (
            [call for call in operators.traced(one, number).calls if not call.in_backward] for one in (rank, copy)
        )
        # What precedes the model is loading, which the replay replaces.
        start = next((index for index, call in enumerate(calls) if call.module), 0)
        loading = {call.location for call in calls[:start]} - {call.location for call in calls[start : start + 1]}
        kept = [call for call in calls if call.module or call.location not in loading]
        if difference := operators.first_difference(kept, others):
            return f"Between rank {rank.rank} and its copy, {difference}."
    return None
