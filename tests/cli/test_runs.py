"""The commands that start real ranks."""

import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml
from training_script import script

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs" / "scenarios.md").read_text(encoding="utf-8")
EXAMPLES = re.findall(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)


def summary(folder="results/latest"):
    return json.loads(Path(folder, "summary.json").read_text())


def statuses(job):
    return {check["name"]: check["status"] for check in job["checks"]}


def rerun(ended):
    """The one command that the output offers."""
    (command,) = re.findall(r"Rerun: (.*)", ended.out)
    return command


def validator(harness, name):
    schema = json.loads(harness(f"schema {name}").out)
    jsonschema.Draft202012Validator.check_schema(schema)
    return jsonschema.Draft202012Validator(schema)


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_the_manuals_examples_pass(harness, example):
    Path("example.yaml").write_text(example)
    ended = harness("example.yaml")
    assert ended.code == 0, ended
    if len(jobs := summary()["jobs"]) > 1:
        assert [job["name"] for job in jobs] == re.findall("`(grid-.*?)`", MANUAL)


def test_the_manual_has_every_key(harness):
    keys = json.loads(harness("schema scenario").out)["properties"]
    assert [key for key in keys if f"`{key}`" not in MANUAL] == []


def test_check_takes_its_options_and_leaves_the_rest_to_the_script(harness):
    ended = harness(
        "check --world-size 3 --checks replicas,finite --steps 2 --global-batch 18 --timeout 5m --set seed=7 "
        "--out 'my résults' train.py --batch-size {per_rank_batch} --seed={seed} --steps 9 --help 'a b'"
    )
    assert ended.code == 0, ended
    (job,) = summary("my résults")["jobs"]
    assert (job["name"], job["world_size"], job["scenario"]) == ("train", 3, None)
    assert statuses(job) == {"liveness": "pass", "replicas": "pass", "finite": "pass"}
    assert "2 steps" in job["checks"][1]["message"]
    assert "given 6 7 ['--steps', '9', '--help', 'a b']" in Path("my résults/train/logs/rank-2.log").read_text()


def test_the_rerun_of_check_finds_the_same_fault(harness):
    first = harness("check --checks finite,replicas --steps 2 --set 'seed=[1, 2]' --job train-2 train.py --drift 'a b'")
    before = summary()["jobs"]
    again = harness(rerun(first).removeprefix("harness "))
    (job,) = summary()["jobs"]
    assert (first.code, again.code, job["name"]) == (1, 1, "train-2")
    assert statuses(job) == {"liveness": "pass", "replicas": "fail"}
    assert job["checks"][-1] == before[0]["checks"][-1]


FAULTY = """\
world_size: [1, 3]
exclude: {world_size: 1}
seed: [1, 2]
workload: {steps: 1}
faults: {kind: bitflip, rank: 1, step: 2}
checks: [replicas]
"""


def test_the_rerun_of_a_scenario_finds_the_same_fault_and_its_files_fit_the_schemas(harness):
    Path("my café.yaml").write_text(FAULTY)
    first = harness("'my café.yaml' --job my_café-3-2 --set workload.steps=2 --set checks.all_reduce.sizes=1")
    again = harness(rerun(first).removeprefix("harness "))
    (job,) = summary()["jobs"]
    assert (first.code, again.code, job["name"]) == (1, 1, "my_café-3-2")
    assert statuses(job) == {"liveness": "pass", "replicas": "fail"}
    assert job["checks"][1]["findings"][0]["rank"] == 1

    validator(harness, "summary").validate(summary())
    assert not validator(harness, "summary").is_valid(summary() | {"status": "fine"})
    validator(harness, "rank").validate(json.loads(Path("results/latest/my_café-3-2/rank-1.json").read_text()))


def test_the_rerun_of_standard_input_carries_the_scenario(harness, monkeypatch):
    def piped(text, line):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        return harness(line)

    text = FAULTY + "# it's 100% \\n text\n"
    first = piped(text, "run - --set workload.steps=2 --job scenario-3-1")
    printing, _, arguments = rerun(first).partition(" | harness ")
    assert subprocess.check_output(["sh", "-c", printing], text=True) == text
    assert (first.code, piped(text, arguments).code) == (1, 1)


def test_unverified_is_exit_3_unless_it_is_allowed(harness):
    Path("s.yaml").write_text("backend: nccl\nworld_size: 64\nchecks: all_reduce")
    assert harness("s.yaml").code == 3
    assert harness("s.yaml --set allow_unverified=yes").code == 0
    assert summary()["status"] == "unverified"


@pytest.mark.slow
@pytest.mark.parametrize("script", ["", "train.py"])
def test_init_writes_a_scenario_that_passes(harness, script):
    Path("my scenarios").mkdir()
    written = harness(f"init {script} --out 'my scenarios/first.yaml'")
    ended = harness(written.out.partition("Run it with: harness ")[2])
    assert (written.code, ended.code) == (0, 0), ended
    assert summary()["jobs"][0]["workload"] == (script or "mlp")
    validator(harness, "scenario").validate(yaml.safe_load(Path("my scenarios/first.yaml").read_text()))


def test_the_schema_takes_real_scenarios_and_refuses_wrong_ones(harness):
    scenario = validator(harness, "scenario")
    for text in [*EXAMPLES, *(path.read_text() for path in ROOT.glob("scenarios/*.yaml"))]:
        for document in yaml.safe_load_all(text):
            scenario.validate(document)
    wrong = ["worldsize: 2", "world_size: 0", "backend: mpi", "checks: []", "checks: [all_reduce: {op: sum}]"]
    assert [text for text in wrong if scenario.is_valid(yaml.safe_load(text))] == []
    assert list(json.loads(harness("schema").out)) == ["scenario", "summary", "rank"]


def test_results_may_not_overwrite_their_own_baseline(harness):
    assert harness("check --checks replicas --out before train.py").code == 0
    summary = Path("before/summary.json").read_bytes()
    Path("alias").symlink_to("before")
    ended = harness("check --checks replicas --baseline before --out alias train.py")
    assert (ended.code, "would overwrite the baseline" in ended.err) == (2, True)
    assert Path("before/summary.json").read_bytes() == summary


@pytest.mark.slow
def test_secrets_reach_the_script_and_no_report_or_log(harness):
    leaking = (
        "import os, sys\nfor c in os.environ['WANDB_API_KEY']: os.write(1, c.encode())\nraise ValueError(sys.argv)"
    )
    Path("leak.py").write_text(leaking)
    arguments = (
        "--hf-token hf_s3cretA --api_key=s3cretB db=postgres://me:s3cretC@host/x --max-tokens 4096 --tokenizer"
        " gpt2-large"
    )
    ended = harness(f"check --out out --set env.WANDB_API_KEY=s3cretD leak.py {arguments}")
    assert ended.code == 1
    assert "'env.WANDB_API_KEY=***' leak.py --hf-token '***' '--api_key=***'" in ended.out
    assert "--max-tokens 4096 --tokenizer gpt2-large" in ended.out
    assert Path("out/leak/logs/rank-0.log").read_text().splitlines()[1].startswith("***Traceback")
    written = b"".join(path.read_bytes() for path in Path("out").rglob("*") if path.is_file())
    assert b"s3cret" not in written and "s3cret" not in ended.out + ended.err


@pytest.mark.slow
def test_a_job_s_name_is_the_same_in_an_ascii_locale(tmp_path):
    (tmp_path / "café.yaml").write_text("checks: [replicas]\nworkload: {steps: 2}")
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    for arguments in (["café.yaml", "--job", "café", "--out", "out"], ["report", "out", "--out", "merged"]):
        subprocess.run([sys.executable, "-m", "harness", *arguments], cwd=tmp_path, env=ascii_only, check=True)
    assert json.loads((tmp_path / "merged/café/rank-0.json").read_text(encoding="utf-8"))["job"] == "café"


@pytest.mark.parametrize("module", ["typing", "traceback", "typer", "pydantic", "harness.runner"])
def test_ctrl_c_during_the_imports_prints_no_traceback(module):
    program = (
        f"import os, signal, sys\nsignal.signal(2, signal.default_int_handler)  # a background job ignores it\n"
        f"sys.modules.pop({module!r}, None)\nsys.addaudithook(lambda event, args: event == 'import' and"
        f" args[0] == {module!r} and os.kill(os.getpid(), 2))\nfrom harness.cli import main\nsys.exit(main(['check',"
        " 'examples/train.py']))"
    )
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr.replace("harness: interrupted\n", "")) == (130, "")


def test_check_takes_a_module(harness):
    Path("package").mkdir()
    Path("package/sizes.py").write_text("RANKS = 2")
    Path("package/train.py").write_text(script(setup="from . import sizes", backward="(loss * world).backward()"))
    ended = harness("check --checks parity --cuda-on-cpu off -m package.train --flag")
    assert ended.code == 1
    assert "Rerun: harness check --checks parity --cuda-on-cpu off -m package.train --flag" in ended.out


def test_a_pipe_is_told_the_run_and_the_step(harness, monkeypatch):
    monkeypatch.setattr("harness.report.terminal._LONGEST_TICK_SECONDS", 0.05)
    Path("train.py").write_text(script(after="time.sleep(0.5 * (step == 3))"))
    assert "train: replicas, run 'training', step 3 (" in harness("check --checks replicas train.py").out


@pytest.mark.parametrize("variable", ["HARNESS_SHARE_IMPORTS", "HARNESS_PARALLEL_RUNS"])
def test_a_wrong_value_of_a_variable_is_wrong_input(harness, monkeypatch, variable):
    monkeypatch.setenv(variable, "of")
    Path("train.py").write_text(script())
    ended = harness("check train.py")
    assert (ended.code, f"{variable} is 'of'; use" in ended.err, Path("results").exists()) == (2, True, False)


def test_an_option_of_the_harness_after_the_script_gets_a_note(harness):
    Path("train.py").write_text(script(setup="# It takes --timeout."))
    ended = harness("check --checks finite train.py --watch --timeout=3 --epochs 1")
    assert (ended.code, re.findall(r"note: (\S+) is passed to train.py", ended.err)) == (0, ["--watch"])
