"""Follows "Adding a check" and "Adding a recorder" of the architecture page, in a copy of the package."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from training_script import script

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
STEPS_IN_EVAL_MODE = """
from harness.checks import base
from harness.checks.training import get_training_run
from harness.evidence.instruments import RecordEvalMode
from harness.evidence.training import EvalMode
from harness.scenario.options import Options

def judge(job, options, runs):
    steps = get_training_run(runs, runs.main).ranks[0].steps
    return base.passed(f"eval mode at {[step.number for step in steps if step[EvalMode].was_on]}")

CHECK = base.Definition("learns", Options, judge, recorders=base.records(RecordEvalMode()), claim="")
"""


def section_of_page(title):
    return (ROOT / "docs/architecture.md").read_text().partition(f"## {title}\n")[2].partition("\n## ")[0]


def run_harness(package, project, *arguments):
    command, env = [sys.executable, "-m", "harness", *arguments], os.environ | {"PYTHONPATH": str(package)}
    return subprocess.run(command, cwd=project, env=env, capture_output=True, text=True)


def add_the_example(tree):
    section = section_of_page("Adding a check")
    path, source = re.search(r"Write `(\S+)`.*?```python\n(.*?)```", section, re.DOTALL).groups()
    line, table, listing = re.search(r"Add the line `(.+?)` to `(\w+)` in \[`(\S+?)`", section).groups()
    shutil.copytree(ROOT / "harness", tree / "harness")
    (tree / path).write_text(source)
    (tree / listing).write_text(re.sub(rf"(?m)^{table}\b.*\($", rf"\g<0>\n    {line}", (tree / listing).read_text()))


def test_the_example_is_a_default_that_passes_fails_and_has_its_chart(tmp_path):
    add_the_example(tree := tmp_path / "tree")
    (project := tmp_path / "project").mkdir()

    def harness(*arguments, package=tree):
        return run_harness(package, project, *arguments)

    (project / "healthy.py").write_text(script())
    (project / "ascent.py").write_text(script(backward="loss.backward()\nfor p in net.parameters(): p.grad.neg_()"))
    assert harness("init", "healthy.py").returncode == 0
    assert re.search(r"- learns +# the loss falls", (project / "scenario.yaml").read_text())
    assert "learns" in harness("list", "scenario.yaml").stdout

    (project / "both.yaml").write_text("workload: [healthy.py, ascent.py]\nchecks: {learns: {max_ratio: 0.8}}")
    ended = harness("run", "both.yaml", "--out", "out")
    assert ended.returncode == 1, ended.stdout + ended.stderr
    results = [job["checks"][-1] for job in json.loads((project / "out/summary.json").read_text())["jobs"]]
    assert [(one["status"], one["reason"]) for one in results] == [("pass", None), ("fail", "no_progress")]
    page = (project / "out/report.html").read_text()
    assert page.count("<b>Loss by step</b>") == 3  # each job's, and the failure's again at the top
    for one in results:
        assert f"step 8: mean over the ranks {one['series']['loss'][7]:.4g}" in page

    # The results carry the chart, so a harness that lacks the check draws it too.
    assert harness("report", "out", "--out", "again", package=ROOT).returncode == 1
    assert (project / "again/report.html").read_text().count("<b>Loss by step</b>") == 3


@pytest.mark.parametrize(
    ("event", "code", "said"),
    [("before_forward", 0, "eval mode at [3]"), ("before_foward", 3, "before_foward is not an event")],
)
def test_the_example_recorder_is_heard_and_a_misspelled_event_is_refused(tmp_path, event, code, said):
    add_the_example(tree := tmp_path / "tree")
    (tree / "harness/checks/learns.py").write_text(STEPS_IN_EVAL_MODE)
    for path, source in re.findall(r" to `(\S+)`.*?```python\n(.*?)```", section_of_page("Adding a recorder"), re.S):
        with (tree / path).open("a") as file:
            file.write(source.replace("before_forward", event))
    (project := tmp_path / "project").mkdir()
    (project / "train.py").write_text(script(before="model.train(step != 3)"))
    ended = run_harness(tree, project, "check", "--checks", "learns", "train.py")
    assert (ended.returncode, said in ended.stdout) == (code, True), ended.stdout
