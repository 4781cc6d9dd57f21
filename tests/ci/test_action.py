import json
import re

import pytest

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


@pytest.mark.parametrize(
    ("inputs", "complaint"),
    [
        ({}, "either the input `scenarios` or the input `script`"),
        ({"scenarios": "a.yaml", "script-args": "-x"}, "needs the input `script`"),
        ({"scenarios": "a.yaml", "options": "--out=x"}, "give the folder as the input `out`"),
        ({"script": "a.py", "script-args": "'open"}, "cannot be split into words"),
        ({"scenarios": "absent.yaml"}, "absent.yaml"),
    ],
)
def test_wrong_inputs_are_refused_and_nothing_is_uploaded(runner, inputs, complaint):
    done = runner.action(inputs)
    assert (done.code, done.outputs) == (2, {"exit-code": "2"})
    assert complaint in done.printed
