"""The user's files, at each level of protection."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import precious_project
import pytest
from training_script import script

from harness.checks import CATALOG
from harness.progress import Progress
from harness.runner import run_jobs
from harness.scenario import load_jobs, script_job

LEVELS = ("overlay", "landlock", "none")
NOBODY = (1234, 4321) if os.getuid() == 0 else (os.getuid(), os.getgid())


class Told(Progress):
    def __init__(self):
        self.events = []

    def exposed(self, folders):
        self.events.append(sorted(folders))

    def stepped(self, step):
        self.events.append(step)


@pytest.fixture
def check(launcher, tmp_path, monkeypatch, planting):
    """check(level, *arguments) is `harness check train.py` in the folder `project`, with its default results."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")

    def command(level, *arguments, progress=None, jobs=None):
        monkeypatch.setenv("HARNESS_PROTECTION", level)
        jobs = jobs or script_job("train.py", arguments, CATALOG, checks=["repeatable", "parity"])
        (job,) = run_jobs(jobs, out=None, launcher=launcher, progress=progress)[0].jobs
        assert job.files.protection == level
        return job

    return command


@pytest.mark.slow
@pytest.mark.parametrize("level", LEVELS)
def test_script_saves_rotates_and_reloads_and_no_file_changes(check, level):
    precious_project.make(Path.cwd(), behind_python=level != "none")
    before, told = precious_project.contents(Path.cwd()), Told()
    for _ in range(2):  # the second finds the first one's results beside the script's own
        job = check(level, progress=told)
        assert (job.status, job.files.outside_writes) == ("pass", []), job.checks
    assert precious_project.contents(Path.cwd()) == before
    assert told.events[0] == (job.files.folders if level == "none" else 1)


@pytest.mark.parametrize("level", LEVELS)
def test_script_beside_the_scenario_s_folder_is_protected_too(check, level, monkeypatch):
    for name, text in {"ci/s.yaml": "workload: ../train.py\nchecks: [replicas]", "checkpoints/last.pt": "mine"}.items():
        Path(name).parent.mkdir()
        Path(name).write_text(text)
    Path("train.py").write_text(script(end="torch.save({}, os.path.dirname(__file__) + '/checkpoints/last.pt')"))
    monkeypatch.chdir("ci")
    assert check(level, jobs=load_jobs(["s.yaml"], CATALOG)).status == "pass"
    assert Path("../checkpoints/last.pt").read_text() == "mine"


@pytest.mark.parametrize("level", LEVELS)
def test_absolute_argument_into_the_project_stays_in_the_view(check, level):
    Path("out").mkdir()
    Path("train.py").write_text(script(end="torch.save({}, sys.argv[1].split('=')[1] + '/last.pt')"))
    assert check(level, f"--out={Path.cwd()}/out").status == "pass"
    assert os.listdir("out") == []


def test_overlay_also_covers_a_folder_with_files_that_an_argument_names(check, tmp_path):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/last.pt").write_text("mine")
    Path("train.py").write_text(script(end="torch.save({}, sys.argv[1])"))
    assert str(tmp_path / "runs") in check("overlay", str(tmp_path / "runs/last.pt")).files.folders
    assert (tmp_path / "runs/last.pt").read_text() == "mine"


@pytest.mark.parametrize(
    ("level", "write"),
    [
        ("landlock", "open({!r}, 'w')"),
        ("landlock", "torch.save({{}}, {!r})"),
        ("landlock", "import subprocess; subprocess.run(['cp', __file__, {!r}], check=True)"),
        ("none", "open({!r}, 'w')"),
    ],
)
def test_refused_write_is_explained_and_is_no_failure(check, level, write):
    Path("mine.pt").write_text("mine")
    Path("train.py").write_text(script(end=write.format(str(Path("mine.pt").absolute()))))
    job = check(level)
    assert (job.status, job.check("parity").reason) == ("unverified", "write_refused")
    assert "was refused, to protect your files" in job.check("parity").message
    assert Path("mine.pt").read_text() == "mine"


@pytest.mark.slow
@pytest.mark.parametrize("level", LEVELS)
def test_writes_elsewhere_are_listed_and_temporary_files_are_removed(check, level, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    setup = f"""
        import tempfile
        from multiprocessing import shared_memory
        torch.multiprocessing.set_sharing_strategy("file_system")
        shared, block = torch.ones(9).share_memory_(), shared_memory.SharedMemory(create=True, size=9)
        open(f"/dev/shm/harness-test-{{os.getpid()}}", "w")
        made = [tempfile.mkdtemp(), "/dev/shm/" + block.name, f"/dev/shm/harness-test-{{os.getpid()}}"]
        made += [f"/dev/shm/{{name}}" for name in os.listdir("/dev/shm") if name.startswith(f"torch_{{os.getpid()}}_")]
        print(*made, file=open({str(tmp_path / "elsewhere/made.txt")!r}, "a"), flush=True)
    """
    Path("train.py").write_text(script(setup=setup, epochs=100))
    assert check(level).files.outside_writes == [str(tmp_path / "elsewhere/made.txt")]
    made = (tmp_path / "elsewhere/made.txt").read_text().split()
    assert len(made) == 4 * 6
    assert [path for path in made if os.path.exists(path)] == []


def copy_of_python(folder):
    """This one may lie in root's home folder, which other users cannot enter."""
    shutil.copytree(
        sysconfig.get_path("stdlib"),
        folder / "lib" / Path(sysconfig.get_path("stdlib")).name,
        ignore=shutil.ignore_patterns("site-packages", "test", "config-*", "*.opt-?.pyc"),
    )
    for library in Path(sys.base_prefix).glob("lib/libpython*.so*"):
        shutil.copy(library, folder / "lib")
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    packages.mkdir()
    (packages / "project.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    (folder / "bin").mkdir()
    return shutil.copy(sys.executable, folder / "bin")


@pytest.mark.slow
@pytest.mark.parametrize("level", ["overlay", "landlock"])
def test_ordinary_user_with_scratch_space_inside_the_project(level):
    home = Path(tempfile.mkdtemp())  # pytest's own folders are closed to other users
    try:
        os.chown(home, *NOBODY)
        (home / "project/tmp").mkdir(parents=True)
        precious_project.make(home / "project", NOBODY)
        before = precious_project.contents(home / "project")
        own = {"HOME": str(home), "USER": "nobody", "TMPDIR": str(home / "project/tmp"), "HARNESS_PROTECTION": level}
        done = subprocess.run(
            [copy_of_python(home / "python"), "-m", "harness", "check", "--checks", "repeatable", "train.py"],
            cwd=home / "project",
            env=os.environ | own | {"LD_LIBRARY_PATH": str(home / "python/lib")},
            capture_output=True,
            text=True,
            **({"user": NOBODY[0], "group": NOBODY[1], "extra_groups": []} if os.getuid() == 0 else {}),
        )
        assert done.returncode == 0, done.stdout + done.stderr
        assert {"overlay": "An overlay protected", "landlock": "Landlock protected"}[level] in done.stdout
        assert precious_project.contents(home / "project") == before
    finally:
        shutil.rmtree(home)
