"""The results folder replaces the harness's own files, and nothing else."""

import contextlib
import os
from pathlib import Path

import pytest
from report.sample_results import job, write

from harness.errors import HarnessError, UsageError
from harness.results.folder import ResultsFolder


def tree(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("[!.]*") if path.is_file())


@contextlib.contextmanager
def without_root():
    """Root may write anywhere."""
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)


def test_each_run_gets_a_new_folder_and_latest_follows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = write(None, job("a")), write(None, job("b"))
    assert first != second
    assert first.parent == second.parent == tmp_path / "results"
    assert os.readlink("results/latest") == second.name
    assert ResultsFolder(first).read_summary().jobs[0].name == "a"


def test_out_replaces_earlier_results_and_keeps_the_users_files(tmp_path):
    out = write(tmp_path / "mes résultats", job("old", world_size=3), job("kept", world_size=3), logs={2: b"x"})
    for name in ("notes.txt", "old/plot.png", "mine/rank-0.json"):
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_text("mine")
    write(out, job("kept", world_size=1))
    reports = ["junit.xml", "metrics.prom", "report.html", "summary.json", "summary.md"]
    assert tree(out) == sorted([*reports, "kept/rank-0.json", "mine/rank-0.json", "notes.txt", "old/plot.png"])


def test_out_results_keeps_the_runs_below_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    earlier = write(None, job())
    before = tree(earlier)
    write(Path("results"), job())
    write(Path("results"), job())
    assert tree(earlier) == before


@pytest.mark.parametrize("name", ["summary.json", "report.html", "junit.xml", "summary.md"])
def test_another_tools_file_is_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(UsageError, match=f"{name} is not a result of the harness"):
        write(tmp_path, job())
    assert os.listdir(tmp_path) == [name]
    assert (tmp_path / name).read_text() == "{}"


def test_a_job_does_not_take_over_the_users_rank_files(tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/rank-0.json").write_text("mine")
    with pytest.raises(HarnessError, match="is in the way of the job"):
        write(tmp_path, job())
    assert (tmp_path / "job/rank-0.json").read_text() == "mine"


def test_a_second_run_with_the_same_out_is_refused_and_harms_nothing(tmp_path):
    with ResultsFolder.open(tmp_path) as first:
        (first.logs("job") / "rank-0.log").write_text("going")
        with pytest.raises(UsageError, match="another harness run is writing to"):
            write(tmp_path, job())
        assert (tmp_path / "job/logs/rank-0.log").read_text() == "going"
    assert "summary.json" in tree(write(tmp_path, job()))


def test_a_read_only_folder_is_named_with_a_remedy(tmp_path):
    tmp_path.chmod(0o555)
    with pytest.raises(HarnessError, match=r"Permission denied\. Give --out a folder") as raised, without_root():
        write(tmp_path / "out", job())
    assert raised.value.exit_code == 4
    assert str(tmp_path / "out") in str(raised.value)


def test_a_file_in_place_of_the_folder_is_kept(tmp_path):
    (tmp_path / "out").write_text("mine")
    with pytest.raises(HarnessError, match="a file is in the way"):
        write(tmp_path / "out", job())
    assert (tmp_path / "out").read_text() == "mine"


def test_a_run_without_a_summary_stays_marked_as_unfinished(tmp_path):
    with ResultsFolder.open(tmp_path):
        pass
    assert tree(tmp_path) == ["harness-unfinished.txt"]
