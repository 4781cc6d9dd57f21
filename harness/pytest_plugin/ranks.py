"""Runs a marked test on its ranks, and turns their evidence into its outcome."""

import os
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

import pytest

from harness import wording
from harness.checks.liveness.blame import explain
from harness.errors import HarnessError, Unverified
from harness.evidence.run import RankEvidence, Run
from harness.evidence.spec import Probe, RunSpec
from harness.launch.supervisor import Supervisor
from harness.pytest_plugin import marking
from harness.pytest_plugin.parcel import pack
from harness.pytest_plugin.session import shared
from harness.report.text import printable, without_workflow_commands
from harness.results.verdict import Finding
from harness.runner import setting
from harness.scenario.job import Job

_IN_RANK = "harness.pytest_plugin.in_rank"
_RUN = "test"
_OWN_FRAME = re.compile(r'^  File ".*in_rank\.py", .*\n(    .*\n)*', re.MULTILINE)


def warm_up(config: pytest.Config) -> None:
    """Starts the node process of a mark without `env`, and does not wait for it."""
    job = _preloading(marking.job_of(1, {}), config)
    with suppress(HarnessError), shared(config).launcher.fleet(job) as fleet:  # a test will say what is wrong
        shared(config).launcher.warm(_spec(job, ""), setting.resolve(job, fleet))


def call(item: pytest.Function) -> None:
    job = _preloading(item.stash[marking.JOB], item.config)
    try:
        run = _run(item, job)
    except Unverified as obstacle:
        if job.allow_unverified:
            pytest.skip(f"unverified: {obstacle.message}")
        hint = "With allow_unverified=True in the mark, the test is skipped instead."
        _fail(f"unverified: {obstacle.message} [{obstacle.reason}]\n{hint}")
    except (HarnessError, OSError) as error:
        _fail(f"the harness could not run the ranks: {error}")
    _judge(run)


def _preloading(job: Job, config: pytest.Config) -> Job:
    modules = [job.env.get("HARNESS_PRELOAD") or os.getenv("HARNESS_PRELOAD"), _IN_RANK]
    env = {**job.env, "HARNESS_PRELOAD": ",".join(filter(None, modules))}
    return replace(job, env=env, folder=config.invocation_params.dir)  # both choose the node process


def _spec(job: Job, parcel: str) -> RunSpec:
    probe = Probe(function=f"{_IN_RANK}:call_test", options={"parcel": parcel})
    return RunSpec(name=_RUN, world_size=job.world_size, program=probe)


def _run(item: pytest.Function, job: Job) -> Run:
    session = shared(item.config)
    spec = _spec(job, pack(item, *marking.arguments(item), session.environment).packed())
    output: dict[int, bytearray] = defaultdict(bytearray)
    try:
        with session.launcher.fleet(job) as fleet:
            resolved = setting.resolve(job, fleet)
            run = Supervisor(fleet, spec, resolved, lambda rank, text: output[rank].extend(text)).run()
    finally:
        for rank in sorted(output):
            for line in printable(output[rank].decode(errors="replace")).splitlines():
                print(without_workflow_commands(f"[rank {rank}] {line}"))
    if obstacle := run.obstacle:
        raise Unverified(obstacle.reason or "unable", obstacle.message, obstacle.hint)
    return run


def _judge(run: Run) -> None:
    outcomes: dict[str, list[RankEvidence]] = defaultdict(list)
    for rank in run.ranks:
        outcomes[rank.observations[-1]["outcome"] if rank.observations else "unknown"].append(rank)
    if not run.complete:
        findings = explain(run)
        parts = [_described(finding, run) for finding in findings]
        waiting = [rank.rank for rank in outcomes["passed"] + outcomes["skipped"] + outcomes["xfailed"]]
        if waiting and "called barrier" in findings[0].message:
            parts.append(f"{wording.ranks(waiting).capitalize()} had left the test; a barrier follows every test.")
        _fail("\n\n".join(parts))
    if unfinished := outcomes["unknown"] + outcomes["failed"]:
        _fail(f"{wording.ranks(rank.rank for rank in unfinished)} exited before the end of the test")
    if outcomes["xfailed"]:
        pytest.xfail(outcomes["xfailed"][0].observations[-1]["text"])
    if outcomes["skipped"]:
        pytest.skip(outcomes["skipped"][0].observations[-1]["text"])


def _described(finding: Finding, run: Run) -> str:
    message = finding.message.removeprefix(f"in the run '{_RUN}', ")
    told = run.ranks[(finding.ranks or [0])[0]].observations
    if finding.code == "rank_raised" and told and told[-1]["outcome"] == "failed":
        return "\n".join(filter(None, [message.partition("\n")[0], finding.hint, told[-1]["text"].rstrip()]))
    hint = (finding.hint or "").replace("--set timeout=", "the mark's timeout=")
    stack = _OWN_FRAME.sub("", finding.stack or "")
    return "\n".join(filter(None, [message, hint, stack.rstrip()]))


def _fail(text: str) -> NoReturn:
    raise pytest.fail.Exception(without_workflow_commands(printable(text.rstrip())), pytrace=False) from None
