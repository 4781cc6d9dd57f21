"""Gives a check every run that it can judge, and makes one judgement of what it says about them."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

from harness import wording
from harness.errors import Unverified
from harness.evidence.record import NotRecorded
from harness.judging import reruns, short_run, thorough, whole_run
from harness.judging.base import Definition, Judgement, Runs, require_complete, unverified_from
from harness.judging.variants import Variant
from harness.results.verdict import Finding
from harness.scenario.job import Job


def judge(check: Definition[Any], job: Job, runs: Runs) -> Judgement:
    stages = Stages(check, job, runs)
    return stages.of_main_run() or stages.of_all_runs()


class Stages:
    """Judges a check's runs up to the first failure that the user has not accepted.

    It goes on after an accepted failure, which must not hide what comes after it.
    """

    def __init__(self, check: Definition[Any], job: Job, runs: Runs) -> None:
        self._name, self._job, self._found = check.name, job, list[Judgement]()
        self._main, self._others = _of_one_run(check, job, runs), _of_other_runs(check, job, runs)

    def of_main_run(self) -> Judgement | None:
        """Returns the final judgement if the main run decides it, which only a failure does."""
        return _merged(self._name, self._job, self._found) if self._fails_in(self._main) else None

    def of_all_runs(self) -> Judgement:
        self._fails_in(chain(self._main, self._others))
        return _merged(self._name, self._job, self._found)

    def _fails_in(self, judgements: Iterator[Judgement]) -> bool:
        for judgement in judgements:
            self._found.append(judgement)
            if judgement.status == "fail" and not is_accepted(self._name, self._job, judgement):
                return True
        return False


def _of_other_runs(check: Definition[Any], job: Job, runs: Runs) -> Iterator[Judgement]:
    try:
        # The whole run cannot stand in for the short epochs: its second epoch is the loop's last, and may be cut short.
        if "short epochs" in check.also_judges and (short := short_run.choose(job, runs)):
            yield from _of_variant(check, job, runs, short.plan)
        if "whole run" in check.also_judges and (whole := whole_run.choose(job, runs)) and whole.is_judged:
            yield from _of_variant(check, job, runs, whole.plan)
        for variant in thorough.variants(job, runs) if "short epochs" in check.also_judges else ():
            # A replay is given the ranks' batches, so it cannot also skip through its own.
            if not (variant.interventions and check.repeats_runs):
                yield from _of_variant(check, job, runs, variant)
        if "second run" in check.also_judges and (second := reruns.if_it_differs(job, runs)):
            yield from (_with_prefix(one, "in a second run, ") for one in _of_one_run(check, job, second))
    except Unverified as error:
        yield unverified_from(error)


def _of_variant(check: Definition[Any], job: Job, runs: Runs, variant: Variant) -> Iterator[Judgement]:
    varied = variant.runs(job, runs)
    for judgement in _of_one_run(check, varied.job, varied):
        yield _with_prefix(judgement, variant.prefix)
    require_complete(runs.get(varied.main))


def _of_one_run(check: Definition[Any], job: Job, runs: Runs) -> Iterator[Judgement]:
    try:
        result = check.judge(job, job.checks[check.name], runs)
        yield result if isinstance(result, Judgement) else (yield from result)
    except NotRecorded:
        raise  # the runner can tell why
    except Unverified as error:
        yield unverified_from(error)


def _with_prefix(judgement: Judgement, prefix: str) -> Judgement:
    """Returns the judgement with its messages saying which run they are about, since that is not the main run."""
    findings = [finding.model_copy(update={"message": prefix + finding.message}) for finding in judgement.findings]
    if judgement.status == "pass":
        headline = judgement.message.partition("\n")[0]
        return replace(judgement, findings=findings, summary=wording.sentence(prefix + headline))
    is_about_run = judgement.status == "fail" or not (
        judgement.had_nothing_to_judge or judgement.reason == "run_incomplete"
    )
    return replace(judgement, findings=findings, message=prefix + judgement.message) if is_about_run else judgement


def is_accepted(name: str, job: Job, judgement: Judgement) -> bool:
    if judgement.status == "unverified":
        return (name, judgement.reason) in job.accept
    return all((name, finding.code) in job.accept for finding in judgement.findings if finding.severity == "error")


def _merged(name: str, job: Job, found: list[Judgement]) -> Judgement:
    """Returns the worst judgement, with the findings of the others added.

    A failure or an unverified result that is not accepted comes first, and a run with nothing to judge comes last. For
    example, `evaluation` passes if the main run reached no evaluation and the short epochs passed.
    """

    def rank(judgement: Judgement) -> tuple[bool, bool, int]:
        counts = judgement.status in ("fail", "unverified") and not is_accepted(name, job, judgement)
        return (
            judgement.had_nothing_to_judge,
            not counts,
            ("fail", "unverified", "pass", "skip").index(judgement.status),
        )

    # If no run gave the check anything to judge, the last one got the furthest, so its message is the most useful.
    worst, *others = sorted(found[::-1] if all(one.had_nothing_to_judge for one in found) else found, key=rank)
    findings: list[Finding] = list(worst.findings)
    for other in others:
        if other.status != "unverified" or is_accepted(name, job, other):
            known = {finding.code for finding in findings}
            findings += [finding for finding in other.findings if finding.code not in known]
    summaries = [one.summary for one in (worst, *others) if one.summary] if worst.status == "pass" else []
    return replace(worst, findings=findings, message="\n".join([worst.message, *summaries]))
