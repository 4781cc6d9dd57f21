"""`all_reduce` on real ranks."""

import pytest

from harness.errors import UsageError


def scenario(world_size=2, **options):
    return {"world_size": world_size, "checks": [{"all_reduce": options}]}


@pytest.mark.slow
def test_a_healthy_backend_passes_at_every_world_size(run):
    ran = run(scenario([1, 2, 5]))
    assert ran.summary.exit_code == 0, ran
    for job in ran.summary.jobs:
        assert job.check("all_reduce").metrics == {"cases": 30, "failed_cases": 0}


def test_one_wrong_element_is_told_in_full(run):
    plant = """
        from backend import after

        @after("all_reduce")
        def _(tensor, **_):
            if rank == 2:
                tensor[1234] += 1
    """
    ran = run(scenario(3, ops="sum", dtypes="int64", sizes=2001), plant=plant)
    finding = ran.finding("all_reduce")
    assert (finding.code, finding.rank, finding.actual) == ("wrong_value", 2, finding.expected + 1)
    assert finding.message == (
        f"all_reduce sum, int64, 2,001 elements: rank 2 has {finding.actual} at index 1234, "
        f"expected {finding.expected}; wrong in 1 of 2,001 elements"
    )
    assert [verdict.status for verdict in ran.ranks] == ["pass", "pass", "fail"]


def test_avg_divided_by_the_element_count(run):
    plant = """
        from backend import after, dist

        @after("all_reduce")
        def _(tensor, op, **_):
            if op == dist.ReduceOp.AVG:
                tensor *= dist.get_world_size() / tensor.numel()
    """
    ran = run(scenario(), plant=plant)
    (finding,) = ran.job.check("all_reduce").findings
    assert finding.message.startswith("all_reduce avg, float32, 1 element:")
    assert (finding.rank, finding.ranks, finding.actual) == (None, [0, 1], 2 * finding.expected)


def test_a_sum_that_is_wrong_only_above_some_size(run):
    plant = """
        from backend import after

        @after("all_reduce")
        def _(tensor, **_):
            if rank == 1 and tensor.nbytes > 2**21:
                tensor[len(tensor) // 2] = 0
    """
    finding = run(scenario(ops="sum"), plant=plant).finding("all_reduce")
    assert finding.rank == 1
    assert "only from 1,048,577 elements up (2,049 is right)" in finding.hint


def test_dropped_trailing_elements(run):
    plant = """
        import torch.distributed as dist
        real = dist.all_reduce
        dist.all_reduce = lambda tensor, **keywords: real(tensor[: len(tensor) // 3 * 3], **keywords)
    """
    finding = run(scenario(3, ops="sum", dtypes="bf16", sizes=[300, 302]), plant=plant).finding("all_reduce")
    assert "302 elements: rank 0 has" in finding.message
    assert "at index 300" in finding.message


def test_only_a_float_average_may_be_two_ulp_off(run):
    plant = """
        import torch
        from backend import after, dist

        @after("all_reduce")
        def _(tensor, op, **_):
            for _ in range(len(tensor)):
                tensor.copy_(tensor.nextafter(torch.full_like(tensor, torch.inf)))
    """
    check = run(scenario(dtypes="fp32", sizes=[1, 2, 3]), plant=plant).job.check("all_reduce")
    assert [finding.message.partition(":")[0] for finding in check.findings] == [
        "all_reduce sum, float32, 1 element",
        "all_reduce avg, float32, 3 elements",
    ]


def test_a_rank_that_dies_is_no_pass(run):
    plant = """
        import os, signal
        from backend import after

        @after("all_reduce")
        def _(tensor, **_):
            if rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
    """
    ran = run(scenario(), plant=plant)
    assert ran.finding("liveness").rank == 1
    assert ran.job.check("all_reduce").status == "unverified"


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"ops": "mean", "dtypes": "int32"}, "no_cases"),
        ({"sizes": 0}, "no_cases"),
        ({"sizes": 2**36, "dtypes": "float64"}, "not_enough_memory"),
    ],
)
def test_nothing_checked_is_unverified(run, options, reason):
    ran = run(scenario(**options))
    assert (ran.job.check("all_reduce").reason, ran.summary.exit_code) == (reason, 3)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"ops": []}, "an empty list checks nothing"),
        ({"ops": "summ"}, "did you mean 'sum'"),
        ({"sizes": -1}, "expected a whole number"),
        ({"sizes": "lots"}, "such as 4MiB"),
        ({"sizes": "1PB"}, "will not fit in memory"),
    ],
)
def test_wrong_options_are_refused(run, options, words):
    with pytest.raises(UsageError, match=words):
        run(scenario(**options))
