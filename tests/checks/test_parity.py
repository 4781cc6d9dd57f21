import pytest

FIXED_BATCH = {
    "data": "sampler = DistributedSampler(features)\n"
    "loader = DataLoader(TensorDataset(features, labels), 12, sampler=sampler)"
}
DROPOUT = {"net": "net = nn.Sequential(nn.Linear(6, 12), nn.Dropout(), nn.Linear(12, 3))"}
AUTOCAST = {"loss": "with torch.autocast('cpu', torch.bfloat16):\n    loss = F.cross_entropy(model(x), y)"}
CLIPPED = {"update": "nn.utils.clip_grad_norm_(model.parameters(), 1e-3)\noptimizer.step()"}
ACCUMULATED = {
    "loss": "with model.no_sync():\n    (F.cross_entropy(model(x[::2]), y[::2]) / 2).backward()\n"
    "loss = F.cross_entropy(model(x[1::2]), y[1::2]) / 2"
}
RECURRENT = {
    "net": """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.rnn = nn.LSTM(1, 3, num_layers=2, dropout=0.5)
            def forward(self, x):
                return self.rnn(x)[0][-1]
        net = Net()
    """,
    "before": "x = x.T[..., None]",
}
SPARSE = {
    "net": "net = nn.EmbeddingBag(20, 3, sparse=True)",
    "optimizer": "optimizer = torch.optim.SGD(model.parameters(), lr=0.1)",
    "before": "x = (x.abs() * 4).long()",
}
CHECKPOINTED = {
    "wrap": "from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper\n"
    "net[0] = checkpoint_wrapper(net[0])\nmodel = DDP(net)"
}
CLOSURE = {
    "loss": "",
    "backward": "def closure():\n    loss = F.cross_entropy(model(x), y)\n    {}\n    return loss",
    "update": "optimizer.step(closure)",
}
STYLES = {
    "fixed batch": FIXED_BATCH,
    "dropout": DROPOUT,
    "autocast": AUTOCAST,
    "clipped": CLIPPED,
    "accumulated": ACCUMULATED,
    "sequence first": RECURRENT,
    "sparse": SPARSE,
    "checkpointed": CHECKPOINTED,
    "all at once": FIXED_BATCH | DROPOUT | AUTOCAST | CLIPPED,
}


@pytest.mark.parametrize("parts", STYLES.values(), ids=STYLES)
def test_passes_scripts_as_people_write_them_and_finds_a_small_fault_in_each(train, parts):
    train(["parity"], **parts).passed("parity")
    fault = "(loss * (1 + 0.04 * rank * (step > 2))).backward()"
    assert train(["parity"], **parts, backward=fault).finding("parity").step == 3


def test_verdict_says_what_was_changed(train):
    message = train(["parity"], **STYLES["all at once"]).passed("parity")
    assert all(change in message for change in ("dropout was off", "autocast was off", "multiplied by 2"))


def test_gradients_are_read_after_a_closure(train):
    train(["parity"], **CLOSURE | {"backward": CLOSURE["backward"].format("loss.backward()")}).passed("parity")
    ran = train(["parity"], **CLOSURE | {"backward": CLOSURE["backward"].format("(loss * world).backward()")})
    assert "exactly 2 times" in ran.finding("parity").hint


def test_clipping_does_not_hide_a_scale_fault(train):
    finding = train(["parity"], **CLIPPED, backward="(loss * world).backward()").finding("parity")
    assert "before clipping" in finding.message
    assert "exactly 2 times" in finding.hint


def test_one_ragged_last_batch_fails(train):
    data = "loader = DataLoader(TensorDataset(features[rank:77:world], labels[rank:77:world]), 24 // world)"
    finding = train(["parity"], data=data, epoch="").finding("parity")
    assert finding.step == 4
    assert "3 and 2 samples" in finding.hint


def test_sampler_s_padding_is_left_out(train):
    data = (
        "sampler = DistributedSampler(range(77))\n"
        "loader = DataLoader(TensorDataset(features[:77], labels[:77]), 24 // world, sampler=sampler)"
    )
    assert "steps 4 and 8 left out" in train(["parity"], data=data).passed("parity")


def test_schedule_that_counts_ranks_fails(train):
    finding = train(["parity"], after="optimizer.param_groups[0]['lr'] *= 0.999**world").finding("parity")
    assert (finding.code, finding.step) == ("learning_rate_differs", 2)


def test_noise_of_a_gan_s_first_step_spoils_its_second_too(train):
    parts = {
        "setup": "maker = DDP(nn.Linear(2, 6))\nsecond = torch.optim.SGD(maker.parameters(), lr=0.1)",
        "loss": "fake = maker(torch.randn(len(x), 2))\nloss = model(torch.cat([x, fake.detach()])).square().mean()",
        "after": "second.zero_grad()\nmodel(fake).square().mean().backward()\nsecond.step()",
    }
    assert train(["parity"], **FIXED_BATCH, **parts).unverified("parity") == "other_samples"


def test_noise_that_is_drawn_once_an_epoch_spoils_the_later_steps_too(train):
    parts = {
        "setup": "torch.manual_seed(rank)\nshift = 0",
        "after": "if step % 4 == 2: shift = torch.randn(3)",
        "loss": "loss = F.cross_entropy(model(x) + shift, y)",
    }
    assert train(["parity"], **parts).unverified("parity") == "random_in_step"


def test_own_generator_that_draws_alike_hides_no_fault(train):
    parts = {"setup": "own = np.random.RandomState(0)", "backward": "(loss * own.rand() * world).backward()"}
    assert train(["parity"], **parts).finding("parity").step == 1


def test_optimizer_setting_that_depends_on_the_world_fails(train):
    optimizer = "optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.01 * world)"
    assert train(["parity"], optimizer=optimizer).finding("parity").code == "weights_differ"


def test_gradient_on_one_side_only_is_a_difference(train):
    finding = train(["parity"], backward="loss.backward()\nif rank == 1: net[0].bias.grad = None").finding("parity")
    assert (finding.code, finding.rank, finding.tensor) == ("gradient_missing", 1, "0.bias")


def test_loss_divided_by_the_world_size_fails_with_a_fixed_batch(train):
    assert "1/2" in train(["parity"], **FIXED_BATCH, backward="(loss / world).backward()").finding("parity").hint


def test_gradients_reduced_in_half_precision_get_its_limit(train):
    hook = "from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook\n"
    hook += "if world > 1: model.register_comm_hook(None, fp16_compress_hook)"
    assert "for float16" in train(["parity"], setup=hook).passed("parity")


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        ({"seed": "torch.manual_seed(world)"}, "other_initial_weights"),
        (
            {
                "before": "x = x + torch.randn_like(x)",
                "data": "sampler = DistributedSampler(features)\n"
                "loader = DataLoader(TensorDataset(features, labels), 24 // world, sampler=sampler)",
            },
            "random_in_step",
        ),
        *[
            ({"setup": f"own = {generator}", "loss": f"loss = (model(x) - {noise}).square().mean()"}, "random_in_step")
            for generator, noise in [
                ("torch.Generator().manual_seed(rank)", "torch.randn(len(x), 3, generator=own)"),
                ("net[0].noise = np.random.default_rng(rank); del own", "net[0].noise.random()"),
                ("type('Own', (), {})(); own.source = random.Random(rank)", "own.source.random()"),
            ]
        ],
        (FIXED_BATCH | {"after": "optimizer.param_groups[0]['lr'] += 0.001 * world"}, "other_learning_rate"),
        ({"epoch": "sampler.set_epoch(epoch + world)"}, "other_samples"),
        ({"batches": "[(features[rank::4], labels[rank::4])]"}, "other_batch_size"),
        (FIXED_BATCH | {"loss": "loss = F.cross_entropy(model(x), y, reduction='sum')"}, "summed_loss"),
        ({"setup": "assert world > 1"}, "no_reference"),
        ({"net": "net = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 3 * world))"}, "other_tensors"),
    ],
)
def test_runs_that_cannot_be_compared_are_unverified(train, parts, reason):
    assert train(["parity"], **parts).unverified("parity") == reason


def test_stored_gradients_that_will_not_fit_are_refused(train, launcher, monkeypatch):
    monkeypatch.setattr(launcher._host, "free_bytes", lambda: 1000)
    assert train(["parity"]).unverified("parity") == "no_scratch_space"


def test_scratch_space_is_cleared(train, launcher):
    train(["parity"]).passed("parity")
    assert not list(launcher._host.scratch.iterdir())


@pytest.mark.parametrize("precision", ["32-true", "64-true", "bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("name", ["mlp", "convnet", "transformer"])
def test_built_in_workloads_pass(run, name, precision):
    scenario = {"workload": {"name": name, "steps": 4}, "precision": precision}
    run(scenario | {"checks": ["replicas", "repeatable", "parity"]}).passed("parity")


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_backend_that_sums_instead_of_averaging_fails(run, precision):
    plant = """
        from torch.nn.parallel import DistributedDataParallel as DDP
        import torch.distributed as dist
        def summed(state, bucket):
            return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])
        init = DDP.__init__
        def planted(self, *args):
            init(self, *args)
            self.register_comm_hook(None, summed)
        DDP.__init__ = planted
    """
    ran = run({"workload": {"name": "mlp", "steps": 4}, "precision": precision, "checks": ["parity"]}, plant=plant)
    assert (ran.finding("parity").step, "exactly 2 times" in ran.finding("parity").hint) == (1, True)


def test_loss_of_a_built_in_workload_is_compared(run):
    plant = """
        from harness.workloads import models
        true_loss = models.cross_entropy
        models.cross_entropy = lambda *args: true_loss(*args) + 0.01 * rank
    """
    ran = run({"workload": {"name": "mlp", "steps": 4}, "checks": ["parity"]}, plant=plant)
    assert ran.finding("parity").tensor == "loss"
