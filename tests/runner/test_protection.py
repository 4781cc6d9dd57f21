"""The user's files, at each level of protection."""

import functools
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import contextmanager
from pathlib import Path

import precious_project
import pytest
from training_script import script

from harness.checks.catalog import CHECKS
from harness.progress import Progress
from harness.runner import run_jobs
from harness.sandbox import landlock
from harness.scenario import load_jobs, script_job

LEVELS = ("overlay", "landlock", "none")
NOBODY = (1234, 4321) if os.getuid() == 0 else (os.getuid(), os.getgid())
OTHER_GROUP = 5678


def messages(job):
    return "\n".join(f"{check.name}: {check.message}" for check in job.checks)


def require(level):
    """An ordinary user cannot have an overlay where user namespaces are denied, as on Ubuntu 24.04."""
    if level == "overlay" and not has_overlays():
        pytest.skip("needs root or user namespaces")


@functools.cache
def has_overlays():
    return subprocess.run(["unshare", "--mount", *["--map-root-user"] * bool(os.getuid()), "true"]).returncode == 0


class Told(Progress):
    def __init__(self):
        self.events = []

    def exposed(self):
        self.events.append("exposed")

    def stepped(self, step, seconds_left):
        self.events.append(step)


@pytest.fixture
def check(launcher, tmp_path, monkeypatch, planting):
    """check(level, *arguments) is `harness check train.py` in the folder `project`, with its default results."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")

    def command(level, *arguments, progress=None, jobs=None, checks=("repeatable", "parity"), **options):
        require(level)
        monkeypatch.setenv("HARNESS_PROTECTION", level)
        jobs = jobs or script_job("train.py", arguments, CHECKS, checks=checks, **options)
        (job,) = run_jobs(jobs, out=None, launcher=launcher, progress=progress)[0].jobs
        assert job.files is None or job.files.protection == level
        return job

    return command


@pytest.fixture
def elsewhere():
    """A folder that shares no parent but / with the project, so that nothing protects it by chance."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        yield Path(folder)


@pytest.mark.slow
@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.every_case
def test_script_saves_rotates_and_reloads_and_no_file_changes(check, level):
    precious_project.make(Path.cwd())
    before, told = precious_project.contents(Path.cwd()), Told()
    for _ in range(2):  # the second finds the first one's results beside the script's own
        job = check(level, progress=told)
        assert (job.status, job.files.outside_writes) == ("pass", []), messages(job)
    assert precious_project.contents(Path.cwd()) == before
    assert told.events[0] == ("exposed" if level == "none" else 1)


@pytest.mark.slow
@pytest.mark.parametrize("level", LEVELS)
def test_the_same_in_a_folder_whose_path_only_the_script_knows(check, level, elsewhere):
    precious_project.make(elsewhere / "real")
    before = precious_project.contents(elsewhere / "real")
    Path("train.py").write_text(script(setup=precious_project.ordinary_use(repr(str(elsewhere / "real")))))
    job = check(level)
    assert job.status == "pass", messages(job)
    assert precious_project.contents(elsewhere / "real") == before


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize(
    "folder",
    ["sys.argv[1]", "os.environ['OUT']", "os.path.expanduser('~/new')", "'../new'", "'/dev/shm/harness-test'"],
)
def test_a_new_folder_is_gone_after_each_run(check, level, folder, elsewhere, tmp_path):
    end = f"""
        import shutil
        from pathlib import Path
        if rank == 0:
            assert not os.path.exists(out := {folder}), "an earlier run left this"
            for _ in range(2):
                shutil.rmtree(out, ignore_errors=True)
                Path(out, "a/b").mkdir(parents=True)
                Path(out, "c/d").unlink(missing_ok=True)
                shutil.rmtree(f"{{out}}/a")
                torch.save(step, f"{{out}}/last.pt")
            assert torch.load(f"{{out}}/last.pt") == step and os.listdir(out) == ["last.pt"]
    """
    Path("train.py").write_text(script(end=end))
    variables = [f"env.OUT={elsewhere}/new", f"env.HOME={elsewhere}"] if "'OUT'" in folder or "~" in folder else []
    job = check(level, f"{elsewhere}/new", overrides=variables)
    assert job.status == "pass", messages(job)
    assert not any(path.exists() for path in (elsewhere / "new", tmp_path / "new", Path("/dev/shm/harness-test")))


@pytest.mark.parametrize("level", LEVELS)
def test_script_beside_the_scenario_s_folder_is_protected_too(check, level, monkeypatch):
    for name, text in {"ci/s.yaml": "workload: ../train.py\nchecks: [replicas]", "checkpoints/last.pt": "mine"}.items():
        Path(name).parent.mkdir()
        Path(name).write_text(text)
    Path("train.py").write_text(script(end="torch.save({}, os.path.dirname(__file__) + '/checkpoints/last.pt')"))
    monkeypatch.chdir("ci")
    assert check(level, jobs=load_jobs(["s.yaml"], CHECKS)).status == "pass"
    assert Path("../checkpoints/last.pt").read_text() == "mine"


@pytest.mark.parametrize("level", LEVELS)
def test_the_script_sees_the_user_s_files_as_they_are(check, level, elsewhere):
    for folder in (Path("data/a"), elsewhere / "data/a"):
        folder.mkdir(parents=True)
        (folder / "large.bin").write_bytes(precious_project.LARGE)
        (folder.parent / "CACHEDIR.TAG").touch()  # so that the mirror does not copy it beforehand
        (folder.parent / "link").symlink_to("a")
    setup = f"""
        from pathlib import Path
        for data in (Path("data"), Path({str(elsewhere / "data")!r})):
            (data / f"log-{{rank}}").write_text("new")
            assert [path.relative_to(data).parts for path in data.rglob("*.bin")] == [("a", "large.bin")]
            assert (str(data / "a"), [], ["large.bin"]) in os.walk(data)
            assert not (data / "a").is_symlink() and os.readlink(data / "link") == "a"
            assert np.fromfile(data / "link/large.bin", "u1").size == (data / "a/large.bin").lstat().st_size > 10**6
            np.savetxt(data / f"numbers-{{rank}}", [1]); assert np.loadtxt(data / f"numbers-{{rank}}") == 1
    """
    Path("train.py").write_text(script(setup=setup))
    job = check(level, checks=["finite"])
    assert job.status == "pass", messages(job)


OTHER_PROGRAM = "import subprocess; subprocess.run(['cp', __file__, {!r}], check=True)"
CAUGHT = "os.system('echo new > {}')"
NATIVE = "import ctypes; libc = ctypes.CDLL(None); libc.truncate(b'{0}', ctypes.c_long(0)) and libc.perror(b'{0}')"


@pytest.mark.parametrize("write", [OTHER_PROGRAM, CAUGHT, NATIVE], ids=["a program", "an ignored error", "C"])
def test_overlay_takes_writes_that_python_never_sees(check, write, elsewhere):
    (mine := elsewhere / "mine.pt").write_text("mine")
    Path("train.py").write_text(script(end=f"{write.format(str(mine))}\nassert open({str(mine)!r}).read() != 'mine'"))
    job = check("overlay")
    assert (job.status, mine.read_text()) == ("pass", "mine"), messages(job)


@pytest.mark.parametrize(
    ("level", "write"),
    [
        *(("landlock", write) for write in (OTHER_PROGRAM, CAUGHT, NATIVE)),
        ("landlock", "os.system('chmod 0 {0}; touch {0}')"),
        ("landlock", "open({0!r} + '2', 'w'); import subprocess; subprocess.run(['cat', {0!r} + '2'], check=True)"),
        ("landlock", "import subprocess; subprocess.run(['cp', __file__, {!r}], check=True, capture_output=True)"),
        *(("none", write) for write in (OTHER_PROGRAM, CAUGHT, "import io; io.FileIO({!r}, 'w')")),
    ],
)
def test_write_that_cannot_be_redirected_is_refused_and_explained(check, level, write, elsewhere):
    (mine := elsewhere / "mine.pt").write_text("mine")
    Path("train.py").write_text(script(end=write.format(str(mine))))
    changed_at, job = mine.stat().st_ctime_ns, check(level)
    assert (job.status, job.check("parity").reason) == ("unverified", "write_refused"), messages(job)
    assert (mine.read_text(), mine.stat().st_ctime_ns) == ("mine", changed_at)
    assert level == "none" or "--allow-write" in job.check("parity").findings[0].hint


@pytest.mark.parametrize("level", LEVELS)
def test_a_program_cannot_remove_data_in_shared_memory(check, level):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as staged:
        Path(staged, "data").touch()
        Path("train.py").write_text(script(end=f"os.system('rm -rf {staged}')"))
        status = check(level, checks=["finite"]).status
        assert (status, os.listdir(staged)) == ("pass" if level == "overlay" else "unverified", ["data"])


@pytest.mark.parametrize("level", LEVELS)
def test_a_spawned_helper_is_inside_the_view_too(check, level, elsewhere):
    (mine := elsewhere / "mine.pt").write_text("mine")
    end = f"""
        from pathlib import Path
        del sys.modules["__main__"].__file__  # or the helper would import the script, and train
        helper = torch.multiprocessing.get_context("spawn").Process(target=Path({str(mine)!r}).write_text, args=["new"])
        if rank == 0:
            helper.start(); helper.join()
            assert open({str(mine)!r}).read() == "new"
    """
    Path("train.py").write_text(script(end=end))
    job = check(level, checks=["finite"])
    assert (job.status, mine.read_text()) == ("pass", "mine"), messages(job)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("said", ["git@host: Permission denied (publickey).", "Permission denied: /proc/1/mem"])
def test_a_crash_after_some_other_refusal_is_a_failure(check, level, said):
    Path("train.py").write_text(script(end=f"print({said!r}); 1 / 0"))
    assert check(level, checks=["finite"]).check("liveness").reason == "rank_raised"


@pytest.mark.parametrize("level", LEVELS)
def test_allowed_writes_are_real_and_listed(check, level, elsewhere):
    (elsewhere / "mine.pt").write_text("mine")
    end = f"for path in ('logs/a', '{elsewhere}/new/b', '{elsewhere}/mine.pt'): open(path, 'w').write('new')"
    Path("train.py").write_text(script(end=end))
    job = check(level, checks=["finite"], allow_write=["logs", str(elsewhere / "new")])
    assert job.status == "pass", messages(job)
    assert job.files.outside_writes == [str(Path("logs").absolute()), str(elsewhere / "new")]
    assert [path.read_text() for path in (Path("logs/a"), elsewhere / "new/b", elsewhere / "mine.pt")] == [
        "new",
        "new",
        "mine",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("level", LEVELS)
def test_temporary_files_and_shared_memory_are_removed(check, level, elsewhere):
    setup = f"""
        import tempfile
        from multiprocessing import shared_memory
        torch.multiprocessing.set_sharing_strategy("file_system")
        shared, block = torch.ones(9).share_memory_(), shared_memory.SharedMemory(create=True, size=9)
        made = [tempfile.mkdtemp(), "/dev/shm/" + block.name]
        made += [f"/dev/shm/{{name}}" for name in os.listdir("/dev/shm") if name.startswith(f"torch_{{os.getpid()}}_")]
        print(" ".join(made) + "\\n", end="", file=open({str(elsewhere / "made.txt")!r}, "a"), flush=True)
    """
    Path("train.py").write_text(script(setup=setup, epochs=100))
    assert check(level, allow_write=[str(elsewhere)]).status == "pass"
    made = (elsewhere / "made.txt").read_text().split()
    assert len(made) >= 3 * 6
    assert [path for path in made if os.path.exists(path)] == []


def test_without_the_kernel_s_help_the_script_runs_only_on_request(check, monkeypatch):
    monkeypatch.setattr(landlock, "version", lambda: 0)
    Path("train.py").write_text(script())
    assert check("landlock").check("parity").reason == "not_protected"
    assert check("none").status == "pass"


def test_the_user_s_own_link_named_latest_stays(check):
    Path("results/best").mkdir(parents=True)
    Path("results/latest").symlink_to("best")
    Path("train.py").write_text(script())
    check("overlay", checks=["finite"])
    assert os.readlink("results/latest") == "best"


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


@contextmanager
def ordinary_user():
    """A home folder with a `project` in it, and a function that runs `harness check train.py` there as its owner."""
    with tempfile.TemporaryDirectory() as name:  # pytest's own folders are closed to other users
        home = Path(name)
        (home / "project").mkdir()
        for folder in (home, home / "project"):
            os.chown(folder, *NOBODY)
        python = copy_of_python(home / "python")

        def check(level, *arguments, mount=None, **variables):
            """`mount` is a shell command that root runs first, in a mount namespace of the check's own."""
            command = [python, "-m", "harness", "check", "--checks", "repeatable", "train.py", *arguments]
            if os.getuid() == 0:
                user = [f"--reuid={NOBODY[0]}", f"--regid={NOBODY[1]}", f"--groups={OTHER_GROUP}"]
                command = ["setpriv", *user, *command]
            if mount:
                command = ["unshare", "--mount", "sh", "-c", f'{mount} && exec "$@"', "sh", *command]
            own = {"HOME": name, "USER": "nobody", "HARNESS_PROTECTION": level, "LD_LIBRARY_PATH": f"{name}/python/lib"}
            environment = os.environ | own | variables
            return subprocess.run(command, cwd=home / "project", env=environment, capture_output=True, text=True)

        yield home, check


needs_root = pytest.mark.skipif(os.getuid() != 0, reason="only root can set up another group, or a mount")


@pytest.mark.slow
@pytest.mark.parametrize("level", ["overlay", "landlock"])
def test_ordinary_user_with_scratch_space_inside_the_project(level):
    require(level)
    with ordinary_user() as (home, check):
        (home / "project/tmp").mkdir()
        precious_project.make(home / "project", NOBODY)
        before = precious_project.contents(home / "project")
        done = check(level, TMPDIR=str(home / "project/tmp"))
        assert done.returncode == 0, done.stdout + done.stderr
        assert {"overlay": "An overlay protected", "landlock": "Landlock protected"}[level] in done.stdout
        assert precious_project.contents(home / "project") == before


@needs_root
@pytest.mark.slow
@pytest.mark.parametrize("obstacle", ["another group", "a mount below the project"])
def test_ordinary_user_where_an_overlay_does_not_suit(obstacle, elsewhere):
    elsewhere.chmod(0o755)
    precious_project.make(elsewhere / "real", (NOBODY[0], OTHER_GROUP if obstacle == "another group" else NOBODY[1]))
    before = precious_project.contents(elsewhere / "real")
    with ordinary_user() as (home, check):
        (home / "project/train.py").write_text(script(setup=precious_project.ordinary_use("sys.argv[1]")))
        mount = None if obstacle == "another group" else "mkdir data && mount -t tmpfs none data"
        done = check("overlay", str(elsewhere / "real"), mount=mount)
    assert done.returncode == 0, done.stdout + done.stderr
    assert precious_project.contents(elsewhere / "real") == before


@needs_root
@pytest.mark.slow
@pytest.mark.parametrize("level", ["overlay", "landlock"])
def test_a_folder_that_the_user_may_not_write_to_fails_as_it_would_for_real(level, elsewhere):
    elsewhere.chmod(0o755)
    with ordinary_user() as (home, check):
        (home / "project/train.py").write_text(script(end="open(sys.argv[1] + '/last.pt', 'w')"))
        done = check(level, str(elsewhere))
    assert (done.returncode, "PermissionError" in done.stdout) == (1, True), done.stdout + done.stderr


@needs_root
@pytest.mark.slow
@pytest.mark.parametrize("level", ["overlay", "landlock"])
@pytest.mark.parametrize(
    ("options", "end"),
    [
        ("size=20m", "torch.save(torch.ones(10**7), 'last.pt')"),
        ("noexec", "ctypes.CDLL(shutil.copy(xxhash._xxhash.__file__, os.environ['TRITON_CACHE_DIR'] + str(rank)))"),
    ],
    ids=["full", "noexec"],
)
def test_a_scratch_disk_that_does_not_suit_is_no_fault_of_the_script(level, options, end):
    with ordinary_user() as (home, check):
        (home / "project/train.py").write_text(script(setup="import ctypes, shutil, xxhash", end=end))
        (home / "disk").mkdir()
        done = check(level, mount=f"mount -t tmpfs -o {options} none {home}/disk", TMPDIR=f"{home}/disk")
    assert (done.returncode, ":no_scratch_space]" in done.stdout) == (3, True), done.stdout + done.stderr


@needs_root
@pytest.mark.slow
@pytest.mark.every_case
@pytest.mark.parametrize("file_system", ["ramfs", "tmpfs"])  # ramfs has no extended attributes
def test_an_existing_folder_can_be_renamed_and_made_anew(file_system):
    end = "if rank == 0: Path('old').rename('kept'); os.mkdir('old'); assert os.listdir('kept') > os.listdir('old')"
    with ordinary_user() as (home, check):
        (home / "project/train.py").write_text(script(setup="from pathlib import Path", end=end))
        for path in (home / "disk", home / "project/old", home / "project/old/step-1"):
            path.mkdir()
            os.chown(path, *NOBODY)
        mount = f"mount -t {file_system} -o mode=777 none {home}/disk"
        done = check("overlay", mount=mount, TMPDIR=f"{home}/disk")
        assert (done.returncode, os.listdir(home / "project/old")) == (0, ["step-1"]), done.stdout + done.stderr
