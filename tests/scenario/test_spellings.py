"""Files as people type them mean the same as clean ones."""

import codecs
from pathlib import Path

import pytest

CLEAN = """\
name: café
world_size: 4
backend: nccl
determinism: "off"
timeout: 120
checks:
  - all_reduce: {ops: [avg]}
  - throughput: {min_samples_per_sec: 0.00001}
"""


def test_the_clean_file(read):
    (job,) = read(CLEAN)
    assert (job.name, job.world_size, job.backend, job.determinism.mode, job.timeout) == ("café", 4, "nccl", "off", 120)
    assert list(job.checks) == ["liveness", "all_reduce", "throughput"]
    assert job.checks["all_reduce"].ops == ["avg"]
    assert job.checks["throughput"].min_samples_per_sec == 1e-5


@pytest.mark.parametrize(
    "saved",
    [
        pytest.param(CLEAN.encode("utf-8-sig"), id="bom"),
        pytest.param(CLEAN.encode("utf-16"), id="utf-16"),
        pytest.param(codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"), id="utf-16-be"),
        pytest.param(CLEAN.encode("utf-16-le"), id="utf-16-without-bom"),
        pytest.param(CLEAN.encode("utf-16-be"), id="utf-16-be-without-bom"),
        pytest.param(CLEAN.encode("utf-32"), id="utf-32"),
        pytest.param(codecs.BOM_UTF32_BE + CLEAN.encode("utf-32-be"), id="utf-32-be"),
        pytest.param(codecs.BOM_UTF8 + CLEAN.encode("utf-8-sig"), id="two-boms"),
        pytest.param(CLEAN.replace("\n", "\r\n"), id="crlf"),
        pytest.param(CLEAN.replace("\n", "\r"), id="cr"),
        pytest.param(CLEAN.replace("\n", "  # note\n\n"), id="comments"),
        pytest.param(CLEAN.replace("é", "e\u0301"), id="decomposed-accent"),
        pytest.param(CLEAN.rstrip(), id="no-last-newline"),
        pytest.param(f"---\n{CLEAN}...\n", id="document-markers"),
        pytest.param(f"{CLEAN}---\n", id="empty-second-document"),
        pytest.param("".join(f"  {line}\n" for line in CLEAN.splitlines()), id="indented"),
    ],
)
def test_however_it_is_saved(read, saved):
    assert read(saved) == read(CLEAN)


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("nccl", "NCCL"),
        ("world_size", "world-size"),
        ("world_size", "World_Size"),
        ("4", '"4"'),
        ("4", "4.0"),
        ("0.00001", "1e-5"),
        ('"off"', "off"),
        ('"off"', "false"),
        ("[avg]", "[mean]"),
        ("[avg]", "AVG"),
        ("120", "120s"),
        ("120", "2m"),
        ("120", "2 minutes"),
        ("120", "1m60s"),
        ("all_reduce", "All-Reduce"),
        ("min_samples_per_sec", "min-samples-per-sec"),
        ("  - ", "  "),
        ("world_size: 4", "x-size: &size 4\nworld_size: *size"),
        ("world_size: 4", "x-a: &size 2\nx-b: &size 4\nworld_size: *size"),
        ("world_size: 4", "x-base: &base {world_size: 4, backend: gloo}\n<<: *base"),
    ],
)
def test_however_it_is_typed(read, clean, typed):
    assert clean in CLEAN
    assert read(CLEAN.replace(clean, typed)) == read(CLEAN)


@pytest.mark.parametrize(
    ("typed", "plain"),
    [
        ("backend: Gloo", "backend: gloo"),
        ("determinism: true", "determinism: strict"),
        ("determinism: {mode: warn}", "determinism: warn"),
        ("precision: 16", "precision: 16-mixed"),
        ("precision: BF16", "precision: bf16-mixed"),
        ("precision: 64", "precision: 64-true"),
        ("seed: 010", "seed: 10"),
        ("checks: parity", "checks: [parity]"),
        ("checks: replicas, parity", "checks: [replicas, parity]"),
        ("checks:\n  - parity:", "checks: [parity]"),
        ("workload: train.py", "workload: {script: train.py}"),
        ("env:\n  # A: 1\nseed: 0", "seed: 0"),
        ("faults: {kind: kill, rank: 1}", "faults: [{kind: kill, rank: 1, step: 1}]"),
    ],
)
def test_short_forms(read, typed, plain):
    assert read(typed) == read(plain)


def test_defaults_of_a_built_in_workload(read):
    (job,) = read("{}")
    assert (job.name, job.world_size, job.backend, job.seed, job.timeout) == ("s", 2, "gloo", 0, 120)
    assert (job.workload.name, job.workload.steps, job.determinism.mode) == ("mlp", 20, "strict")
    assert list(job.checks) == ["liveness", "all_reduce", "replicas", "repeatable", "parity", "throughput"]


def test_defaults_of_a_script(read):
    (job,) = read("workload: train.py")
    assert (job.workload.script, job.workload.steps, job.determinism.mode) == (Path.cwd() / "train.py", 20, "off")
    assert list(job.checks) == [
        "liveness",
        "replicas",
        "repeatable",
        "parity",
        "data",
        "finite",
        "updates",
        "randomness",
        "evaluation",
        "files",
        "resume",
        "throughput",
    ]


def test_the_default_batch_suits_every_world_size(read):
    jobs = read(f"world_size: {list(range(1, 65))}")
    assert [job.workload.global_batch % job.world_size for job in jobs] == [0] * 64


def test_the_long_form_of_determinism(read):
    (job,) = read('determinism: {mode: strict, cublas_workspace: ":16:8", launch_blocking: true}')
    assert job.determinism.model_dump() == {"mode": "strict", "cublas_workspace": ":16:8", "launch_blocking": True}


def test_arguments_and_variables_stay_as_typed(read):
    (job,) = read(
        "workload: {script: train.py, args: [1e-5, no, 1.10, 010, null, {seed}]}\nenv: {my-Var: 1.10, B: off}"
    )
    assert job.workload.args == ("1e-5", "no", "1.10", "010", "null", "{seed}")
    assert job.env == {"my-Var": "1.10", "B": "off"}


def test_a_line_of_arguments_is_split_but_not_expanded(read):
    (job,) = read("workload:\n  script: train.py\n  args: --tag 'a b' $HOME *")
    assert job.workload.args == ("--tag", "a b", "$HOME", "*")
