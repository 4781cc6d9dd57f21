import pytest

NUDGE = "if rank == 1 and step == 3: net[2].bias.data[0] += 1e-6"
MESH = "from torch.distributed.device_mesh import init_device_mesh\nfrom torch.distributed.fsdp import fully_shard\n"
AVERAGE = """
    loss.backward()
    for p in net.parameters():
        if p.grad is not None:
            dist.all_reduce(p.grad, dist.ReduceOp.AVG)
"""


def test_odd_one_out_is_named(train):
    ran = train(["replicas"], {"world_size": 3}, backward=f"loss.backward()\n{NUDGE}")
    finding = ran.finding("replicas")
    assert (finding.rank, finding.step, finding.tensor) == (1, 3, "2.bias")
    differs = [verdict.checks[1].series["differs"][:4] for verdict in ran.ranks]
    assert differs == [[False] * 4, [False, False, False, True], [False] * 4]


def test_ignored_names_may_differ_but_not_all(train):
    parts = {"backward": f"loss.backward()\n{NUDGE}"}
    assert "`ignore` left out 1 tensor" in train([{"replicas": {"ignore": "2.b*"}}], **parts).passed("replicas")
    assert train([{"replicas": {"ignore": "*"}}], **parts).unverified("replicas") == "all_ignored"


@pytest.mark.parametrize("frozen", [False, True])
def test_weights_that_never_were_the_same_fail_at_step_0(train, frozen):
    setup = f"net[0].weight.data += rank\nnet[0].requires_grad_({not frozen})"
    finding = train(["replicas"], wrap="model = net", setup=setup, backward=AVERAGE).finding("replicas")
    assert (finding.code, finding.step, finding.tensor) == ("initial_weights_differ", 0, "0.weight")


def test_tied_weights_and_batch_norm_statistics_are_no_fault(train):
    net = "net = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 6))\nnet[2].weight = net[0].weight"
    assert train(["replicas"], net=net).passed("replicas").startswith("5 tensors")


def test_second_optimizer_s_model_is_compared_too(train):
    parts = {
        "setup": "critic = nn.Linear(6, 1)\nsecond = torch.optim.SGD(critic.parameters(), lr=0.1)",
        "after": "second.zero_grad()\ncritic(x).square().mean().backward()\nsecond.step()",
    }
    finding = train(["replicas"], **parts).finding("replicas")
    assert (finding.step, finding.tensor) == (2, "Linear#2.weight")
    assert "outside the module" in finding.hint


def test_backward_under_no_sync_is_explained(train):
    loss = "with model.no_sync():\n    F.cross_entropy(model(x), y).backward()"
    assert "no_sync" in train(["replicas"], loss=loss, backward="").finding("replicas").hint


def test_hybrid_shards_are_compared_with_their_own_replicas(train):
    wrap = MESH + "model = fully_shard(net, mesh=init_device_mesh('cpu', (2, 2), mesh_dim_names=('a', 'b')))"
    train(["replicas"], {"world_size": 4}, wrap=wrap).passed("replicas")
    nudge = "if rank == 1 and step == 3: net[2].bias.data.to_local().add_(1e-6)"
    finding = train(["replicas"], {"world_size": 4}, wrap=wrap, before=nudge).finding("replicas")
    assert (finding.ranks, finding.step) == ([1, 3], 3)


def test_fully_sharded_weights_are_skipped_and_prove_nothing(train):
    ran = train(["replicas"], wrap=MESH + "model = fully_shard(net, mesh=init_device_mesh('cpu', (world,)))")
    assert (ran.job.check("replicas").status, ran.summary.exit_code) == ("skip", 3)


def test_weights_that_ranks_exchange_after_the_step_are_no_fault(train):
    parts = {
        "optimizer": "optimizer = torch.optim.Adam(list(net.parameters())[rank::world], lr=0.01)",
        "before": "net.zero_grad()",
        "after": "for i, p in enumerate(net.parameters()): dist.broadcast(p.data, i % world)",
    }
    train(**parts).passed("replicas")


def test_step_skipped_at_the_very_end_fails(train):
    finding = train(["replicas"], update="if rank == 0 or step < 8: optimizer.step()").finding("replicas")
    assert (finding.code, finding.step) == ("step_counts_differ", 8)


def test_uneven_inputs_under_join_are_no_fault_unless_the_optimizer_keeps_state(train):
    parts = {
        "data": "loader = DataLoader(TensorDataset(features[rank:65:world], labels[rank:65:world]), 8)",
        "epoch": "",
        "setup": "def joined():\n    with model.join():\n        yield from loader",
        "batches": "joined()",
    }
    stateless = "optimizer = torch.optim.SGD(model.parameters(), lr=0.1)"
    assert "for 8 steps" in train(["replicas"], **parts, optimizer=stateless).passed("replicas")
    finding = train(["replicas"], **parts).finding("replicas")
    assert (finding.step, "join()" in finding.hint) == (6, True)


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        ({"wrap": "model = net"}, "no_communication"),
        ({"wrap": "model = net\ndist.barrier()", "batches": "[(features, labels)]"}, "no_communication"),
        ({"update": ""}, "no_steps"),
    ],
)
def test_no_pass_without_evidence(train, parts, reason):
    assert train(["replicas"], **parts).unverified("replicas") == reason


TEACHER = {
    "setup": "torch.manual_seed({})\nteacher = nn.Linear(6, 3)",
    "loss": "with torch.no_grad():\n    target = teacher(x)\nloss = F.mse_loss(model(x), target)",
}


def test_teacher_that_differs_is_named_by_its_variable(train):
    same, differing = (TEACHER | {"setup": TEACHER["setup"].format(seed)} for seed in ("0", "rank == 2"))
    assert "frozen weights of teacher are identical" in train(["replicas"], **same).passed("replicas")
    finding = train(["replicas"], {"world_size": 3}, **differing).finding("replicas")
    assert (finding.code, finding.rank, finding.tensor) == ("untrained_weights_differ", 2, "teacher.weight")
    train([{"replicas": {"ignore": "teacher"}}], {"world_size": 3}, **differing).passed("replicas")


def test_model_that_only_an_evaluation_calls_may_differ(train):
    parts = {"setup": "torch.manual_seed(rank)\naverage = nn.Linear(6, 3)", "after": "if step % 4 == 0: average(x)"}
    train(["replicas"], **parts).passed("replicas")


CENTERED = """
    class Centered(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("center", torch.zeros(3))
        def forward(self, out):
            {}
    criterion = Centered()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "is_read"),
    [
        ("loss = (out - self.center).square().mean(); self.center.lerp_(out.detach().mean(0), 0.1); return loss", True),
        ("loss = (out - self.center).square().mean(); self.center = out.detach().mean(0); return loss", True),
        ("self.center += out.detach().mean(0); return out.square().mean()", False),
        ("self.center.copy_(out.detach().mean(0)); return (out - self.center).square().mean()", False),
        ("loss = out.square().mean() + self.center[0]; self.center = torch.zeros(3 + rank); return loss", False),
    ],
    ids=["in place", "replaced", "only written", "written before it is read", "a cache of another size"],
)
def test_buffer_that_differs_counts_only_if_training_reads_it(train, body, is_read):
    ran = train(["replicas"], setup=CENTERED.format(body), loss="loss = criterion(model(x))")
    if is_read:
        finding = ran.finding("replicas")
        assert (finding.code, finding.step, finding.tensor) == ("buffers_differ", 1, "criterion.center")
    else:
        ran.passed("replicas")


def test_ranks_that_hold_different_models_are_no_pass(train):
    parts = {"wrap": "model = net\nnet[0].own = nn.Linear(1, 1 + rank)", "backward": AVERAGE}
    assert train(["replicas"], **parts).unverified("replicas") == "other_models"
    train([{"replicas": {"ignore": "0.own"}}], **parts).passed("replicas")
