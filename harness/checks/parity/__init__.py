"""`parity`: N ranks compute what one process computes on the same global batch.

One process stores its gradients. The ranks compare theirs with them at each step and then take them over, so that
rounding cannot compound and the updated weights must be the reference's.
"""

import statistics
from typing import Any

from harness import wording
from harness.checks.base import Definition, Judgement, Runs, failed, passed, skipped, unverified
from harness.checks.parity import findings, limits
from harness.checks.parity.measure import Measured, measure, spread_obstacles
from harness.checks.parity.trial import Trial, prepare
from harness.checks.training import main_spec, observe, require_training
from harness.scenario.job import Job
from harness.scenario.options import Options


class ParityOptions(Options):
    pass


def judge(job: Job, options: ParityOptions, runs: Runs) -> Judgement:
    if job.world_size == 1:
        return skipped("one_rank", "one rank is its own reference")
    main = observe(runs, main_spec(job, runs.setting))
    require_training(main)
    trial = prepare(job, runs, main)
    steps = measure(trial)
    base = limits.base_limit(trial)
    spread_obstacles(steps, base.value)
    limits.set_limits(trial, steps, base)
    judged = [step for step in steps if not step.obstacle or step.error <= step.limit]
    details: dict[str, Any] = {
        "metrics": {"steps": len(judged), "limit": base.value, "max_error": max((s.error for s in judged), default=0)},
        "series": {"error": [step.error for step in steps], "limit": [step.limit for step in steps]},
    }
    for step in steps:
        if not step.obstacle and (finding := findings.of_gradients(trial, step, base)):
            return findings.summed_loss(trial, step) or failed([finding], **details)
        if finding := findings.of_update(trial, step):
            return failed([finding], **details)
    blocked = [step for step in steps if step.blocked and not step.padded]
    if obstacle := blocked[0].blocked if blocked else trial.unfinished() or limits.too_coarse(trial, steps, base):
        return unverified(obstacle.reason, obstacle.message, obstacle.hint, **details)
    if not any(step.reference_norm > 0 for step in judged):
        return unverified("no_gradients", "no step could be compared with a gradient other than zero", **details)
    return passed(_coverage(trial, steps, judged, base), **details)


def _coverage(trial: Trial, steps: list[Measured], judged: list[Measured], base: limits.Limit) -> str:
    excused = [step.number for step in judged if step.error > base.value]
    typical = max((step.error for step in judged if step.number not in excused), default=None)
    error = f"{typical:.1e}" if typical is not None else f"{statistics.median(step.error for step in judged):.1e}"
    tiny = set.intersection(*(set(step.too_small) for step in judged))
    if len(trial.reference.ranks[0].steps) != len(trial.anchored.ranks[0].steps) or len(steps) < trial.main_steps:
        short = f"one process takes only {wording.count(len(steps), 'step')}"
    else:
        short = ""
    padded = [step.number for step in steps if step.padded and step.blocked]
    parts = [
        f"{trial.job.world_size} ranks match one process over {wording.count(len(judged), 'step')}: "
        f"{'gradient' if trial.job.is_script else 'loss and gradient'} error {error}, "
        f"limit {base.value:.0e} for {base.source}",
        "the same weights" if not any(step.rates_differ for step in steps) else "",
        f"{wording.numbered('step', excused)} within the model's own rounding noise" if excused else "",
        f"{wording.numbered('step', padded)} left out for the sampler's padding" if padded else "",
        f"{wording.listing(sorted(tiny))} too small to judge" if tiny else "",
        short,
        *trial.changes(),
        "the learning rate grows with the world size, so only gradients were judged"
        if any(step.rates_differ for step in steps)
        else "",
    ]
    return "; ".join(filter(None, parts))


CHECK = Definition("parity", ParityOptions, judge)
