"""`strict` and `accept`: which findings count against a job."""

from harness.results.verdict import Check
from harness.scenario.job import Job


def apply_severity(job: Job, check: Check) -> Check:
    """Marks what the user accepts, and lets warnings fail a strict job. Nothing is dropped."""
    codes = {code for name, code in job.accept if name == check.name}
    findings = [finding.model_copy(update={"accepted": finding.code in codes}) for finding in check.findings]
    findings.sort(key=lambda finding: (finding.severity == "warning", finding.accepted))
    check = check.model_copy(update={"findings": findings})
    counting = [f for f in findings if not f.accepted and (f.severity == "error" or job.strict)]
    if check.status == "unverified":
        check.accepted = check.reason in codes
        counting = [finding for finding in counting if finding.severity == "warning"]
    elif check.status == "fail":
        check.accepted = not counting
    if counting and check.status != "error":
        check.status, check.accepted = "fail", False
        check.reason, check.message = counting[0].code, counting[0].message
    return check


def unused_accepts(job: Job, checks: list[Check]) -> list[str]:
    """Leaving aside those of a check that `--checks` left out."""
    met = {(check.name, code) for check in checks for code in (check.reason, *(f.code for f in check.findings))}
    return [
        f"{name}:{code}"
        for name, code in job.accept
        if (name, code) not in met and (name in job.checks or not job.invocation.checks)
    ]
