import pytest
from training_script import line_of

DROPOUT = "net = nn.Sequential(nn.Linear(6, 12), nn.Dropout(0.2), nn.Linear(12, 3))"
SCALED = {"setup": "scaler = torch.amp.GradScaler('cpu', 1024.0)", "update": "scaler.step(optimizer); scaler.update()"}
CLIP = "nn.utils.clip_grad_norm_(model.parameters(), {})"
# Two micro-batches of equally many samples, of whose labels a different number are ignored.
MICRO_BATCHES = """
    parts = [(x[:6], y[:6]), (x[6:], y[6:].index_fill(0, torch.tensor([0, 1]), -100))]
    for inputs, targets in parts:
        loss = {}
        loss.backward()
"""


def test_a_layer_in_no_optimizer(train):
    finding = train(["updates"], optimizer="optimizer = torch.optim.SGD(net[2].parameters(), 0.1)").finding("updates")
    assert (finding.code, finding.tensor, "requires_grad_" in finding.hint) == ("not_in_optimizer", "0.weight", True)


def test_a_replaced_layer_is_not_blamed_on_the_seed(train):
    ran = train(
        ["replicas", "parity", "updates"],
        seed="torch.manual_seed(0)",
        wrap="torch.manual_seed(rank); net[2] = nn.Linear(12, 3); optimizer = torch.optim.SGD(net.parameters(), 0.1)",
        optimizer="net[2] = nn.Linear(12, 3); model = DDP(net)",
    )
    assert "2 tensors of shape [3, 12] and [3] that no module uses" in ran.finding("updates").hint
    assert [ran.job.check(name).status for name in ("replicas", "parity")] == ["pass", "pass"], str(ran)


def test_gradients_that_are_never_cleared(train):
    finding = train(["updates"], setup="optimizer.zero_grad = lambda: None").finding("updates")
    assert (finding.code, finding.step) == ("never_cleared", 2)


def test_clipping_of_scaled_gradients(train):
    ran = train(["updates"], backward=f"scaler.scale(loss).backward()\n{CLIP.format(1.0)}", **SCALED)
    finding = ran.finding("updates")
    assert (finding.code, finding.location) == ("clipped_while_scaled", line_of(ran.source, "clip_grad_norm_"))
    assert "1,024 times too small" in finding.message


@pytest.mark.parametrize(
    "loss",
    [
        "F.cross_entropy(model(inputs), targets) / 2",
        "F.cross_entropy(model(inputs), targets, reduction='none').sum() / (targets >= 0).sum() / 2",
    ],
)
def test_micro_batches_whose_tokens_weigh_unequally(train, loss):
    finding = train(["updates"], loss="", backward=MICRO_BATCHES.format(loss)).finding("updates")
    assert (finding.code, "by 6 and 4 tokens" in finding.message) == ("unequal_micro_batches", True)


def test_eval_mode_after_an_epoch_that_the_steps_do_not_reach(train):
    ran = train(
        ["updates"],
        {"workload": {"script": "train.py", "steps": 2}},
        net=DROPOUT,
        epoch="if epoch:\n    with torch.no_grad(): model.eval()(features)",
    )
    assert ran.finding("updates").message.startswith("with shortened datasets, from step 4, the model trains in eval")


NO_FAULTS = {
    "unscaled first": SCALED
    | {"backward": f"scaler.scale(loss).backward()\nscaler.unscale_(optimizer)\n{CLIP.format(0.01)}"},
    "a limit that is scaled too": SCALED
    | {"backward": f"scaler.scale(loss).backward()\n{CLIP.format('0.1 * scaler.get_scale()')}"},
    "tokens of the whole step": {
        "loss": "",
        "backward": MICRO_BATCHES.format("F.cross_entropy(model(inputs), targets, reduction='sum') / 10"),
    },
    "means that are weighted": {
        "loss": "",
        "backward": MICRO_BATCHES.format("F.cross_entropy(model(inputs), targets) * ((targets >= 0).sum() / 10)"),
    },
    "a ragged micro-batch": {
        "loss": "",
        "backward": "for part in (slice(8), slice(8, 12)): F.cross_entropy(model(x[part]), y[part]).backward()",
    },
    "gradients that are kept by hand": {
        "backward": """
            loss.backward()
            kept = [p.grad.clone() for p in model.parameters()]
            optimizer.zero_grad()
            model(x).square().mean().backward()
            for p, first in zip(model.parameters(), kept): p.grad += first
        """
    },
    "an adversarial example": {
        "loss": """
            F.cross_entropy(model(x.requires_grad_()), y).backward()
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x.detach() + 0.1 * x.grad.sign()), y)
        """
    },
    "a critic with an optimizer of its own": {
        "setup": "critic = DDP(nn.Linear(3, 1)); second = torch.optim.SGD(critic.parameters(), 0.1)",
        "loss": """
            second.zero_grad()
            critic(model(x)).square().mean().backward()
            second.step()
            optimizer.zero_grad()
            loss = -critic(model(x)).mean()
        """,
    },
    "a frozen part": {"wrap": "net[0].requires_grad_(False); model = DDP(net)"},
    "a loss network in eval mode": {
        "setup": "judge = nn.Linear(3, 3).eval()",
        "loss": "loss = F.cross_entropy(judge(model(x)), y)",
    },
    "eval mode on purpose": {"net": DROPOUT, "before": "model.train(step < 3)"},
    "eval mode without effect": {"after": "with torch.no_grad(): model.eval()(features)"},
    "master weights that warm up": {
        "optimizer": """
            masters = [p.detach().clone().requires_grad_() for p in model.parameters()]
            optimizer = torch.optim.SGD(masters, 0.0)
        """,
        "update": """
            for master, p in zip(masters, model.parameters()): master.grad, p.grad = p.grad, None
            optimizer.step()
            for master, p in zip(masters, model.parameters()): p.data.copy_(master)
        """,
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("parts", NO_FAULTS.values(), ids=NO_FAULTS)
def test_no_fault(train, parts):
    ran = train(["updates"], **parts)
    ran.passed("updates")
    assert not ran.job.check("updates").findings


@pytest.mark.parametrize(("reduction", "reason"), [("", "scheduler_on_own_metric"), ("dist.all_reduce(metric)", None)])
def test_a_plateau_scheduler_must_get_the_same_metric_on_every_rank(train, reduction, reason):
    setup = "scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)"
    after = f"metric = loss.detach().clone()\n{reduction}\nscheduler.step(metrics=metric)"
    assert train(["updates"], setup=setup, after=after).job.check("updates").reason == reason
