"""What GitHub's runner is told."""

import re
from urllib.parse import unquote

import pytest
from report.sample_results import HOSTILE, failing, hostile_job, job, summary_of, undecided

from harness.cli.running import present


@pytest.fixture
def commands(tmp_path, monkeypatch, capsys):
    """Presents jobs under Actions, and gives the level, properties and message of each workflow command."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path))
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "step.md"))

    def printed(*jobs, **fields):
        present(summary_of(*jobs, **fields), tmp_path)
        output = capsys.readouterr().out
        assert "##[" not in output
        return [parsed(line.lstrip()) for line in output.splitlines() if line.lstrip().startswith("::")]

    def parsed(line):
        level, listed, message = re.fullmatch(r"::([\w-]+) ?(.*?)::(.*)", line).groups()
        pairs = (pair.split("=", 1) for pair in listed.split(",") if pair)
        return level, {name: unquote(value) for name, value in pairs}, unquote(message)

    return printed


def test_a_failure_lands_on_the_users_line(commands, tmp_path, monkeypatch):
    (tmp_path / "sub").mkdir()
    monkeypatch.chdir(tmp_path / "sub")
    ((level, properties, message),) = commands(job("a", failing(message="100%0A off", location="a,b:c.py:12")))
    assert level == "error"
    assert properties == {"file": "sub/a,b:c.py", "line": "12", "title": "FAIL replicas in a"}
    assert message == "100%0A off [replicas:differs]\nAt a,b:c.py:12\nRerun: harness a.yaml"


@pytest.mark.parametrize(("script", "file"), [("src/train.py", "src/train.py"), (None, "a.yaml")])
def test_without_a_line_in_the_repository_it_lands_on_the_file(commands, tmp_path, script, file):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).touch()
    ((_, properties, _),) = commands(job("a", failing(location="/usr/lib/x.py:3"), script=script, scenario="a.yaml"))
    assert properties == {"file": file, "title": "FAIL replicas in a"}


def test_the_tenth_error_counts_the_rest(commands):
    found = commands(*(job(f"j{number}", failing(message=f"fault {number}")) for number in range(25)))
    assert len(found) == 10
    assert found[-1][2].startswith("16 more problems")


def test_what_is_allowed_is_a_warning(commands):
    assert [level for level, _, _ in commands(job("a", undecided(), allow_unverified=True))] == ["warning"]


def test_a_scripts_output_is_never_a_command(commands):
    found = commands(hostile_job(), message=HOSTILE)
    assert [(level, properties["title"][:4]) for level, properties, _ in found] == [("error", "FAIL")]


def test_the_step_summary_is_appended_within_its_limit(commands, tmp_path):
    (tmp_path / "step.md").write_text("x" * 990_000)
    commands(*(job(f"job-{number}") for number in range(2000)))
    text = (tmp_path / "step.md").read_text()
    assert text.startswith("x" * 990_000 + "\n## harness: ✅ pass")
    assert len(text.encode()) < 2**20


def test_a_step_summary_that_cannot_be_written_is_a_warning(commands, tmp_path):
    (tmp_path / "step.md").mkdir()
    ((level, _, message),) = commands(job())
    assert level == "warning"
    assert "cannot write the step summary" in message


def test_nothing_is_published_elsewhere(commands, tmp_path, monkeypatch):
    monkeypatch.delenv("GITHUB_ACTIONS")
    assert commands(job("a", failing())) == []
    assert not (tmp_path / "step.md").exists()
