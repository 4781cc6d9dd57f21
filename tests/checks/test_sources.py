"""Each finding leads to the line that is most likely to need the edit."""

import pytest
from training_script import line_of

from harness.report import outline

pytestmark = pytest.mark.slow

CASES = {
    "loss = loss / world": ("parity", {"backward": "loss = loss / world\nloss.backward()"}),
    "dist.all_reduce(p.grad)": (
        "parity",
        {"wrap": "model = net", "update": "for p in net.parameters():\n    dist.all_reduce(p.grad)\noptimizer.step()"},
    ),
    "F.cross_entropy(model(x), y.where": (
        "parity",
        {"loss": "loss = F.cross_entropy(model(x), y.where(y > 0, -100))\nloss = loss * 0.5"},
    ),
    "DistributedSampler(dataset, seed=rank)": (
        "data",
        {
            "data": "dataset = TensorDataset(features, labels)\nsampler = DistributedSampler(dataset, seed=rank)\n"
            "loader = DataLoader(dataset, 12, sampler=sampler)"
        },
    ),
    "for x, y in": ("data", {"epoch": ""}),
    "model.module(x)": ("replicas", {"loss": "loss = F.cross_entropy(model.module(x), y)"}),
    "net[2] = ": ("replicas", {"wrap": "model = DDP(net)\nnet[2] = nn.Linear(12, 3)"}),
    "net[0].requires_grad_(True)": (
        "replicas",
        {
            "wrap": "net[0].requires_grad_(False)\nmodel = DDP(net)",
            "before": "if step == 3: net[0].requires_grad_(True)",
        },
    ),
    "schedule.step()": (
        "replicas",
        {
            "setup": "schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)",
            "after": "if not rank: schedule.step()",
        },
    ),
}


@pytest.mark.parametrize("text", CASES)
def test_the_line(train, text):
    check, parts = CASES[text]
    ran = train([check], **parts)
    source = ran.finding(check).source
    assert (f"{source.file}:{source.line}", text in source.text) == (line_of(ran.source, text), True)


def test_one_cause_is_told_once_with_its_line_and_without_the_only_host(train):
    ran = train(["replicas", "parity"], **CASES["model.module(x)"][1])
    (problem,) = outline.problems(ran.summary)
    assert problem.details[0] == f"{line_of(ran.source, 'model.module')}: loss = F.cross_entropy(model.module(x), y)"
    assert "parity:gradient_differs" in problem.details[-1] and ran.finding("parity").message in problem.details[-1]
    assert ran.job.environment["host"] not in problem.as_text()


def test_a_script_that_does_not_start_is_told_so_first(train):
    finding = train(["replicas"], setup="open('absent.txt')").finding("liveness")
    assert finding.message.startswith("the script does not start, even as one process: it raised at train.py:")
    assert "even as one process" not in train(["replicas"], setup="assert world == 1").finding("liveness").message
