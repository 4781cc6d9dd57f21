"""One start of the job's ranks, from their first word to their end. An elastic restart begins the next."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from harness import wording
from harness.judging.base import Judgement, unverified
from harness.live import verdicts
from harness.live.judges.finite import Finite
from harness.live.judges.hosts import Hosts
from harness.live.judges.liveness import Liveness
from harness.live.judges.replicas import Replicas
from harness.live.judges.throughput import Throughput
from harness.live.protocol import Hello, Report
from harness.live.ranks import Rank, Ranks, numbers
from harness.live.settings import Settings
from harness.results.verdict import Finding, JobResult, Placement, RankVerdict

_MOST_FINDINGS = 100  # of a check
_MEETING_SECONDS = 30
_NO_RANK = (
    "Ranks must be Python processes that import torch, on this node and outside any container that the command starts. "
    "They must keep PYTHONPATH and HARNESS_MONITOR, and run without -E, -I or -S."
)
_OTHER_JOB = "the command started a second job beside this one, which was not watched"
_OTHER_NODES = "Start the monitor on every node, as in `srun harness monitor -- ...`, and let them reach rank 0's host."


class Attempt:
    def __init__(self, name: str, world_size: int, settings: Settings, now: float) -> None:
        self.name, self.ranks, self._settings = name, Ranks(world_size), settings
        self._began = self._judged_at = now
        self.liveness, self._hosts = Liveness(self.ranks, settings.timeout), Hosts(self.ranks)
        self.throughput = Throughput(self.ranks, settings.flops_per_step, settings.peak_flops)
        self._judges = (self.liveness, Finite(self.ranks), Replicas(self.ranks), self.throughput, self._hosts)
        self._findings: dict[str, dict[object, Finding]] = {judge.check: {} for judge in self._judges}
        self.has_other_job = False
        self._remarked: set[str] = set()
        self._stepping_since: float | None = None
        self.is_over = False
        self.cut_short = ""  # why the job's end was not a good one, if no rank shows that

    def apply(self, number: int, kind: str, fields: dict[str, Any], now: float, node: int = 0) -> None:
        if kind == "hello":
            if 0 <= number < self.ranks.world_size:
                rank = self.ranks.setdefault(number, Rank(Hello(**fields)))
                rank.hello, rank.node = Hello(**fields), node
                self.liveness.note_progress()
        elif number in self.ranks:
            rank = self.ranks[number]
            if kind == "report":
                report = Report(**fields)
                for judge in self._judges:
                    judge.note(rank, report)
            elif kind == "gpu":
                self._hosts.note_gpu(rank, fields)
            else:
                rank.note(kind, fields, now)

    def judge(self, now: float) -> Iterator[tuple[str, Finding]]:
        """Yields each new finding, with its check."""
        self._judged_at = now
        for judge in self._judges:
            told = self._findings[judge.check]
            for finding in judge.judge(now, self.is_over):
                # Growth is told once for the job, whichever rank has most of it at the moment.
                key = (finding.code, finding.location, None if finding.code == "memory_grows" else finding.rank)
                if key not in told and len(told) < _MOST_FINDINGS:
                    cwd = self.ranks.get(finding.rank or 0) or next(iter(self.ranks.values()))
                    told[key] = verdicts.completed(finding, self._placements(), cwd.hello.cwd)
                    yield judge.check, told[key]

    def remarks(self) -> Iterator[str]:
        """Yields once each what is no finding, but should not wait for the job's end."""
        ranks, now = self.ranks.values(), self._judged_at
        remarks = {}
        if self.ranks.steps() and self._stepping_since is None:
            self._stepping_since = now
        if now - (self._stepping_since or now) > _MEETING_SECONDS and (unseen := self.ranks.unseen()):
            remarks["unseen"] = f"{wording.ranks(unseen)} cannot be watched. {_OTHER_NODES}"
        if self.has_other_job:
            spared = ", and --on-hang abort waits for its end" if self._settings.aborts_on_hang else ""
            remarks["other job"] = _OTHER_JOB + spared
        if broken := next((rank for rank in ranks if rank.facts.failure), None):
            remarks["hooks"] = f"the hooks on rank {broken.number} failed, and it trains on: {broken.facts.failure}"
        busy = next((rank for rank in ranks if rank.work and rank.is_running and rank.snapshot), None)
        if busy and busy.snapshot and self.liveness.stalled_seconds >= self._settings.timeout:
            where = f" at {busy.snapshot.position.location}" if busy.snapshot.position.location else ""
            remarks["work"] = f"no step for {self._settings.timeout:g} s, but rank {busy.number} is {busy.work}{where}"
        if self.liveness.stalled_seconds < self._settings.timeout:
            self._remarked.discard("work")
        yield from (text for kind, text in remarks.items() if kind not in self._remarked)
        self._remarked.update(remarks)

    def results(self, with_ranks: bool = True) -> tuple[JobResult, list[RankVerdict]]:
        judgements = {
            judge.check: verdicts.with_findings(
                self._qualified(judge.check, judge.conclude()), list(self._findings[judge.check].values())
            )
            for judge in self._judges
        }
        backends = {part.rpartition(":")[2] for rank in self.ranks.values() for part in rank.facts.backend.split(",")}
        job = JobResult(
            name=self.name,
            status="unverified",
            world_size=self.ranks.world_size,
            backend=wording.listing(sorted(backends - {""})),
            workload=self._settings.shown_command,
            nodes=len({rank.node for rank in self.ranks.values()}) or 1,
            notes=[wording.sentence(_OTHER_JOB)] if self.has_other_job else [],
            seconds=self._judged_at - self._began,
            running=not self.is_over,
        )
        environments = {
            number: {
                "host": rank.hello.host,
                "torch": rank.facts.torch,
                "device": rank.facts.device,
                "gpu_uuid": rank.facts.gpu_uuid,
            }
            for number, rank in sorted(self.ranks.items())
            if with_ranks or number == 0
        }
        return verdicts.build(job, judgements, environments)

    def _qualified(self, check: str, judgement: Judgement) -> Judgement:
        """Nothing passes that has not been watched on every rank and to its end. What was measured is kept."""
        ranks = list(self.ranks.values())
        broken = [rank for rank in ranks if rank.facts.failure]
        has_ended_well = not self.cut_short and all(
            rank.exit_code == 0 or (rank.exit_code is None and rank.ended and not rank.ended.is_failure)
            for rank in ranks
        )
        so_far = "" if check == "liveness" or judgement.status != "pass" else f"\nSo far: {judgement.message}"
        if not self.is_over:
            instead = unverified("still_running", f"the job is still running, at step {self.ranks.steps():,}{so_far}")
        elif not ranks:
            instead = unverified("not_watched", "no process of the command joined a group or took a step", _NO_RANK)
        elif (unseen := self.ranks.unseen()) and not self._findings["liveness"]:
            instead = unverified("not_watched", f"{wording.ranks(unseen)} could not be watched{so_far}", _OTHER_NODES)
        elif broken and check != "liveness":
            message = f"the monitor's hooks on {wording.ranks(numbers(broken))} failed: {broken[0].facts.failure}"
            instead = unverified("not_watched", message, "Training went on without them. Please report this.")
        elif judgement.status == "skip" and self.ranks.steps():
            return judgement
        elif unseen or not has_ended_well:
            why = self.cut_short or "not every rank ran to its end"
            is_explained = any(one.severity == "error" for one in self._findings["liveness"].values())
            instead = unverified("run_incomplete" if is_explained else "interrupted", f"{why}{so_far}")
        elif (abrupt := numbers(rank for rank in ranks if not rank.ended)) and check != "liveness":
            message = f"{wording.ranks(abrupt)} left without a last report, as through os._exit{so_far}"
            instead = unverified("not_watched", message)
        elif not self.ranks.steps() and check != "liveness":
            instead = unverified("no_steps", "no rank was seen to take an optimizer step")
        elif self.has_other_job and judgement.status == "pass":
            instead = unverified("not_watched", _OTHER_JOB + so_far, "Give each job a monitor of its own.")
        else:
            return judgement
        return replace(
            judgement, status=instead.status, message=instead.message, reason=instead.reason, findings=instead.findings
        )

    def _placements(self) -> dict[int, Placement]:
        return {
            number: Placement(rank=number, host=rank.hello.host, device=rank.facts.device, gpu_uuid=rank.facts.gpu_uuid)
            for number, rank in self.ranks.items()
        }
