"""The real Lightning, Accelerate and transformers. Each run imports them anew, so the tests share few checks."""

from pathlib import Path

import pytest

FRAMEWORKS = Path(__file__).parents[1] / "frameworks"


@pytest.fixture
def check(run):
    def check_script(name, *args, checks=("replicas", "parity", "data", "finite"), without=()):
        source = (FRAMEWORKS / f"{name}.py").read_text()
        for text in without:
            assert text in source
            source = source.replace(text, "")
        scenario = {"workload": {"script": "train.py", "args": args}, "checks": checks, "timeout": "5m"}
        return run(scenario, files={"train.py": source})

    return check_script


def test_lightning_trainer(check):
    check("lightning_trainer").passed("parity")


def test_fabric(check):
    check("fabric_loop").passed("parity")


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("fabric_loop", 'accelerator="cpu", strategy="ddp", devices=int(os.environ.get("WORLD_SIZE", 1))'),
        ("lightning_trainer", 'accelerator="cpu", strategy=a.strategy, devices=a.devices, '),
    ],
)
def test_bare_lightning_objects_join_the_job(check, name, arguments):
    check(name, checks=["replicas"], without=[arguments]).passed("replicas")


def test_accelerate_with_its_own_shuffle(check):
    check("accelerate_loop", "--no-cpu-flag").passed("parity")


def test_transformers_trainer_with_dropout(check):
    assert "dropout" not in check("hf_trainer", "--dropout", "0.1", "--ragged").passed("parity")


def test_transformers_trainer_without_token_average_fails(check):
    finding = check("hf_trainer", "--ragged", "--no-token-average", checks=["parity"]).finding("parity")
    assert (finding.step, "Rank 0 divides its loss by" in finding.hint) == (1, True)
