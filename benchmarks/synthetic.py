"""Evidence of more ranks than one machine can run: a real run's, copied, and judged by the real checks."""

import time
from dataclasses import replace
from pathlib import Path

from harness.checks import CATALOG, CHECKS
from harness.checks.training import main_spec
from harness.evidence.run import RankEvidence, Run
from harness.evidence.spec import RunSpec, Setting
from harness.evidence.training import Step
from harness.launch import open_launcher
from harness.progress import Progress
from harness.report import write_reports
from harness.results.folder import ResultsFolder
from harness.results.verdict import Summary, exit_code
from harness.runner.logs import Logs
from harness.runner.runs import JobRuns
from harness.runner.setting import resolve
from harness.runner.verdicts import Outcome, job_result, rank_verdicts
from harness.scenario import load_jobs

_CHECKS = ["replicas", "repeatable", "data", "finite", "throughput"]
_FAULTY_FROM = 7


class _Recorded:
    """Gives every check the same run."""

    shares_files = True

    def __init__(self, run: Run, setting: Setting) -> None:
        self.so_far, self.setting = [run], setting

    def get(self, spec: RunSpec) -> Run:
        return self.so_far[0]

    def reserve(self, number_of_bytes: int) -> None:
        pass


def judge_and_report(ranks: int, faulty_rank: int) -> tuple[float, int | None]:
    """The seconds that it took, and the rank that `replicas` named."""
    (job,) = load_jobs([{"world_size": ranks, "nodes": ranks // 8, "checks": _CHECKS}], CATALOG)
    real, setting = _real_rank()
    evidence = [
        replace(real, rank=rank, node=rank // 8, steps=[_copy(step, rank, faulty_rank) for step in real.steps])
        for rank in range(ranks)
    ]
    runs = _Recorded(Run(main_spec(job, setting), evidence), setting)

    started = time.perf_counter()
    judgements = {name: CHECKS[name].judge(job, options, runs) for name, options in job.checks.items()}
    outcome = Outcome(job, judgements, runs.so_far, setting=setting)
    result = job_result(outcome)
    with ResultsFolder.open(Path("out")) as folder:
        folder.write_job(result, rank_verdicts(outcome, result))
        summary = Summary(status=result.status, exit_code=exit_code([result]), jobs=[result])
        write_reports(summary, folder.path)
        folder.write_summary(summary)
    return time.perf_counter() - started, next((finding.rank for finding in judgements["replicas"].findings), None)


def _real_rank() -> tuple[RankEvidence, Setting]:
    (job,) = load_jobs([{"workload": {"global_batch": 8}}], CATALOG)
    with open_launcher("local") as launcher, launcher.fleet(job) as fleet:
        setting = resolve(job, fleet)
        rank = JobRuns(fleet, setting, Logs(Path()), Progress()).get(main_spec(job, setting)).ranks[0]
    return replace(rank, traits=rank.traits.model_copy(update={"data_rank": None})), setting


def _copy(step: Step, rank: int, faulty_rank: int) -> Step:
    """With samples of the rank's own."""
    rows = [row ^ rank for row in step.rows]
    batches = [
        batch.model_copy(update={"rows": rows, "indices": [index + 64 * rank for index in batch.indices or ()]})
        for batch in step.batches
    ]
    flip = rank == faulty_rank and step.number >= _FAULTY_FROM
    weights = {name: digest ^ flip for name, digest in step.weights.items()}
    return step.model_copy(update={"rows": rows, "batches": batches, "weights": weights})
