"""`harness report`."""

import json
import shutil

import pytest
from report.sample_results import failing, job, undecided, write

from harness.errors import UsageError
from harness.report import merge
from harness.results.folder import ResultsFolder


@pytest.fixture
def parts(tmp_path):
    return tmp_path / "parts"


@pytest.fixture
def merged(parts, tmp_path):
    def summary(*expected):
        (tmp_path / "matrix.json").write_text(json.dumps({"include": [{"job": name} for name in expected]}))
        return merge([parts], expect=tmp_path / "matrix.json" if expected else None, out=tmp_path / "merged")[0]

    return summary


def statuses(summary):
    return {one.name: one.status for one in summary.jobs}


def test_results_at_any_depth_become_one_folder(parts, merged, tmp_path):
    write(parts / "one", job("a"), logs={1: b"printed"})
    write(parts / "deep/two", job("b", undecided(), allow_unverified=True))
    (parts / "summary.json").write_text('{"of": "another tool"}')
    summary = merged("a", "b")
    assert (statuses(summary), summary.exit_code) == ({"a": "pass", "b": "unverified"}, 0)
    assert ResultsFolder(tmp_path / "merged").read_job("b") == ResultsFolder(parts / "deep/two").read_job("b")
    assert (tmp_path / "merged/a/logs/rank-1.log").read_text() == "printed"


def test_an_expected_job_without_results_fails(parts, merged):
    assert statuses(merged("a")) == {"a": "fail"}, "even with no folder at all"
    write(parts, job("a"))
    summary = merged("a", "b")
    assert (statuses(summary), summary.exit_code) == ({"a": "pass", "b": "fail"}, 1)
    assert summary.jobs[1].check("liveness").reason == "no_results"


def test_a_pass_hides_no_failure_of_the_same_name(parts, merged):
    write(parts / "1", job("a"))
    write(parts / "2", job("a", failing()))
    shutil.copytree(parts / "2", parts / "3")
    assert statuses(merged()) == {"a": "pass", "a~2": "fail"}


@pytest.mark.parametrize("damaged", ["summary.json", "b/rank-1.json", "harness-unfinished.txt"])
def test_damaged_or_unfinished_results_are_no_pass(parts, merged, damaged):
    write(parts / "1", job("a"))
    (write(parts / "2", job("b")) / damaged).write_text('{"schema_ver')
    summary = merged()
    assert summary.exit_code == 4
    assert str(parts / "2") in summary.message


def test_a_missing_rank_verdict_is_no_pass(parts, merged):
    (write(parts, job("a")) / "a/rank-1.json").unlink()
    summary = merged()
    assert summary.exit_code == 4
    assert "no verdict of rank 1" in summary.message


def test_an_interrupted_run_is_no_pass(parts, merged):
    write(parts, job("a"), exit_code=130, status="unverified", message="Interrupted by SIGINT.")
    summary = merged()
    assert summary.exit_code == 4
    assert "did not finish: Interrupted by SIGINT." in summary.message


def test_a_merged_report_merges_again(parts, merged, tmp_path):
    write(parts, job("a"))
    merged("a", "b")
    assert merge([tmp_path / "merged"], out=tmp_path / "again")[0].exit_code == 1
    write(tmp_path / "late", job("b"))
    summary, _ = merge([tmp_path / "merged", tmp_path / "late"], out=tmp_path / "again")
    assert (statuses(summary), summary.exit_code) == ({"a": "pass", "b": "pass"}, 0)


def test_a_job_name_cannot_lead_out_of_the_folder(parts, merged, tmp_path):
    summary = write(parts, job("a")) / "summary.json"
    summary.write_text(summary.read_text().replace('"name": "a"', '"name": "../outside"'))
    assert "cannot be a folder name" in merged().message
    assert not (tmp_path / "outside").exists()


def test_the_results_to_merge_are_never_replaced(parts):
    write(parts, job("a"))
    with pytest.raises(UsageError, match="holds results that are to be merged"):
        merge([parts], out=parts)
    assert not ResultsFolder(parts).read_summary().merged


def test_a_folder_without_results_is_refused(parts, merged):
    with pytest.raises(UsageError, match="is not a folder"):
        merged()
    parts.mkdir()
    with pytest.raises(UsageError, match="there are no results in"):
        merged()


@pytest.mark.parametrize("text", ["", "[]", '{"include": []}', '{"include": [{"name": "a"}]}'])
def test_a_wrong_matrix_is_refused(parts, tmp_path, text):
    (tmp_path / "matrix.json").write_text(text)
    with pytest.raises(UsageError, match="Make it with: harness list"):
        merge([write(parts, job())], expect=tmp_path / "matrix.json", out=tmp_path / "merged")


def test_a_failed_run_counts_without_its_summary(parts, merged):
    write(parts / "good", job("a"))
    write(parts / "bad", job("b", failing()))
    (parts / "bad/summary.json").unlink()
    summary = merged()
    assert (statuses(summary), summary.exit_code) == ({"a": "pass", "b": "fail"}, 1)
    assert summary.jobs[0].check("replicas").findings


def test_a_run_that_was_killed_gives_the_jobs_that_finished(parts, merged):
    write(parts, job("a"))
    (parts / "summary.json").rename(parts / "harness-unfinished.txt")
    summary = merged()
    assert (statuses(summary), summary.exit_code, "did not finish" in summary.message) == ({"a": "pass"}, 4, True)


def test_a_run_behind_a_link_counts_once_and_a_broken_link_is_no_pass(parts, merged, tmp_path):
    write(parts / "good", job("a"))
    write(tmp_path / "elsewhere", job("b", failing()))
    for name, target in (("bad", tmp_path / "elsewhere"), ("latest", "good"), ("up", tmp_path)):
        (parts / name).symlink_to(target)
    assert statuses(merged()) == {"a": "pass", "b": "fail"}
    shutil.rmtree(tmp_path / "elsewhere")
    assert merged().exit_code == 4


def test_a_rank_s_failure_counts_under_a_passing_summary(parts, merged, tmp_path):
    write(parts, job("a"))
    write(tmp_path / "other", job("a", failing()))
    shutil.copy(tmp_path / "other/a/rank-1.json", parts / "a")
    assert (statuses(merged()), merged().exit_code) == ({"a": "fail"}, 1)
