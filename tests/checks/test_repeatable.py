import pytest

DROPOUT = "net = nn.Sequential(nn.Linear(6, 12), nn.Dropout(), nn.Linear(12, 3))"


@pytest.mark.parametrize(
    ("parts", "code", "step", "rank"),
    [
        ({"seed": ""}, "initial_weights", 0, None),
        ({"before": "if step > 2 and rank == 1: x = x + np.random.rand()"}, "samples", 3, 1),
        ({"before": "if step > 2: x = x + random.random()"}, "samples", 3, None),
        ({"net": DROPOUT, "setup": "torch.seed()"}, "arithmetic", 1, None),
    ],
)
def test_says_what_differed_first(train, parts, code, step, rank):
    finding = train(["repeatable"], **parts).finding("repeatable")
    assert (finding.code, finding.step, finding.rank) == (code, step, rank)


def test_buffers_count(train):
    parts = {"setup": "net.register_buffer('seen', torch.zeros(1))", "before": "net.seen += random.random()"}
    assert train(["repeatable"], **parts).finding("repeatable").tensor == "seen"


def test_preseed_seeds_a_script_that_does_not(train):
    train(["repeatable"], {"workload": {"script": "train.py", "preseed": True}}, seed="", net=DROPOUT).passed(
        "repeatable"
    )


def test_fault_in_a_built_in_workload_names_its_rank(run):
    plant = """
        import random
        from torch.optim.optimizer import register_optimizer_step_pre_hook
        def nudge(optimizer, args, kwargs):
            optimizer.param_groups[0]["lr"] *= 1 + random.SystemRandom().random() / 100
        if rank == 1:
            register_optimizer_step_pre_hook(nudge)
    """
    finding = run({"checks": ["repeatable"]}, plant=plant).finding("repeatable")
    assert (finding.rank, finding.step) == (1, 1)


def test_warn_mode_lists_nondeterministic_ops(train):
    unpool = "F.max_unpool1d(torch.ones(1, 1, 2), torch.tensor([[[0, 2]]]), 2)"
    ran = train(["repeatable"], {"determinism": "warn"}, before=unpool)
    assert "max_unpool" in ran.passed("repeatable")
    assert ran.ranks[0].environment["nondeterministic_ops"]
    assert (
        "deterministic" in train(["repeatable"], {"determinism": "strict"}, before=unpool).finding("liveness").message
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parts", "named"),
    [
        ({"before": "x = x + np.random.rand()"}, "numpy's global generator"),
        ({"before": "x = x + random.random()"}, "Python's generator"),
        ({"setup": "noise = np.random.default_rng()", "before": "x = x + noise.random()"}, "The generator `noise`"),
        ({"seed": "np.random.seed(0)"}, "torch's generator"),
    ],
)
def test_script_that_seeds_fails_with_the_generator_that_it_forgot(train, parts, named):
    hint = train(**parts).finding("repeatable").hint
    assert hint.startswith(f"{named} is not seeded") and hint.count("not seeded") == 1


@pytest.mark.slow
@pytest.mark.parametrize("seed", ["", "torch.manual_seed(random.randrange(1 << 30))"], ids=["none", "random"])
def test_script_that_seeds_nothing_gets_a_warning_unless_the_check_is_named(train, seed):
    ran = train(seed=seed, setup="features.copy_(torch.arange(576.0).view(96, 6).sin())")
    assert ran.passed("repeatable")
    assert [finding.code for finding in ran.job.check("repeatable").warnings] == ["not_seeded"]
    assert train(["repeatable"], seed=seed).finding("repeatable").code == "initial_weights"
