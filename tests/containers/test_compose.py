"""`docker compose run`, from a copy of the repository that an ordinary user owns."""

import json
import os
import secrets
import shutil
import subprocess

import precious_project
import pytest
from engine import ROOT
from training_script import script

OWNER = (1234, 4321) if os.getuid() == 0 else (os.getuid(), os.getgid())
REPORT_SELF = """
    print(os.getuid(), os.environ["USER"], os.access(os.environ["HOME"], os.W_OK))
    print(open("/proc/self/status").read())
"""


@pytest.fixture
def clone(tmp_path):
    folder = tmp_path / "clone"
    for name in ("harness", "docker"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("Dockerfile", ".dockerignore", "compose.yaml", "constraints.txt", "pyproject.toml", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    os.chown(folder, *OWNER)
    return folder


@pytest.fixture
def compose(image, clone):
    project = ["docker", "compose", "--project-name", f"harness-test-{secrets.token_hex(4)}"]
    yield lambda *words: subprocess.run([*project, *words], cwd=clone, capture_output=True, text=True)
    subprocess.run([*project, "down"], cwd=clone, capture_output=True, check=True)


def test_a_user_s_faulty_script_fails_and_the_results_are_theirs(compose, clone):
    (clone / "my work").mkdir()
    (clone / "my work/train.py").write_text(script(setup=REPORT_SELF, loss="loss = net(x).sum()"))
    (clone / "my work/mine.yaml").write_text("workload: train.py\nchecks: [replicas]")
    done = compose("run", "--rm", "-T", "harness", "my work/mine.yaml")
    assert (done.returncode, "FAIL replicas" in done.stdout) == (1, True), done.stdout + done.stderr

    results = clone / "results"
    assert {(path.lstat().st_uid, path.lstat().st_gid) for path in results.rglob("*")} == {OWNER}
    assert json.loads((results / "latest/mine/rank-1.json").read_text())["status"] == "fail"
    log = (results / "latest/mine/logs/rank-0.log").read_text()
    assert f"{OWNER[0]} harness True" in log
    assert "hostname of the client socket" not in log  # what torch says after it has waited for DNS in vain
    assert all(f"Cap{kind}:\t0000000000000000" in log for kind in ("Eff", "Bnd"))


def test_user_overrides_the_folder_s_owner(compose):
    assert compose("run", "--rm", "-T", "--user", "77:77", "harness", "sh", "-c", "id -u").stdout.split()[-1] == "77"


def test_only_the_cuda_service_asks_for_gpus_and_memlock(compose):
    services = json.loads(compose("--profile", "cuda", "config", "--format", "json").stdout)["services"]
    cpu, cuda = services["harness"], services["harness-cuda"]
    assert all(service["init"] and int(service["shm_size"]) >= 1 << 30 for service in (cpu, cuda))
    assert cuda["ulimits"] == {"memlock": -1}
    assert cuda["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert not {"ulimits", "deploy"} & cpu.keys()


def test_the_service_keeps_a_script_from_the_user_s_files(compose, clone):
    precious_project.make(clone / "project", OWNER)
    before = precious_project.contents(clone / "project")
    done = compose("run", "--rm", "-T", "--workdir", "/work/project", "harness", "check", "--out", "../out", "train.py")
    assert (done.returncode, "Landlock protected /work/project" in done.stdout) == (0, True), done.stdout + done.stderr
    assert precious_project.contents(clone / "project") == before
