import json
import re

import pytest
from small_gpt import SCALE_OFF, SCRIPT, commit, edited, git

pytestmark = pytest.mark.slow

RAISES = """\
import sys
import torch.distributed as dist
dist.init_process_group("gloo")
print("::error::printed", sys.argv[1:], flush=True)
if dist.get_rank() == 1:
    raise ValueError("50% wrong\\n::warning::raised")
dist.barrier()
"""


def test_a_scripts_failure_is_annotated_on_its_line(runner):
    (runner.workspace / "src").mkdir()
    (runner.workspace / "src/my train.py").write_text(RAISES)
    words = "$(touch expanded) '`touch expanded`; b' --out"
    done = runner.action({"script": "src/my train.py", "script-args": words, "options": "--checks finite"})
    results = runner.workspace / "harness-results"
    assert (done.code, done.outputs) == (1, {"exit-code": "1", "results": str(results)}), done.printed
    (command,) = re.findall(r"^\s*::.*", done.printed, re.MULTILINE)
    assert command.startswith("::error file=src/my train.py,line=6,title=FAIL liveness")
    assert "50%25 wrong" in command
    assert (runner.temp / "summary.md").read_text() == (results / "summary.md").read_text()
    (job,) = json.loads((results / "summary.json").read_text())["jobs"]
    assert job["script"] == "src/my train.py"
    arguments = ["$(touch", "expanded)", "`touch expanded`; b", "--out"]
    assert f"::error::printed {arguments}" in (results / job["name"] / "logs/rank-1.log").read_text()
    assert not list(runner.temp.rglob("expanded"))


def test_a_pull_request_is_compared_with_a_base_that_the_checkout_lacks(runner):
    base = commit(runner.temp / "origin", {"train.py": SCRIPT})
    commit(runner.temp / "origin", {"train.py": edited(SCALE_OFF)})
    git(runner.workspace, "clone", "--depth=1", (runner.temp / "origin").as_uri(), ".")
    done = runner.action({"script": "train.py", "base": base, "options": "--steps 3"})
    assert done.code == 1, done.printed
    assert "::error file=train.py,line=14,title=FAIL compare" in done.printed


@pytest.mark.parametrize(
    ("inputs", "complaint"),
    [
        ({}, "either the input `scenarios` or the input `script`"),
        ({"scenarios": "a.yaml", "script-args": "-x"}, "needs the input `script`"),
        ({"scenarios": "a.yaml", "options": "--out=x"}, "give the folder as the input `out`"),
        ({"script": "a.py", "script-args": "'open"}, "cannot be split into words"),
        ({"scenarios": "a.yaml", "base": "main"}, "the input `base` needs"),
        ({"scenarios": "absent.yaml"}, "absent.yaml"),
    ],
)
def test_wrong_inputs_are_refused_and_nothing_is_uploaded(runner, inputs, complaint):
    done = runner.action(inputs)
    assert (done.code, done.outputs) == (2, {"exit-code": "2"})
    assert complaint in done.printed
