"""The options of `resume`."""

from collections.abc import Sequence

from pydantic import Field

from harness.errors import UsageError
from harness.scenario import fill_placeholders
from harness.scenario.job import Job, Script
from harness.scenario.options import Options, ScriptArguments

_SAVE_STEP = "{save_step}"


class ResumeOptions(Options):
    args: ScriptArguments = Field(
        [], description="Added to the script's arguments. {steps} is the total to reach, and {checkpoint} a fresh path."
    )
    resume_args: ScriptArguments = Field(
        [], description="What makes the script resume. Without args, {checkpoint} is the path that it saved."
    )

    def saves_on_the_way(self) -> bool:
        """Whether the script is told to save at {save_step}. Its total, and so its schedule, then stays the same."""
        return any(_SAVE_STEP in argument for argument in self.args)

    def tells_where_to_stop(self, job: Job) -> bool:
        in_workload = job.names_checks and isinstance(job.workload, Script) and "{steps}" in "".join(job.workload.args)
        return bool(self.args) or in_workload

    def problem(self, job: Job) -> str | None:
        if not isinstance(job.workload, Script):
            return "it restarts a script from its own checkpoint; set workload.script"
        if self.args and job.workload.steps < 2:
            return "it needs at least 2 steps; raise workload.steps"
        has_steps = any("{steps}" in argument for argument in (*job.workload.args, *self.args))
        if self.args and not (self.saves_on_the_way() or has_steps):
            example = '[--steps, "{steps}", --checkpoint, "{checkpoint}"]'
            return f"args must tell the script where to stop, as in {example}; without args, the harness finds a save"
        try:
            fill_placeholders(
                with_save_step([*self.args, *self.resume_args], job.workload.steps),
                seed=job.seed,
                world_size=job.world_size,
                data_parallel_size=job.data_parallel_size,
                global_batch=job.workload.global_batch,
                steps=job.workload.steps,
            )
        except UsageError as error:
            return str(error)
        return None


def with_save_step(args: Sequence[str], steps: int) -> list[str]:
    return [argument.replace(_SAVE_STEP, str(steps // 2)) for argument in args]
