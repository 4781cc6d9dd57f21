"""Runs the `run:` steps of the action and the workflows as GitHub's runner does, on an installed harness."""

import os
import shutil
import site
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

PROJECT = Path(__file__).parents[2]
ACTION = yaml.safe_load((PROJECT / "action.yml").read_text())


@dataclass
class Done:
    code: int
    printed: str
    outputs: dict[str, str]


@dataclass
class Runner:
    workspace: Path
    temp: Path
    action_path: Path
    bin: Path

    def step(self, step, expressions):
        """`expressions` gives the value of each `${{ }}` among the step's variables."""
        output = self.temp / "output"
        output.write_text("")
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {
            "PATH": f"{self.bin}{os.pathsep}{os.environ['PATH']}",
            "GITHUB_ACTIONS": "true",
            "GITHUB_ACTION_PATH": str(self.action_path),
            "GITHUB_WORKSPACE": str(self.workspace),
            "GITHUB_OUTPUT": str(output),
            "GITHUB_STEP_SUMMARY": str(self.temp / "summary.md"),
            "RUNNER_TEMP": str(self.temp),
            # pip builds with the setuptools that is here, and fetches nothing.
            "PIP_NO_INDEX": "1",
            "PIP_NO_BUILD_ISOLATION": "0",
        }
        for name, value in step.get("env", {}).items():
            env[name] = expressions(value.strip("${} ")) if value.startswith("${{") else value
        command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
        done = subprocess.run(command, cwd=self.workspace, env=env, capture_output=True, text=True)
        outputs = dict(line.split("=", 1) for line in output.read_text().splitlines())
        return Done(done.returncode, done.stdout + done.stderr, outputs)

    def action(self, inputs, step_id="run"):
        assert inputs.keys() <= ACTION["inputs"].keys()
        known = {f"inputs.{name}": inputs.get(name, spec.get("default", "")) for name, spec in ACTION["inputs"].items()}
        known["steps.install.outputs.python"] = str(self.bin / "python")
        return self.step(next(step for step in ACTION["runs"]["steps"] if step.get("id") == step_id), known.__getitem__)


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """The action's folder, and the `bin` of a new environment into which its first step installed the harness."""
    root = tmp_path_factory.mktemp("installed")
    copy, venv = root / "the action", root / "venv"
    for name in ("harness", ".github"):
        shutil.copytree(PROJECT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "constraints.txt", "README.md", "LICENSE"):
        shutil.copy(PROJECT / name, copy)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    # It borrows torch and the rest. The .pth files of a borrowed folder are not read, so the checkout stays out.
    packages = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": venv}))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    done = Runner(root, root, copy, venv / "bin").action({}, "install")
    assert (done.code, done.outputs) == (0, {"python": str(venv / "bin/python")}), done.printed
    assert (packages / "harness/report/templates/report.css").exists()
    shutil.rmtree(copy / "harness")
    return copy, venv / "bin"


@pytest.fixture
def runner(installed, tmp_path):
    (tmp_path / "a repository").mkdir()
    return Runner(tmp_path / "a repository", tmp_path, *installed)
