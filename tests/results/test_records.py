"""Verdict records and their files."""

import json
import math

import numpy as np
import pytest
from report.sample_results import HOSTILE, failing, job, passing, write

from harness.errors import HarnessError
from harness.results.folder import ResultsFolder
from harness.results.verdict import exit_code


@pytest.mark.parametrize(
    ("statuses", "code"),
    [
        (["pass", "pass"], 0),
        (["pass", "unverified"], 3),
        (["unverified", "error", "pass"], 4),
        (["error", "fail", "unverified"], 1),
        (["skip"], 3),
        ([], 3),
    ],
)
def test_the_gravest_job_sets_the_exit_code(statuses, code):
    assert exit_code(job(status=status) for status in statuses) == code


@pytest.mark.parametrize(("status", "code"), [("unverified", 0), ("fail", 1), ("error", 4)])
def test_allow_unverified_excuses_nothing_else(status, code):
    assert exit_code([job(status=status, allow_unverified=True)]) == code


@pytest.mark.parametrize("extra", ["plain", HOSTILE, np.float32(1.5)], ids=["plain", "surrogates", "numpy"])
def test_files_are_strict_json(tmp_path, extra):
    check = passing(metrics={"error": math.nan}, series={"loss": [1.0, math.inf, -math.inf], "extra": [extra]})
    write(tmp_path, job("job", check, failing("finite", actual=math.nan)))
    for name in ("summary.json", "job/rank-1.json"):
        data = json.loads((tmp_path / name).read_bytes(), parse_constant=pytest.fail)
        first, second = data.get("jobs", [data])[0]["checks"]
        assert first["metrics"] == {"error": "NaN"}
        assert first["series"] == {"loss": [1.0, "Infinity", "-Infinity"], "extra": [extra]}
        assert second["findings"][0]["actual"] == "NaN"
    assert math.isnan(ResultsFolder(tmp_path).read_summary().jobs[0].checks[0].metrics["error"])


def test_unknown_fields_are_ignored(tmp_path):
    before = ResultsFolder(write(tmp_path, job())).read_summary()
    data = json.loads((tmp_path / "summary.json").read_text())
    data["new"] = data["jobs"][0]["new"] = data["jobs"][0]["checks"][0]["new"] = {"a": 1}
    (tmp_path / "summary.json").write_text(json.dumps(data))
    assert ResultsFolder(tmp_path).read_summary() == before


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('{"schema_version": 1, "sta', "is not JSON"),
        ("[]", "has no schema_version"),
        ('{"schema_version": 2}', "Upgrade the harness"),
        ('{"schema_version": 1, "status": "fine", "exit_code": 0}', "is damaged: status"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, text, complaint):
    (tmp_path / "summary.json").write_text(text)
    with pytest.raises(HarnessError, match=complaint):
        ResultsFolder(tmp_path).read_summary()
