import pytest
from training_script import line_of

THREE = {"world_size": 3}


@pytest.mark.parametrize(
    ("statement", "code", "words"),
    [
        ("raise ValueError('bad batch')", "rank_raised", "ValueError: bad batch"),
        ("sys.exit(7)", "rank_exited", "sys.exit(7)"),
        ("os.abort()", "rank_killed", "SIGABRT"),
        ("import ctypes; ctypes.string_at(0)", "rank_killed", "SIGSEGV"),
    ],
)
def test_rank_that_dies_is_named_with_its_line(train, statement, code, words):
    ran = train(["liveness"], THREE, before=f"if rank == 1 and step == 3: {statement}")
    finding = ran.finding("liveness")
    assert (finding.code, finding.rank, finding.step) == (code, 1, 3)
    assert finding.location == line_of(ran.source, statement)
    assert words in finding.message
    assert "train.py" in finding.stack
    assert [verdict.status for verdict in ran.ranks] == ["fail"] * 3


@pytest.mark.parametrize(
    ("statement", "code"),
    [("os.kill(os.getpid(), 9)", "rank_killed"), ("os._exit(0)", "early_exit"), ("sys.exit()", "early_exit")],
)
def test_rank_that_vanishes_is_named_not_those_that_lost_it(train, statement, code):
    finding = train(["liveness"], THREE, before=f"if rank == 2 and step == 2: {statement}").finding("liveness")
    assert (finding.code, finding.rank, finding.step) == (code, 2, 2)


@pytest.mark.slow
@pytest.mark.parametrize("statement", ["time.sleep(600)", "os.kill(os.getpid(), 19)"])
def test_rank_that_hangs_is_named_at_the_timeout(train, statement):
    ran = train(["liveness"], {"timeout": 4}, before=f"if rank == 1 and step == 3: {statement}")
    finding = ran.finding("liveness")
    assert (finding.code, finding.rank, finding.step) == ("timeout", 1, 3)
    assert finding.location == line_of(ran.source, statement)
    assert "rank 0 was in backward" in finding.message


@pytest.mark.parametrize(
    ("call", "rank"),
    [("if rank == 0: dist.barrier()", 0), ("dist.recv(torch.zeros(1), (rank + 1) % world)", None)],
)
def test_calls_that_can_never_match_do_not_wait_for_the_timeout(train, call, rank):
    ran = train(["liveness"], {"timeout": "1h"}, after=call)
    finding = ran.finding("liveness")
    assert (finding.code, finding.rank, finding.step) == ("deadlock", rank, 2), str(ran)
    assert line_of(ran.source, call) in finding.message


def test_minority_is_the_culprit_even_in_backward(train):
    ran = train(["liveness"], THREE, after="if rank != 1: dist.all_reduce(torch.zeros(2))")
    assert ran.finding("liveness").rank == 1


@pytest.mark.slow
def test_slow_script_that_makes_progress_is_not_hung(train):
    evaluation = """
        if step == 2 and rank == 0:
            with torch.no_grad():
                for _ in range(24):
                    net(x), time.sleep(0.25)
        dist.barrier()
    """
    train(["finite"], {"timeout": 4}, after=evaluation).passed("liveness")


def test_an_exception_that_is_caught_only_to_exit_is_named(train):
    ran = train(["liveness"], before="try:\n    {1: 1}[step]\nexcept KeyError:\n    sys.exit(1)")
    finding = ran.finding("liveness")
    assert (finding.location, "KeyError: 2" in finding.message) == (line_of(ran.source, "[step]"), True)


def test_an_error_code_counts_even_if_it_replaces_a_clean_exit(train):
    ran = train(["liveness"], end="try:\n    sys.exit(0)\nexcept BaseException:\n    sys.exit(1)")
    assert ran.finding("liveness").code == "rank_exited"


def test_error_on_every_rank_blames_none(train):
    finding = train(["liveness"], init="import no_such_module").finding("liveness")
    assert "ModuleNotFoundError" in finding.message
    assert finding.location == "train.py:9"


def test_crash_in_a_loader_worker_is_its_rank_s(train):
    data = """
        class Broken(TensorDataset):
            def __getitem__(self, index):
                assert rank == 0, "no such record"
                return super().__getitem__(index)
        dataset = Broken(features, labels)
        sampler = DistributedSampler(dataset)
        loader = DataLoader(dataset, 12, sampler=sampler, num_workers=1)
    """
    finding = train(["liveness"], data=data).finding("liveness")
    assert (finding.rank, finding.step) == (1, 1)
    assert "no such record" in finding.message


def test_other_checks_do_not_pass_on_a_broken_run(train):
    ran = train(before="assert step < 4")
    assert {check.status for check in ran.job.checks[1:]} == {"unverified", "skip"}
    assert {check.reason for check in ran.job.checks[1:]} == {"run_incomplete"}


def test_looking_back_on_a_run_does_not_start_it_again(train):
    ran = train(["replicas"], setup="print('started')")
    assert ran.passed("liveness")
    assert ran.log(0).count("started") == 1


def test_later_jobs_still_run(run):
    plant = "if spec.world_size == 3 and rank == 2: raise RuntimeError('planted')"
    ran = run({"world_size": [3, 2], "checks": ["replicas"]}, plant=plant)
    assert [job.status for job in ran.summary.jobs] == ["fail", "pass"]


def test_text_that_is_not_utf8_and_a_flood_of_output_survive(train):
    flood = """
        if step == 2 and rank == 0:
            os.write(1, b"first\\n" + b"\\xff" * 5_000_000 + b"\\nlast\\n")
            raise OSError(os.fsdecode(b"caf\\xe9"))
    """
    ran = train(["liveness"], before=flood)
    assert "OSError: caf" in ran.finding("liveness").message
    log = (ran.folder / "test/logs/rank-0.log").read_bytes()
    assert all(part in log for part in (b"first", b"of output cut here", b"last"))
    assert len(log) < 2_200_000


@pytest.mark.parametrize("backward", ["(0 * loss).backward()", "loss.backward()\noptimizer.zero_grad()"])
def test_model_that_gets_no_gradient_in_any_step_fails(train, backward):
    ran = train(["replicas"], backward=backward)
    assert ran.finding("liveness").code == "zero_gradients"
    assert ran.job.check("replicas").reason == "no_gradients"


def test_gradients_that_are_zero_only_at_first_are_no_fault(train):
    train(["replicas"], backward="(loss * (step > 3)).backward()").passed("liveness")


def test_thread_that_dies_beside_the_training_is_a_warning(train):
    setup = "import threading\n(uploader := threading.Thread(target=lambda: 1 / 0)).start()\nuploader.join()"
    ran = train(["replicas"], setup=setup)
    assert ran.passed("liveness")
    (warning,) = ran.job.check("liveness").warnings
    assert (warning.code, warning.location) == ("thread_raised", line_of(ran.source, "1 / 0"))


@pytest.mark.slow
def test_rank_that_waits_while_the_others_train_is_no_pass(train):
    ran = train(
        ["liveness"],
        {"workload": {"script": "train.py", "steps": 6}},
        wrap="model = net",
        setup="if rank: dist.barrier()",
    )
    assert ran.unverified("liveness") == "rank_waits"


def test_script_may_close_the_descriptors_that_it_does_not_know(train):
    train(["replicas"], init="os.closerange(3, 1024)\ndist.init_process_group('gloo')").passed("replicas")


def test_a_syntax_error_shows_its_line(run):
    ran = run({"workload": "train.py", "checks": ["replicas"]}, files={"train.py": "import torch\nbroken = (\n"})
    finding = ran.finding("liveness")
    assert (finding.location, "broken = (" in finding.stack, "harness" in finding.stack) == ("train.py:2", True, False)


def test_a_rank_that_waited_long_at_the_last_barrier_is_not_deadlocked_when_the_other_ends_first(train):
    end = "time.sleep(0 if rank else 3.5); dist.barrier(); time.sleep(0.4 if rank else 0)"
    assert "ran to the end" in train(["finite"], end=end).passed("liveness")
