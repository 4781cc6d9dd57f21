"""`harness diff`, and the bases that it can start."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from engine import client, image  # noqa: F401
from small_gpt import FUSED_ATTENTION, SCALE_OFF, SCRIPT, commit, edited, git

from harness.checks.compare.revision import Revision
from harness.errors import Unverified
from harness.launch import dependencies

DIFF = "diff --steps 3 --out out --set checks.compare.aspects=weights"


def state_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and "out" not in path.parts}


def compare_check():
    return json.loads(Path("out/summary.json").read_text())["jobs"][0]["checks"][-1]


def test_an_edit_is_compared_with_head_and_the_repository_is_left_alone(harness, tmp_path):
    saves = "open('seen.txt', 'a').write(open('data/rate.txt').read())\n"
    commit(tmp_path, {"train.py": saves + SCRIPT, ".gitignore": "data\n"})
    commit(tmp_path, {"data/rate.txt": "untracked", "seen.txt": ""})
    Path("train.py").write_text(saves + edited(SCALE_OFF))
    git(tmp_path, "add", "train.py")
    before = state_of(tmp_path)
    ended = harness(f"{DIFF} train.py")
    assert ended.code == 1, ended
    assert "train.py:15: scores = scores * (1.02" in ended.out
    assert compare_check()["rerun"].startswith("harness diff --base=HEAD --steps 3")
    assert state_of(tmp_path) == before


def test_the_base_can_search_and_clear_untracked_folders(harness, tmp_path):
    uses_folders = (
        "import os, pathlib, shutil\n"
        "assert len(list(pathlib.Path('data').rglob('*.txt'))) == 1\n"
        "shutil.rmtree('saved') if os.environ['RANK'] == '0' else None\n"
    )
    commit(tmp_path, {"train.py": uses_folders + SCRIPT, "data/README": "", ".gitignore": "data/train\nsaved"})
    for name in ("data/train/cats/1.txt", "saved/last.pt"):
        Path(name).parent.mkdir(parents=True)
        Path(name).write_text("mine")
    before = state_of(tmp_path)
    ended = harness(f"{DIFF} train.py")
    assert ended.code == 0, ended
    assert state_of(tmp_path) == before


def test_other_arguments_need_no_repository(harness):
    ended = harness("diff --steps 5 --out out --base-args='--batch-size 4' train.py")
    assert ended.code == 0, ended
    assert compare_check()["message"].startswith("identical in 5 steps; time ")
    assert compare_check()["metrics"]["ratio/peak_memory_bytes"] > 0


@pytest.mark.parametrize(
    ("committed", "options", "message"),
    [
        (None, "", "no git repository was found"),
        ("train.py", "--base 1e5", "has no revision '1e5'"),
        ("train.py", "--base=--all", "has no revision '--all'"),
        ("other.py", "", "has no train.py"),
        (None, "--base-python nowhere/python", "there is no Python"),
        (None, f"--base-python {sys.executable} --base-image any", "only one of them"),
        (None, """--base-args="'open" """, "a quote is not closed"),
    ],
)
def test_a_base_that_does_not_exist_is_refused(harness, tmp_path, monkeypatch, committed, options, message):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    if committed:
        commit(tmp_path, {".gitignore": f"*.py\n!{committed}", committed: ""})
    ended = harness(f"diff {options} train.py")
    assert (ended.code, message in ended.err, "--set" in ended.err) == (2, True, False), ended


def test_a_base_that_crashes_is_unverified_and_bisect_skips_it(harness, tmp_path):
    commit(tmp_path, {"train.py": "raise ValueError('broken')"})
    Path("train.py").write_text(SCRIPT)
    git(tmp_path, "bisect", "start")
    ended = harness(f"{DIFF} train.py")
    assert (ended.code, compare_check()["reason"]) == (125, "base_failed"), ended
    assert "ValueError: broken" in compare_check()["message"]
    assert harness(f"{DIFF} --base none train.py").code == 128
    assert harness(f"{DIFF} absent.py").code == 125


IMPORTS_SCALE = edited(("(1 / math.sqrt(8))", "__import__('project').SCALE"))
# What `pip install -e` leaves behind, if it does not simply add the folder to the path.
FINDER = """\
import importlib.util, sys
class Finder:
    def find_spec(name, path, target=None):
        return importlib.util.spec_from_file_location(name, {file!r}) if name == "project" else None
sys.meta_path.append(Finder)
"""


@pytest.mark.slow
@pytest.mark.parametrize("how", [FINDER, "import sys; sys.path.insert(0, {folder!r})\n"], ids=["finder", "path"])
def test_the_base_imports_the_project_from_its_revision(harness, tmp_path, how):
    setup = how.format(file=str(tmp_path / "src/project/__init__.py"), folder=str(tmp_path / "src"))
    commit(tmp_path, {"train.py": setup + IMPORTS_SCALE, "src/project/__init__.py": "SCALE = 0.35"})
    Path("src/project/__init__.py").write_text("SCALE = 0.36")
    ended = harness(f"{DIFF} train.py")
    assert (ended.code, compare_check()["reason"]) == (1, "forward"), ended


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "code", "reason"),
    [("{path!r}", 3, "reads_work_tree"), ("sys.argv[1]", 1, "forward")],
    ids=["in the script", "as an argument"],
)
def test_an_absolute_path_does_not_give_the_base_the_new_file(harness, tmp_path, source, code, reason):
    path = str(tmp_path / "scale.txt")
    script = edited(("(1 / math.sqrt(8))", f"float(open({source.format(path=path)}).read())"))
    commit(tmp_path, {"train.py": script, "scale.txt": "0.35"})
    Path(path).write_text("0.36")
    ended = harness(f"{DIFF} train.py {path}")
    assert (ended.code, compare_check()["reason"]) == (code, reason), ended


def test_a_checkout_has_the_revision_s_code_and_today_s_data(tmp_path):
    project, library = tmp_path / "project", tmp_path / "library"
    commit(library, {"layers.py": "old"})
    commit(project, {"train.py": "old", "gone.py": "old", ".gitignore": "*.bin", ".gitattributes": "* export-ignore"})
    git(project, "-c", "protocol.file.allow=always", "submodule", "add", str(library), "library")
    base = commit(project, {"data/prepare.py": "old"})
    (project / "gone.py").unlink()
    commit(project / "library", {"layers.py": "new"})
    commit(project, {"train.py": "new", "added/model.py": "new"})
    for name in ("data/train.bin", "../shared.bin", "untracked.py", "notes.txt"):
        (project / name).write_text("today")
    with Revision.find(base, project).checked_out() as checkout:
        tree = Path(checkout.path_of(str(project)))
        for name in ("train.py", "gone.py", "data/prepare.py", "library/layers.py"):
            assert (tree / name).read_text() == "old"
        for name in ("data/train.bin", "../shared.bin", "notes.txt"):
            assert (tree / name).read_text() == "today"
        assert not (tree / "untracked.py").exists()
        assert not (tree / "added/model.py").exists()
    assert not tree.exists()
    assert (project / "data/train.bin").read_text() == "today"


@pytest.mark.slow
def test_another_python_needs_nothing_of_the_harness_s(harness, tmp_path_factory):
    venv = tmp_path_factory.mktemp("old")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    packages = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": venv}))
    left_out = ("__editable__", "distributed_harness", "harness", "pydantic", "xxhash", "wrapt", "safetensors")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(left_out):
            (packages / entry.name).symlink_to(entry)
    before = sorted(os.listdir(packages))
    Path("train.py").write_text(edited(("0.999", f"0.99 if sys.prefix == {str(venv)!r} else 0.999")))
    ended = harness(f"{DIFF} --base-python {venv} train.py")
    assert ended.code == 1, ended
    assert "betas is (0.9, 0.999), and (0.9, 0.99) in the base" in compare_check()["message"]
    assert sorted(set(os.listdir(packages)) - {"__pycache__"}) == [name for name in before if name != "__pycache__"]


@pytest.mark.parametrize(
    ("output", "message"),
    [("[[3, 9], null, {}]", "has Python 3.9"), ('[[3, 12], "abi", {}]', "has no torch"), ("oops", "did not run")],
)
def test_an_environment_in_which_no_rank_could_run_is_named(output, message):
    with pytest.raises(Unverified, match=message):
        dependencies.Environment.read("it", output)


@pytest.mark.slow
@pytest.mark.nightly
def test_the_base_can_run_in_an_image(harness, tmp_path, image):  # noqa: F811
    commit(
        tmp_path, {"train.py": edited(("P, PARTS", "assert __import__('os').uname().nodename == 'node-0'\nP, PARTS"))}
    )
    Path("train.py").write_text(edited(FUSED_ATTENTION))
    ended = harness(f"{DIFF} --base HEAD --base-image {image} train.py")
    assert ended.code == 0, ended
    assert compare_check()["message"].startswith("equal up to rounding")


@pytest.mark.slow
@pytest.mark.nightly
def test_git_bisect_finds_the_commit_that_changed_the_training(tmp_path):
    good = commit(tmp_path, {"train.py": SCRIPT, ".gitignore": "out"})
    commit(tmp_path, {"train.py": edited(FUSED_ATTENTION)})
    bad = commit(tmp_path, {"train.py": edited(FUSED_ATTENTION, ("F.gelu", "F.silu"))})
    commit(tmp_path, {"notes.txt": ""})
    git(tmp_path, "bisect", "start", "HEAD", good)
    printed = git(tmp_path, "bisect", "run", sys.executable, "-m", "harness", *DIFF.split(), "--base", good, "train.py")
    assert f"{bad} is the first bad commit" in printed
