"""Follows "Adding a check" of the architecture page, in a copy of the package."""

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


def add_the_example(tree):
    section = (ROOT / "docs/architecture.md").read_text().partition("## Adding a check")[2].partition("\n## ")[0]
    path, source = re.search(r"Write `(\S+)`.*?```python\n(.*?)```", section, re.DOTALL).groups()
    line, table, listing = re.search(r"Add the line `(.+?)` to `(\w+)` in \[`(\S+?)`", section).groups()
    shutil.copytree(ROOT / "harness", tree / "harness")
    (tree / path).write_text(source)
    (tree / listing).write_text(re.sub(rf"(?m)^{table}\b.*\($", rf"\g<0>\n    {line}", (tree / listing).read_text()))


def test_the_example_is_a_default_that_passes_fails_and_has_its_chart(tmp_path):
    add_the_example(tree := tmp_path / "tree")
    (project := tmp_path / "project").mkdir()

    def harness(*arguments, package=tree):
        command, env = [sys.executable, "-m", "harness", *arguments], os.environ | {"PYTHONPATH": str(package)}
        return subprocess.run(command, cwd=project, env=env, capture_output=True, text=True)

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
