"""Runs that start side by side. The script notes in its log when each of its runs began and ended."""

import re

import pytest

from harness.errors import UsageError
from harness.launch import limits

pytestmark = pytest.mark.slow

CLOCKED = {
    "setup": "print('began', time.monotonic(), flush=True); time.sleep(0.5)",
    "before": "if step == 2: print('trained', time.monotonic(), flush=True)",
}


@pytest.fixture
def parallel(train, monkeypatch):
    def check(count, checks=None, allow_write=(), **parts):
        monkeypatch.setenv("HARNESS_PARALLEL_RUNS", str(count))
        return train(checks, {"workload": {"script": "train.py", "steps": 3}, "allow_write": allow_write}, **parts)

    return check


def overlapping(ran):
    spans = re.findall(r"run '(.*?)'.\nbegan (\S+)\ntrained (\S+)", ran.log(0))
    times = {name: (float(began), float(trained)) for name, began, trained in spans}
    assert len(times) > 2
    return {
        name
        for name, (began, ended) in times.items()
        if any(other != name and began < end and start < ended for other, (start, end) in times.items())
    }


def findings(ran):
    return [
        (check.name, check.status, [(one.code, one.step, one.tensor) for one in check.findings])
        for check in ran.job.checks
    ]


def test_independent_runs_overlap(parallel):
    ran = parallel(3, ["repeatable", "parity", "data"], **CLOCKED)
    assert ran.summary.exit_code == 0, ran
    assert overlapping(ran) >= {"rerun", "copies", "short epochs", "rerun, short epochs", "copies, short epochs"}


def test_a_timed_run_waits_for_the_others(parallel):
    compare = {"compare": {"against": "train.py", "aspects": ["weights"]}}
    ran = parallel(3, [compare, "repeatable", "parity"], **CLOCKED)
    assert ran.summary.exit_code == 0, ran
    assert {name.removesuffix(", short epochs") for name in overlapping(ran)} == {"rerun", "recording", "short epochs"}


def test_the_verdict_is_that_of_one_run_at_a_time(parallel):
    faulty = CLOCKED | {"backward": "(loss / world).backward()", "epoch": ""}
    alone, together = parallel(1, **faulty), parallel(3, **faulty)
    assert (overlapping(alone), len(overlapping(together))) == (set(), 3)
    assert {check.name for check in alone.job.checks if check.status == "fail"} == {"parity", "data"}
    assert alone.job.environment["weights_digest"] == together.job.environment["weights_digest"]
    assert findings(alone) == findings(together)


def test_a_script_whose_writes_are_real_runs_alone(parallel, tmp_path):
    ran = parallel(
        3,
        ["repeatable", "parity", "data"],
        [str(tmp_path)],
        **CLOCKED,
        epoch=f"open({str(tmp_path / 'log')!r}, 'a'); sampler.set_epoch(epoch)",
    )
    assert (ran.summary.exit_code, overlapping(ran)) == (0, set())


def test_a_run_that_fails_only_beside_others_is_neither_a_pass_nor_a_failure(parallel, tmp_path):
    name = repr(f"\0{tmp_path.name}-{id(tmp_path)}")
    listens = f"import socket; held = socket.socket(socket.AF_UNIX); rank or held.bind({name}); time.sleep(0.5)"
    ran = parallel(2, ["repeatable", "data"], setup=listens)
    assert ran.unverified("liveness") == "failed_in_parallel"
    assert "Address already in use" in ran.job.check("liveness").message
    parallel(1, ["repeatable", "data"], setup=listens).passed("liveness")


def test_a_run_that_also_fails_alone_is_a_failure(parallel):
    ran = parallel(2, ["repeatable", "data"], after="assert not (rank == 0 and os.environ['PYTHONHASHSEED'] == '2')")
    assert ran.finding("liveness").code == "rank_raised"


@pytest.mark.parametrize(
    ("cores", "memory", "overlaps"), [(6, 1 << 40, True), (3, 1 << 40, False), (6, 1 << 29, False)]
)
def test_cores_and_memory_decide_by_default(parallel, monkeypatch, cores, memory, overlaps):
    monkeypatch.setattr(limits, "cores", lambda: cores)
    monkeypatch.setattr(limits, "free_memory", lambda: memory)
    assert bool(overlapping(parallel("auto", ["repeatable", "parity"], **CLOCKED))) == overlaps


def test_the_limits_of_a_container_count(tmp_path, monkeypatch):
    for name, text in {"cpu.max": "50000 100000", "memory.max": "3000", "memory.current": "1000"}.items():
        (tmp_path / name).write_text(f"{text}\n")
    (tmp_path / "own").write_text("0::/slurm/step\n")
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "_OWN_GROUPS", tmp_path / "own")
    assert (limits.cores(), limits.free_memory()) == (0.5, 2000)


def test_a_wrong_count_is_refused(parallel):
    with pytest.raises(UsageError, match="HARNESS_PARALLEL_RUNS is '0'; use auto"):
        parallel(0, ["replicas"])
