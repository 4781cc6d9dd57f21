import os
import pty
import subprocess
import sys

import pytest
from report.sample_results import HOSTILE, failing, hostile_job, job, passing, summary_of, undecided, write

from harness.report.terminal import live_progress, print_summary


@pytest.fixture(autouse=True)
def ordinary_terminal(monkeypatch):
    for name in ("FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE", "GITHUB_ACTIONS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")


@pytest.fixture
def printed(capsys, tmp_path):
    def text_of(*jobs, **fields):
        print_summary(summary_of(*jobs, **fields), tmp_path)
        return capsys.readouterr().out

    return text_of


def show_progress():
    with live_progress() as progress:
        progress.job_started("smoke-2", 1, 2)
        progress.check_started("parity")
        progress.job_finished(job("smoke-2"))
        progress.run_started("copies", None)
        progress.stepped(7, None)


def test_a_failure_is_told_as_soon_as_it_is_known(capsys):
    with live_progress() as progress:
        progress.job_started("train", 1, 1)
        progress.check_failed("replicas", "ranks differ\x1b[2J\nMore.")
        said = capsys.readouterr().out.splitlines()[-1]
    assert said.startswith("[1/1] train: replicas fails: ranks differ") and "\x1b" not in said


def test_a_failure_gives_the_fault_its_cause_and_a_command(printed):
    text = printed(job("a", passing("finite"), failing(hint="Their gradients differ.\nWas `head` replaced?")))
    assert "  pass  finite    held for 20 steps\n" in text
    assert (
        "FAIL replicas  ranks 0 and 1 differ from step 3 [replicas:differs]\n"
        "     Their gradients differ.\n"
        "     Was `head` replaced?\n"
        "     Rerun: harness a.yaml\n"
        "\n"
        "FAIL  2 checks: 1 failed, 1 passed (2.5 s, exit code 1)\n"
    ) in text


def test_many_jobs_get_a_row_each_and_a_shared_fault_is_told_once(printed):
    text = printed(job("a"), job("b", failing()), job("c", failing()), job("d", undecided()))
    assert "fail        b    1.5 s  replicas failed\n" in text
    assert text.count("FAIL replicas") == 1
    assert text.index("In b and c:\nFAIL") < text.index("UNVERIFIED parity  no step was seen [parity:no_steps]")


def test_an_obstacle_to_every_check_is_told_once(printed):
    text = printed(job("a", *(undecided(name) for name in ("liveness", "finite", "replicas"))))
    assert text.count("no step was seen") == 1
    assert "UNVERIFIED liveness, finite and replicas  no step was seen" in text


def test_checks_that_a_crash_cut_short_do_not_drown_it(printed):
    text = printed(job("a", failing("liveness", "rank 1 raised"), undecided(reason="run_incomplete")))
    assert "FAIL liveness  rank 1 raised" in text
    assert "UNVERIFIED" not in text


def test_users_text_stays_text(printed):
    text = printed(hostile_job(), message=HOSTILE)
    assert "[red]rich[/red]" in text
    assert text.replace("\n", "").isprintable()


def test_progress_in_a_pipe_is_plain_lines(capsys):
    show_progress()
    assert capsys.readouterr().out == "[1/2] smoke-2: running\n[1/2] smoke-2: pass (1.5 s)\n"


def test_progress_on_a_terminal_is_redrawn_in_place(monkeypatch):
    screen, device = pty.openpty()
    with open(screen, "rb", buffering=0) as reader, open(device, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", terminal)
        show_progress()
        print("END", flush=True)
        drawn = b""
        while b"END" not in drawn:
            drawn += reader.read(4096)
    assert b"[1/2] smoke-2: parity, run 'copies', step 7" in drawn
    assert drawn.rindex(b"\x1b[?25h") > drawn.rindex(b"\x1b[?25l"), "the cursor comes back"


def report(tmp_path, **options):
    write(tmp_path / "in", job("é", failing()))
    command = [sys.executable, "-m", "harness", "report", "in", "--out", "out"]
    return subprocess.run(command, cwd=tmp_path, stderr=subprocess.PIPE, **options)


def test_a_closed_pipe_changes_neither_the_results_nor_the_exit_code(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:
        done = report(tmp_path, stdout=closed)
    assert (done.returncode, done.stderr) == (1, b"")
    assert (tmp_path / "out/report.html").exists()


def test_an_ascii_terminal_gets_what_it_can_show(tmp_path):
    done = report(tmp_path, stdout=subprocess.PIPE, env={**os.environ, "PYTHONIOENCODING": "ascii"})
    assert (done.returncode, done.stderr) == (1, b"")
    assert rb"\xe9" in done.stdout
