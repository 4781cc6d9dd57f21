import re
import textwrap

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
PER_RANK_SEED = FIXED_BATCH | {"setup": "for seed in (torch.manual_seed, np.random.seed, random.seed): seed(rank)"}
MIXUP = {
    "loss": "share, partner = np.random.beta(1, 1), torch.randperm(len(x))\n"
    "out = model(share * x + (1 - share) * x[partner])\n"
    "loss = share * F.cross_entropy(out, y) + (1 - share) * F.cross_entropy(out, y[partner])"
}
DROP_PATH = {
    "net": """
        class Residual(nn.Linear):
            def forward(self, x):
                return x + super().forward(x) * torch.empty(len(x), 1).bernoulli_(0.7)
        net = nn.Sequential(Residual(6, 6), nn.Linear(6, 3))
    """
}
WIDE = {"net": "net = nn.Sequential(nn.Linear(6, 4096), nn.Linear(4096, 3))"}
DRAWN = {"batches": "[(None, None)] * 4"}
HAND_WRITTEN = {"loss": "x = torch.randn(12, 6)\nloss = (model(x) - x[:, :3] - torch.randn(12, 3)).square().mean()"}
SHARED_BATCH = "loader = DataLoader(TensorDataset(features, labels), 24, shuffle=True)"
STREAM = """
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ((x + random.random(), y) for x, y in zip(features[rank::world], labels[rank::world]))
    loader = DataLoader(Stream(), 12)
"""
OWN_BATCH = {
    "data": """
        class Batch:
            def __init__(self, pairs):
                self.x, self.names = torch.stack([x for x, _ in pairs]), [str(int(y)) for _, y in pairs]
        sampler = DistributedSampler(features)
        loader = DataLoader(TensorDataset(features, labels), 12, sampler=sampler, collate_fn=Batch)
    """,
    "batches": "((batch.x, F.one_hot(torch.tensor(list(map(int, batch.names))), 3)) for batch in loader)",
    "loss": "loss = (model(x) - y).square().mean()",
}
TEACHER = {
    "optimizer": (
        "import copy\nteacher = copy.deepcopy(net).requires_grad_(False)\n"
        "optimizer = torch.optim.Adam(model.parameters(), lr=0.01)"
    ),
    "loss": (
        "with torch.no_grad():\n    target = teacher(x + torch.randn_like(x))\nloss = (model(x) -"
        " target).square().mean()"
    ),
    "after": "for ours, theirs in zip(teacher.parameters(), net.parameters()): ours.lerp_(theirs.data, 0.1 / world)",
}
EVALUATION = {
    "after": "if rank == 0 and step % 2:\n    net.eval()\n"
    "    for held, right in DataLoader(TensorDataset(features, labels), 40):\n"
    "        F.cross_entropy(net(held), right)\n    net.train()"
}
PER_SAMPLE = {"loss": "loss = sum(out[: 1 + n].square().mean() for out, n in zip(model(x), y)) / len(x)"}
MASKED = "mask = x[:, 0] > 0\nlosses = F.cross_entropy(model(x), y, reduction='none') * mask\n"
TOTAL = "total = mask.sum()\ndist.all_reduce(total)\n"
GATHERED = {
    "setup": "from torch.distributed.nn.functional import all_gather",
    "loss": "own = model(x)\nothers = torch.cat(all_gather(model(x.flip(1))))\n"
    "loss = F.cross_entropy(own @ others.T, torch.arange(len(x)) + rank * len(x))",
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
    "unseeded": FIXED_BATCH | DROPOUT | {"seed": ""},
    "a seed for each world size": {"seed": "torch.manual_seed(world)"},
    "another order at each world size": {"epoch": "sampler.set_epoch(epoch + world)"},
    "noise on the inputs": PER_RANK_SEED | {"before": "x = x + torch.randn_like(x)"},
    "mixup": PER_RANK_SEED | MIXUP,
    "drop path": PER_RANK_SEED | DROP_PATH,
    "noise once an epoch": {
        "setup": "torch.manual_seed(rank)\nshift = 0",
        "after": "if step % 4 == 2: shift = torch.randn(3)",
        "loss": "loss = F.cross_entropy(model(x) + shift, y)",
    },
    **{
        f"noise from {name}": FIXED_BATCH
        | {"setup": f"own = {generator}", "loss": f"loss = (model(x) - {noise}).square().mean()"}
        for name, generator, noise in [
            ("its own generator", "torch.Generator().manual_seed(rank)", "torch.randn(len(x), 3, generator=own)"),
            ("a layer's generator", "net[0].noise = np.random.default_rng(rank); del own", "net[0].noise.random()"),
            ("an object's generator", "type('Own', (), {})(); own.source = random.Random(rank)", "own.source.random()"),
        ]
    },
    "no loader": PER_RANK_SEED | DRAWN | {"before": "i = torch.randint(96, (12,))\nx, y = features[i], labels[i]"},
    "no loader, own loss": PER_RANK_SEED | DRAWN | HAND_WRITTEN,
    "no loader, fixed slices": {"batches": "[(features[i + rank :: 8], labels[i + rank :: 8]) for i in (0, 2, 4, 6)]"},
    "slices of a shared batch": {"data": SHARED_BATCH, "epoch": "", "before": "x, y = x[rank::world], y[rank::world]"},
    "iterable": {"data": STREAM, "epoch": ""},
    "own batch class": OWN_BATCH,
    "a teacher": PER_RANK_SEED | TEACHER,
    "summed over a fixed batch": FIXED_BATCH | {"loss": "loss = F.cross_entropy(model(x), y, reduction='sum')"},
    "divided by a constant": {"loss": "loss = F.cross_entropy(model(x), y, reduction='sum') / (24 // world)"},
    "evaluation on rank 0": FIXED_BATCH | DROPOUT | EVALUATION,
    "wrapped only for several ranks": {"wrap": "model = DDP(net) if world > 1 else net"},
    "a mean for each sample": FIXED_BATCH | PER_SAMPLE,
}


def warnings(ran):
    return [finding.code for finding in ran.job.check("parity").warnings]


@pytest.mark.slow
@pytest.mark.parametrize("parts", STYLES.values(), ids=STYLES)
def test_passes_scripts_as_people_write_them_and_finds_a_small_fault_in_each(train, parts):
    ran = train(["parity"], **parts)
    assert ran.passed("parity") and warnings(ran) == ["sums_averaged"] * (parts is STYLES["summed over a fixed batch"])
    fault = "(loss * (1 + 0.04 * rank * (step > 2))).backward()"
    assert train(["parity"], **parts, backward=fault).finding("parity").step == 3


@pytest.mark.slow
def test_verdict_says_what_was_changed(train):
    assert "For the comparison" not in train(["parity"], **STYLES["all at once"]).passed("parity")
    net = "net = nn.Sequential(nn.Linear(6, 12), nn.BatchNorm1d(12), nn.Dropout(), nn.Linear(12, 3))"
    loss = "with torch.autocast('cpu', torch.bfloat16):\n" + textwrap.indent(GATHERED["loss"], "    ")
    wrap = "model = DDP(net, broadcast_buffers=False)"  # or torch 2.9 cannot call BatchNorm twice before a backward
    ran = train(["parity"], **FIXED_BATCH, **GATHERED | {"net": net, "wrap": wrap, "loss": loss})
    changes = ("joined into one", "dropout was off", "mixed precision was off", "BatchNorm was synchronized")
    assert all(change in ran.passed("parity") for change in changes)
    assert warnings(ran) == ["batch_norm_not_synced"]


def test_loss_that_spans_ranks_fails_if_the_gather_has_no_backward(train):
    setup = "def all_gather(own):\n    parts = [own.detach().clone() for _ in range(world)]\n"
    setup += "    dist.all_gather(parts, own.detach())\n    return [*parts[:rank], own, *parts[rank + 1 :]]"
    finding = train(["parity"], **FIXED_BATCH, **GATHERED | {"setup": setup}).finding("parity")
    assert (finding.step, "must carry its gradient back" in finding.hint) == (1, True)


def test_negatives_from_a_rank_s_own_batch_are_a_warning(train):
    loss = "loss = F.cross_entropy(model(x) @ model(x.flip(1)).T, torch.arange(len(x)))"
    ran = train(["parity"], **FIXED_BATCH, loss=loss)
    assert ran.passed("parity") and warnings(ran) == ["loss_from_own_batch"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("own", "shared"),
    [
        ("losses.sum() / mask.sum()", "losses.sum() / total * world"),
        ("losses.sum() * (1 / int(mask.sum()))", "losses.sum() * (world / int(total))"),
        ("losses[mask].mean()", "losses[mask].mean() * (mask.sum() * world / total)"),
        ("F.cross_entropy(model(x), y.masked_fill(~mask, -100))", "losses.sum() / (total / world)"),
        (
            "losses.sum() / mask.sum() + model(x).square().mean()",
            "losses.sum() / total * world + model(x).square().mean()",
        ),
    ],
    ids=["divided", "multiplied", "selected", "ignored", "one of two terms"],
)
def test_mean_of_means_fails_with_the_counts(train, own, shared):
    parts = PER_RANK_SEED | DROP_PATH | {"before": "x = x + torch.randn_like(x) / 10"}
    train(["parity"], **parts, loss=f"{MASKED}{TOTAL}loss = {shared}").passed("parity")
    ran = train(["parity"], **parts, loss=f"{MASKED}print('count', int(mask.sum()))\nloss = {own}")
    finding = ran.finding("parity")
    counts = [re.findall(r"count (\d+)", ran.log(rank))[finding.step - 1] for rank in range(2)]
    assert f"Rank 0 divides its loss by {counts[0]} tokens or elements and rank 1 by {counts[1]}," in finding.hint


def test_count_that_the_loss_hides_is_judged_on_the_joined_batch(train):
    train(["parity"], **FIXED_BATCH, loss=f"{MASKED}{TOTAL}loss = (losses / total * world).sum()").passed("parity")
    assert train(["parity"], **FIXED_BATCH, loss=f"{MASKED}loss = (losses / mask.sum()).sum()").finding("parity").step


def test_one_term_that_is_divided_by_the_world_size_fails(train):
    loss = "out = model(x)\nloss = F.cross_entropy(out, y) + out.square().mean() / world"
    finding = train(["parity"], **PER_RANK_SEED, **DROP_PATH, loss=loss).finding("parity")
    assert "0.5 for term 2 (Mean)" in finding.hint


def test_sum_over_a_fixed_global_batch_must_be_summed_over_the_ranks(train):
    loss = "loss = F.cross_entropy(model(x), y, reduction='sum')"
    train(["parity"], loss=f"{loss} * world").passed("parity")
    assert "exactly 1/2" in train(["parity"], loss=loss).finding("parity").hint


def test_labels_that_a_rank_pairs_with_other_inputs_fail(train):
    batches = "[(x[rank::world], y[: 24 // world]) for x, y in zip(features.split(24), labels.split(24))]"
    assert train(["parity"], batches=batches).finding("parity").step == 1


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [2, 3])
def test_one_process_that_takes_all_ranks_micro_batches(train, world_size):
    parts = (
        PER_RANK_SEED
        | MIXUP
        | {
            "data": (
                "sampler = DistributedSampler(features)\nloader = DataLoader(TensorDataset(features, labels), 4,"
                " sampler=sampler)"
            ),
            "epochs": "1",
            "optimizer": (
                "own = 6 // world\noptimizer = torch.optim.Adam(model.parameters())\nclear, optimizer.zero_grad ="
                " optimizer.zero_grad, lambda: None"
            ),
            "update": "if step % own == 0:\n    optimizer.step()\n    clear()",
        }
    )
    scenario = {"world_size": world_size}
    assert "for 4 steps" in train(["parity"], scenario, **parts, backward="(loss / own).backward()").passed("parity")
    finding = train(["parity"], scenario, **parts, backward="(loss / 6).backward()").finding("parity")
    assert f"exactly 1/{world_size}" in finding.hint


def test_autocast_is_switched_off_only_where_it_rounds_otherwise(train):
    parts = FIXED_BATCH | AUTOCAST | {"wrap": "model = net\ndist.barrier()"}
    summed = "(loss / world).backward()\nfor p in net.parameters(): dist.all_reduce(p.grad)"
    assert "mixed precision was off" in train(["parity"], {"world_size": 3}, **parts, backward=summed).passed("parity")


def test_rate_that_follows_the_world_size_is_a_warning_with_a_fixed_per_rank_batch(train):
    optimizer = "optimizer = torch.optim.Adam(model.parameters(), lr=0.01 * world**0.5)"
    ran = train(["parity"], **FIXED_BATCH, optimizer=optimizer)
    assert ran.passed("parity") and warnings(ran) == ["learning_rate_follows_world_size"]
    assert "a factor of 1.414" in ran.job.check("parity").findings[0].message
    assert train(["parity"], optimizer=optimizer).finding("parity").code == "learning_rate_differs"


def test_rate_that_scales_linearly_may_decay_to_a_fixed_floor(train):
    before = "optimizer.param_groups[0]['lr'] = 1e-6 + 0.01 * world * (step < 3) * 100 + 1e-9 * world"
    ran = train(["parity"], **FIXED_BATCH, before=before)
    assert "linear scaling rule" in ran.passed("parity") and not warnings(ran)


def test_one_process_that_accumulates_more_batches_of_changing_length(train):
    parts = {
        "data": "batches = [(features[n:n + 4 + n], labels[n:n + 4 + n]) for n in range(16)]\n"
        "loader = DataLoader(batches, None, sampler=range(rank, 16, world))",
        "epoch": "",
        "loss": "",
        "before": "if step % (4 // world) == 1: gradients = []",
        "backward": "(nn.functional.log_softmax(model(x), 1).gather(1, y[:, None].expand(len(y), 3)) - F.one_hot(y, 3))"
        ".mean().div(4 // world).backward()\ngradients.append([p.grad.clone() for p in net.parameters()])",
        "update": "if step % (4 // world) == 0:\n"
        "    for p, *parts in zip(net.parameters(), *gradients): p.grad = sum(parts)\n"
        "    optimizer.step()",
    }
    assert train(["parity"], **parts).passed("parity")


def test_schedule_by_the_loader_s_length_is_no_warning(train):
    setup = "schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2 * len(loader))"
    ran = train(["parity"], **FIXED_BATCH, setup=setup, after="schedule.step()")
    assert ran.passed("parity") and not warnings(ran)


def test_weights_that_change_between_steps_with_the_world_size_fail(train):
    finding = train(["parity"], **FIXED_BATCH, after="net[0].bias.data *= 0.99**world").finding("parity")
    assert (finding.code, finding.step, finding.tensor) == ("weights_differ", 2, "0.bias")


def test_optimizer_that_perturbs_the_weights_before_it_steps(train):
    update = """
        offsets = [0.05 * p.grad.sign() for p in net.parameters()]
        for p, offset in zip(net.parameters(), offsets): p.data += offset
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        for p, offset in zip(net.parameters(), offsets): p.data -= offset
        optimizer.step()
    """
    train(["parity"], **FIXED_BATCH, update=update).passed("parity")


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
    assert "by 3 samples and rank 1 by 2" in finding.hint


def test_sampler_s_padding_is_replayed_too(train):
    data = (
        "sampler = DistributedSampler(range(77))\n"
        "loader = DataLoader(TensorDataset(features[:77], labels[:77]), 24 // world, sampler=sampler)"
    )
    assert "for 8 steps" in train(["parity"], data=data).passed("parity")


def test_schedule_that_counts_ranks_fails(train):
    finding = train(["parity"], after="optimizer.param_groups[0]['lr'] *= 0.999**world").finding("parity")
    assert (finding.code, finding.step) == ("learning_rate_differs", 2)


def test_gan_with_two_optimizers(train):
    parts = {
        "setup": "maker = DDP(nn.Linear(2, 6))\nsecond = torch.optim.SGD(maker.parameters(), lr=0.1)",
        "loss": "fake = maker(torch.randn(len(x), 2))\nloss = model(torch.cat([x, fake.detach()])).square().mean()",
        "after": "second.zero_grad()\nmodel(fake).square().mean().backward()\nsecond.step()",
    }
    assert "for 16 steps" in train(["parity"], **FIXED_BATCH, **parts).passed("parity")
    parts["after"] = parts["after"].replace("mean()", "mean().div(world)")
    assert train(["parity"], **FIXED_BATCH, **parts).finding("parity").step == 2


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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        (
            FIXED_BATCH
            | GATHERED
            | {"setup": f"random.seed(rank)\n{GATHERED['setup']}", "backward": "(loss * random.random()).backward()"},
            "random_in_step",
        ),
        (
            FIXED_BATCH
            | {
                "loss": "loss = (model(x) - hash((rank, step)) % 7).square().mean()",
                "before": "x = x + random.random()",
            },
            "other_samples",
        ),
        (
            {
                "setup": "random.seed(rank)",
                "loss": "loss = F.cross_entropy(model(x) * random.random(), y, reduction='sum')",
            },
            "summed_loss",
        ),
        ({"setup": "assert world > 1"}, "no_reference"),
        ({"net": "net = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 3 * world))"}, "other_tensors"),
    ],
)
def test_runs_that_cannot_be_compared_are_unverified(train, parts, reason):
    assert train(["parity"], **parts).unverified("parity") == reason


def test_steps_that_fit_in_the_scratch_space_are_compared_and_do_not_pass(train):
    assert train([{"parity": {"max_scratch": 1000}}]).unverified("parity") == "no_scratch_space"
    whole = train(["parity"], **WIDE).job.check("parity").metrics
    ran = train([{"parity": {"max_scratch": int(0.7 * whole["scratch_bytes"])}}], **WIDE)
    assert ran.unverified("parity") == "no_scratch_space"
    assert 0 < ran.job.check("parity").metrics["steps"] < whole["steps"]


def test_recording_holds_only_json_and_safetensors(train, launcher, monkeypatch):
    seen, end_job = set(), launcher._host.end_job
    monkeypatch.setattr(
        launcher._host, "end_job", lambda: (seen.update(launcher._host.scratch.glob("recording/*")), end_job())
    )
    train(["parity"], **WIDE).passed("parity")
    assert {path.suffix for path in seen} == {".json", ".safetensors"}
    # The first weights, and each of 8 steps' gradient and result: once, although two ranks hold them.
    assert sum(path.stem.endswith(f"-{6 * 4096 * 4}") for path in seen) == 17


def test_scratch_space_is_cleared(train, launcher):
    train(["parity"]).passed("parity")
    assert not list(launcher._host.scratch.iterdir())


@pytest.mark.slow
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


def test_a_model_that_fits_only_on_several_ranks_is_unverified(train):
    ran = train(["parity"], before="if world == 1: raise torch.OutOfMemoryError('CUDA out of memory')")
    assert ran.unverified("parity") == "reference_too_large"


@pytest.mark.parametrize(
    ("scale", "status", "records_again"),
    [
        ("1", "pass", False),
        ("world**0.5", "fail", False),
        ("1 + (step > 2) * world", "fail", True),
        ("1 + 2e-7 * rank", "pass", True),
    ],
)
def test_checksums_decide_while_the_bits_agree(train, monkeypatch, scale, status, records_again):
    monkeypatch.setattr("harness.checks.parity.check._MOST_BYTES_IN_FULL", 1)
    loss = f"loss = F.cross_entropy(model(x), y); loss.register_hook(lambda one, by={scale}: one * by)"
    ran = train(["parity"], **WIDE | {"loss": loss, "end": "print('done')", "setup": "print('began')"})
    assert (ran.job.check("parity").status, "run 'recording'" in ran.log(0)) == (status, records_again), str(ran)


def test_a_lone_gradient_whose_strides_are_ambiguous_is_averaged(train):
    net = "net = nn.Conv2d(6, 3, 1).to(memory_format=torch.channels_last); net.bias.requires_grad_(False)"
    train(["parity"], net=net, loss="loss = F.cross_entropy(model(x[..., None, None]).flatten(1), y)").passed("parity")


@pytest.mark.parametrize(
    "call",
    [
        "torch.jit.trace(net, x)",
        "torch.fx.experimental.proxy_tensor.make_fx(net)(x)",
        "torch.func.jacrev(lambda row: F.cross_entropy(net(row), y[0]))(x[0])",
        "__import__('copy').deepcopy(net).to('meta')(x.to('meta'))",
    ],
)
def test_a_call_on_tensors_without_values_is_left_alone(train, call):
    train(after=f"if rank == 0 and step == 1: {call}").passed("parity")


@pytest.mark.parametrize(("divisor", "status"), [("world", "pass"), ("1", "fail")])
def test_training_under_vmap_is_compared(train, divisor, status):
    reduce = f"loss.backward()\nfor one in net.parameters(): dist.all_reduce(one.grad); one.grad /= {divisor}"
    ran = train(["parity"], wrap="model = net", loss="loss = F.cross_entropy(torch.vmap(net)(x), y)", backward=reduce)
    assert ran.job.check("parity").status == status, str(ran)
