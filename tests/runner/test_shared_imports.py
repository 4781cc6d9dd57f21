"""A fork server imports a script's packages for all its ranks, unless that could change what they do."""

import itertools
import os
import re

import pytest
from training_script import script

pytestmark = pytest.mark.slow

NUMBERS = itertools.count()
# A call of os.getpid() would itself keep the import from being shared.
PREAMBLE = "import os, sys\nIMPORTED_IN = int(os.readlink('/proc/self'))\nVALUE = None\n"
SHOW = "print('seen', repr(package.VALUE), package.IMPORTED_IN == os.getpid(), flush=True)"


@pytest.fixture(scope="module")
def site_packages(tmp_path_factory):
    return tmp_path_factory.mktemp("site-packages", numbered=False)


@pytest.fixture
def with_package(run, planting, site_packages, monkeypatch):
    """Runs a script that imports a package with this source. Gives the result, and each rank's VALUE."""

    def check(source, before="", checks=("replicas",), files=None, **parts):
        name = f"package_{next(NUMBERS)}"
        (site_packages / f"{name}.py").write_text(PREAMBLE + source)
        python_path = os.pathsep.join([os.environ["PYTHONPATH"], str(site_packages)])
        monkeypatch.syspath_prepend(site_packages)
        text = f"import os\n{before}\nimport {name} as package\n" + script(**{"setup": SHOW} | parts)
        workload = {"script": "train.py", "args": ["--flag"]}
        scenario = {"workload": workload, "checks": list(checks), "env": {"PYTHONPATH": python_path}}
        ran = run(scenario, files={"train.py": text, **(files or {})})
        seen = [re.findall(r"seen (.*) (True|False)", ran.log(rank))[0] for rank in (0, 1)]
        ran.values = [value for value, _ in seen]
        ran.was_shared = [in_rank for _, in_rank in seen] == ["False", "False"]
        return ran

    return check


@pytest.fixture(autouse=True)
def one_folder(monkeypatch):
    """A scenario with `env` gets fork servers for its own folder. These tests have no relative path, and share them."""
    monkeypatch.setattr("harness.launch.fork_server_pool._working_folder", lambda job_env: None)


def test_a_plain_package_is_imported_once_and_its_output_is_kept(with_package):
    ran = with_package("print('hello'); os.environ['SET_ON_IMPORT'] = 'yes'", end="assert os.environ['SET_ON_IMPORT']")
    ran.passed("replicas")
    assert (ran.was_shared, ran.log(1).count("hello")) == (True, 1)


def test_sharing_can_be_switched_off(with_package, monkeypatch):
    monkeypatch.setenv("HARNESS_SHARE_IMPORTS", "off")
    assert not with_package("").was_shared


def test_a_variable_that_the_script_sets_first_is_seen(with_package):
    ran = with_package("VALUE = os.environ.get('MODE')", before="os.environ['MODE'] = 'fast'")
    assert (ran.values, ran.was_shared) == (["'fast'"] * 2, True)


def test_imports_after_other_work_stay_in_the_ranks(with_package):
    ran = with_package("VALUE = os.environ.get('MODE')", before="os.environ['MODE'] = os.environ['RANK']")
    assert (ran.values, ran.was_shared) == (["'0'", "'1'"], False)


@pytest.mark.parametrize(
    ("source", "why", "values"),
    [
        ("VALUE = int(os.getenv('RANK'))", "reads the variable RANK", ["0", "1"]),
        ("VALUE = int(dict(os.environ)['LOCAL_RANK'])", "variable", ["0", "1"]),
        ("VALUE = sys.argv[1]", "reads the command line", ["'--flag'"] * 2),
        ("VALUE = os.path.exists('train.py')", "looks for train.py", ["True"] * 2),
        ("VALUE = 'train.py' in os.listdir(os.getcwd())", "asks for the current folder", ["True"] * 2),
        ("import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()", "thread", None),
        ("import subprocess; subprocess.run('true')", "starts a process", None),
        ("kept = open(sys.executable, 'rb')", "keeps a file", None),
        ("open('written', 'w').close()", "writes a file", None),
        ("import torch; torch.manual_seed(3); VALUE = torch.initial_seed()", "global generator", ["3", "3"]),
        ("import random; random.seed(3)", "seeds Python's", None),
        ("import numpy; kept = numpy.random.default_rng()", "draws random numbers", None),
        ("import torch; torch.backends.cudnn.benchmark = True", "torch's settings", None),
    ],
)
def test_an_import_that_would_differ_runs_in_each_rank(with_package, source, why, values):
    ran = with_package(source)
    ran.passed("replicas")
    assert (ran.was_shared, ran.values) == (False, values or ["None"] * 2)
    assert why in ran.log(0) + ran.log(1)


def test_a_module_beside_the_script_wins_as_it_would(with_package):
    source = "try:\n    from optional_plugin import VALUE\nexcept ImportError:\n    pass"
    assert with_package(source, files={"optional_plugin.py": "VALUE = 7"}).values == ["7", "7"]


def test_an_unseeded_generator_of_a_package_still_breaks_repeatability(with_package):
    noisy = "loss = F.cross_entropy(model(x), y) * package.kept.random()"
    ran = with_package("import random; kept = random.Random()", checks=["repeatable"], loss=noisy)
    assert (ran.was_shared, ran.finding("repeatable").step) == (True, 1)


@pytest.mark.parametrize(
    ("source", "why"),
    [
        ("import random; VALUE = random.randrange(2**60)", "draws random numbers"),
        ("from random import random; VALUE = random()", "draws random numbers"),
        ("import random; VALUE = random.Random().random()", "draws random numbers"),
        ("import secrets; VALUE = secrets.randbits(60)", "draws random numbers"),
        ("import uuid; VALUE = uuid.uuid4().hex", "draws random numbers"),
        ("import numpy; VALUE = numpy.random.default_rng().random()", "draws random numbers"),
        ("from time import time_ns; VALUE = time_ns()", "reads the clock"),
        ("from datetime import datetime; VALUE = datetime.now()", "reads the clock"),
        ("import time; VALUE = time.strftime('%H%M'), os.readlink('/proc/self')", "reads the clock"),
        ("VALUE = os.getpid()", "asks for its process id"),
    ],
)
def test_a_value_that_differs_in_each_process_is_not_shared(with_package, source, why):
    ran = with_package(source)
    assert (ran.was_shared, len(set(ran.values))) == (False, 2)
    assert why in ran.log(0)
    assert "each rank runs" in ran.log(0)  # the frameworks' tests take the absence of these words for sharing


def test_a_seed_that_a_package_draws_breaks_repeatability_though_the_ranks_agree_on_it(with_package):
    agree = "seed = torch.tensor(package.VALUE); dist.all_reduce(seed, dist.ReduceOp.MAX)"
    loss = "loss = F.cross_entropy(model(x), y) * (1 + seed / 2**31)"
    source = "import random; VALUE = random.randrange(2**31)"
    ran = with_package(source, checks=["repeatable"], setup=f"{SHOW}; {agree}", loss=loss)
    assert ran.finding("repeatable").step == 1


def test_a_seeded_generator_and_a_line_of_a_log_are_shared(with_package):
    source = "import logging, random, time; logging.warning(time.strftime('%Y')); VALUE = random.Random(1).randrange(9)"
    ran = with_package(source)
    assert (ran.was_shared, ran.values) == (True, ["2", "2"])


def test_what_compiled_code_draws_on_import_still_differs_between_two_ranks(with_package):
    optimizer = "optimizer = torch.optim.SGD(model.parameters(), lr=package.VALUE)"
    ran = with_package("import torch; VALUE = torch.Generator().seed() % 999983 / 1e7", optimizer=optimizer)
    assert (ran.was_shared, ran.finding("replicas").step) == (True, 1)


def test_functions_that_a_package_imported_by_name_are_still_watched(with_package):
    ran = with_package("from torch import save", checks=["files"], end="package.save(net.state_dict(), 'model.pt')")
    assert ran.was_shared
    assert "model.pt" in ran.job.check("files").findings[0].message


def test_each_rank_gets_its_own_temporary_folder_of_a_known_package(with_package):
    setup = "import wandb; package.VALUE = wandb.Artifact._TMP_DIR.name; assert os.path.isdir(package.VALUE); " + SHOW
    ran = with_package("import wandb", setup=setup)
    assert ran.passed("replicas") and ran.was_shared and len(set(ran.values)) == 2


def test_what_a_known_package_draws_advances_a_generator_that_the_harness_seeded(run, monkeypatch):
    def draws(choice):
        monkeypatch.setenv("HARNESS_SHARE_IMPORTS", choice)
        scenario = {"workload": {"script": "train.py", "preseed": True}, "checks": ["replicas"]}
        ran = run(scenario, files={"train.py": "import rich.style\n" + script(setup="print('drew', random.random())")})
        assert "each rank runs" not in ran.log(0)
        return re.findall(r"drew \S+", ran.log(0))[0]

    assert draws("on") == draws("off")


def test_a_known_package_may_look_for_a_folder_of_the_project(with_package):
    setup = "package.VALUE = package.known.PATH_TO_TRANSFORMERS.parent.is_dir(); " + SHOW
    source = "import importlib; known = importlib.import_module('transformers.utils.auto_docstring')"
    ran = with_package(source, files={"src/model.py": ""}, setup=setup)
    assert (ran.was_shared, ran.values) == (True, ["True", "True"])
