"""`seeding` on real ranks and real loader workers."""

import pytest

TWO_GROUPS = {"world_size": 4, "strategy": "tensor", "model_parallel_size": 2}
NO_LOADER = {"checks": [{"seeding": {"workers": 0}}]}


def after_setup(statement):
    return f"""
        import random, numpy, torch
        from harness import seeding
        real = seeding.setup

        def setup(*args, **keywords):
            real(*args, **keywords)
            {statement}

        seeding.setup = setup
    """


def test_healthy_ranks_pass(run):
    ran = run(TWO_GROUPS | {"seed": 2**32 - 1, "checks": ["seeding"]})
    assert ran.summary.exit_code == 0, ran
    check = ran.job.check("seeding")
    assert check.metrics == {"streams": 4 * 3 * 5}
    assert "differ between 2 data-parallel ranks, 2 workers and 2 epochs" in check.message
    assert "agree within model-parallel groups of 2" in check.message


def test_a_generator_that_is_never_seeded(run):
    plant = """
        from harness import seeding
        seeding.setup = lambda *_, **__: None
    """
    finding = run(NO_LOADER | {"world_size": 1}, plant=plant).finding("seeding")
    assert (finding.code, finding.rank) == ("not_repeatable", 0)
    assert "python, numpy and torch" in finding.message


def test_one_rank_that_reseeds_from_the_system(run):
    ran = run(NO_LOADER, plant=after_setup("rank == 1 and numpy.random.seed()"))
    finding = ran.finding("seeding")
    assert (finding.code, finding.rank) == ("not_repeatable", 1)
    assert finding.message == "the numpy stream of rank 1 differs in a second run with the same seed"
    assert [verdict.status for verdict in ran.ranks] == ["pass", "fail"]


def test_ranks_that_share_a_stream_even_out_of_step(run):
    plant = after_setup("rank and (torch.manual_seed(7), torch.rand(rank, dtype=torch.float64))")
    finding = run(NO_LOADER | {"world_size": 3}, plant=plant).finding("seeding")
    assert (finding.code, finding.ranks) == ("same_across_ranks", [1, 2])


def test_a_rank_that_strays_from_its_model_parallel_group(run):
    ran = run(NO_LOADER | {"world_size": 3, "strategy": "tensor"}, plant=after_setup("rank == 0 and random.seed(99)"))
    finding = ran.finding("seeding")
    assert (finding.code, finding.rank) == ("group_disagrees", 0)


@pytest.mark.parametrize(
    ("seed", "code"),
    [("torch.initial_seed() - worker", "same_across_workers"), ("worker + 1000", "same_across_epochs")],
)
def test_workers_that_repeat_a_stream(run, seed, code):
    plant = f"""
        import random, torch
        from harness import seeding
        seeding.seed_worker = lambda worker: random.seed({seed})
    """
    (finding,) = run({"world_size": 1, "checks": ["seeding"]}, plant=plant).job.check("seeding").findings
    assert (finding.code, finding.rank) == (code, 0)
    assert finding.message.startswith("the python stream of rank 0 (worker")
