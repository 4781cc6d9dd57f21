"""Finds a rank that holds the others up. Waiting makes all step times equal, so only compute time can tell."""

import statistics
from dataclasses import dataclass, replace
from itertools import groupby

from harness.checks.base import Runs
from harness.checks.timing import compute_seconds, duration
from harness.checks.training import training
from harness.evidence.instruments import InjectFaults, RecordTiming
from harness.evidence.run import Run
from harness.evidence.spec import RunSpec
from harness.results.verdict import Finding
from harness.scenario.job import Job

_BEYOND_CHANCE = 3  # a spell of this many times the rule's steps needs no second run
_WORTH_A_MENTION = 1.5
_HINT = (
    "Look for work that only this rank does (logging, checkpoints, larger samples), then at its disk and device.\n"
    "If it is meant to be slower, raise the throughput check's straggler_ratio."
)


@dataclass(frozen=True)
class Rule:
    ratio: float
    seconds: float
    steps: int

    def is_slow(self, own: float, usual: float) -> bool:
        return own > max(usual * self.ratio, usual + self.seconds)


@dataclass(frozen=True)
class Spell:
    """Steps in a row in which one rank was slow."""

    rank: int
    first: int
    last: int
    length: int  # without the earlier steps that `first` may reach back to
    own: float
    usual: float
    to_the_end: bool

    @property
    def steps(self) -> str:
        return f"step {self.first}" if self.first == self.last else f"steps {self.first} to {self.last}"


def examine(job: Job, runs: Runs, run: Run, rule: Rule) -> tuple[list[Finding], str]:
    """The stragglers, and else a remark on a suspect that was not one."""
    suspects = [spell for spell in spells(run, rule) if spell.length >= rule.steps or spell.to_the_end]
    if not suspects:
        return [], ""
    if any(spell.length >= _BEYOND_CHANCE * rule.steps for spell in suspects):
        guilty = {spell.rank for spell in suspects if spell.length >= _BEYOND_CHANCE * rule.steps}
    else:
        guilty = _slow_again(job, runs, rule)
    earliest: dict[int, Spell] = {}
    for spell in sorted(suspects, key=lambda spell: (spell.first, -spell.own)):
        if spell.rank in guilty:
            earliest.setdefault(spell.rank, spell)
    remark = f"rank {suspects[0].rank} was slow at {suspects[0].steps}, which a second run did not confirm"
    return list(map(_finding, earliest.values())), remark


def spells(run: Run, rule: Rule) -> list[Spell]:
    times = [list(map(compute_seconds, rank.steps)) for rank in run.ranks]
    usual = [
        statistics.median_low(own[index] for own in times if index < len(own)) for index in range(max(map(len, times)))
    ]
    found = []
    for rank, own in enumerate(times):
        for is_slow, group in groupby(enumerate(map(rule.is_slow, own, usual)), key=lambda pair: pair[1]):
            if is_slow:
                found.append(_spell(rank, [index for index, _ in group], own, usual))
    return found


def mention(compute_times: list[float]) -> str:
    """Names the slowest rank if it stands out, although it broke no rule."""
    usual, most = statistics.median_low(compute_times), max(compute_times)
    if most <= _WORTH_A_MENTION * usual:
        return ""
    return f"rank {compute_times.index(most)} is the slowest, computing {duration(most)} against {duration(usual)}"


def _spell(rank: int, indices: list[int], own: list[float], usual: list[float]) -> Spell:
    slow, normal = (statistics.median(times[index] for index in indices) for times in (own, usual))
    start = indices[0]
    # Warm-up steps are long on every rank, so the same delay may not have reached the ratio there.
    while start and own[start - 1] - usual[start - 1] > (slow - normal) / 2:
        start -= 1
    return Spell(rank, start + 1, indices[-1] + 1, len(indices), slow, normal, indices[-1] == len(own) - 1)


def _slow_again(job: Job, runs: Runs, rule: Rule) -> set[int]:
    """A short spell may be a busy machine, or a checkpoint at the last step. A second, longer run tells."""
    longer = replace(job.workload, steps=job.workload.steps + rule.steps)
    faults = InjectFaults(faults=[fault for fault in job.faults if fault.kind == "slow"])
    program = training(job, runs.setting, longer).with_instruments(RecordTiming(), faults)
    run = runs.get(RunSpec(name="straggler", world_size=job.world_size, program=program, counts_for_liveness=False))
    # A script that ends by itself cannot be made to go on, so there two steps have to do.
    return {spell.rank for spell in spells(run, rule) if spell.length >= rule.steps or _last_two(spell, longer.steps)}


def _last_two(spell: Spell, limit: int) -> bool:
    return spell.to_the_end and spell.last < limit and spell.length >= 2


def _finding(spell: Spell) -> Finding:
    return Finding(
        code="straggler",
        message=f"rank {spell.rank} holds the others up in {spell.steps}: it computes for "
        f"{duration(spell.own)} a step, and they for {duration(spell.usual)}",
        rank=spell.rank,
        ranks=[spell.rank],
        step=spell.first,
        expected=spell.usual,
        actual=spell.own,
        hint=_HINT,
    )
