"""The operator at which a failing step first goes wrong."""

import pytest
from training_script import line_of

NET = """
    class Odd(nn.Module):
        def forward(self, h):
            masked = h.masked_fill(torch.eye(12, dtype=torch.bool)[:len(h)], -torch.inf).softmax(1)
            return masked + {}
    net = nn.Sequential(nn.Linear(6, 12), Odd(), nn.Linear(12, 3))
"""


@pytest.mark.parametrize(
    ("expression", "said"),
    [
        ("(h.abs() * (step < 3 or rank == 0)).log()", "is aten.log in 1 (Odd) at"),
        (
            "(h.abs() * (step < 3 or rank == 0)).sqrt()",
            "is aten.div.Tensor, in the backward pass of what ran in 1 (Odd) at",
        ),
        (
            "h.masked_fill(torch.tensor(step == 3 and rank == 1), -torch.inf).softmax(1)",
            "is aten._softmax in 1 (Odd) at",
        ),
    ],
)
def test_the_first_that_is_not_finite(train, expression, said):
    ran = train(["finite"], net=NET.format(expression))
    finding = ran.finding("finite")
    assert (finding.step, finding.rank, finding.location) == (3, 1, line_of(ran.source, "return masked"))
    assert said in finding.hint


def test_a_nan_in_the_data(train):
    finding = train(["finite"], before="if (step, rank) == (2, 1): x.numpy()[0, 0] = np.nan").finding("finite")
    assert "already in the input of aten.addmm in 0 (Linear)" in finding.hint


def test_the_first_that_does_not_repeat(train):
    ran = train(["repeatable"], net=NET.format("h * (1 + (step > 1) * time.time_ns() % 1000003 * 1e-7)"))
    finding = ran.finding("repeatable")
    assert (finding.step, finding.location) == (2, line_of(ran.source, "return masked"))
    assert "a different result from the same inputs is aten.mul.Tensor in 1 (Odd)" in finding.hint


@pytest.mark.slow
def test_the_first_in_which_a_rank_leaves_its_copy(train):
    ran = train(["parity"], net=NET.format("h * (1 + rank)"))
    assert ran.summary.exit_code, str(ran)
    assert "Between rank 1 and its replay" in (hint := ran.job.check("parity").findings[0].hint)
    assert f"aten.mul.Tensor in 1 (Odd) at {line_of(ran.source, 'return masked')}" in hint


@pytest.mark.slow
def test_random_transforms_in_the_loader_are_not_blamed(train):
    data = """
        class Noisy(TensorDataset):
            def __getitem__(self, index):
                return augment(features[index]), labels[index]
        class Augment(nn.Module):
            def forward(self, row):
                return row + torch.randn(6)
        augment, sampler = Augment(), DistributedSampler(labels)
        loader = DataLoader(Noisy(labels), 12, sampler=sampler)
    """
    ran = train(["parity"], data=data, net=NET.format("h * (1 + rank)"), seed="torch.manual_seed(rank)")
    assert "aten.mul.Tensor in 1 (Odd)" in ran.job.check("parity").findings[0].hint
