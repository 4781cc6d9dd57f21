import pytest

SCALED = {
    "setup": "scaler = torch.amp.GradScaler('cpu')",
    "backward": "scaler.scale(loss * (float('inf') if step == 2 else 1)).backward()",
    "update": "scaler.step(optimizer)\nscaler.update()",
}


@pytest.mark.parametrize(
    ("parts", "code", "words"),
    [
        ({"before": "if rank == 1 and step == 3: x = x * float('nan')"}, "gradient_not_finite", "loss was already"),
        (
            {
                "loss": "out = model(x)\n"
                "loss = F.cross_entropy(out, y) + (out * (rank != 1 or step != 3)).abs().sum().sqrt()"
            },
            "gradient_not_finite",
            "backward pass",
        ),
        (
            {"before": "if rank == 1 and step == 3: optimizer.param_groups[0]['eps'] = float('nan')"},
            "weight_not_finite",
            "optimizer",
        ),
    ],
)
def test_names_the_rank_on_which_the_value_arose(train, parts, code, words):
    finding = train(["finite"], {"world_size": 3}, **parts).finding("finite")
    assert (finding.code, finding.rank, finding.step, finding.tensor) == (code, 1, 3, "0.weight")
    assert words in finding.hint


@pytest.mark.parametrize("fused", [False, True])
def test_step_that_grad_scaler_skips_is_no_fault(train, fused):
    ran = train(optimizer=f"optimizer = torch.optim.Adam(model.parameters(), fused={fused})", **SCALED)
    assert "7 steps\nThe check covered 4 tensors.\nGradScaler skipped 1 more step." in ran.passed("finite")


@pytest.mark.slow
def test_run_in_which_every_step_is_skipped_fails(train):
    ran = train(["finite"], epochs=10**6, **SCALED | {"backward": "scaler.scale(loss * float('nan')).backward()"})
    assert (ran.finding("finite").code, ran.finding("finite").step) == ("never_finite_again", 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "parts",
    [
        SCALED | {"backward": "scaler.scale(loss * (float('nan') if step > 4 else 1)).backward()"},
        SCALED | {"epochs": 12, "backward": "scaler.scale(loss + (0 * loss + (step < 5)).sqrt()).backward()"},
        {
            "backward": "loss = loss * (float('nan') if step > 4 else 1)\nloss.backward()",
            "update": "if loss.isfinite(): optimizer.step()",
        },
        {
            "backward": (
                "(loss * (float('nan') if step > 4 else 1)).backward()\nfor p in net.parameters(): p.grad.nan_to_num_()"
            )
        },
    ],
    ids=["the loss", "the gradient", "skipped by the script", "replaced by zero"],
)
def test_training_that_never_recovers_fails(train, parts):
    finding = train(["finite"], **parts).finding("finite")
    assert (finding.code, finding.step) == ("never_finite_again", 5)


def test_huge_finite_gradients_and_frozen_masks_are_no_fault(train):
    setup = "net.mask = nn.Parameter(torch.full((2,), -float('inf')), requires_grad=False)"
    optimizer = f"{setup}\noptimizer = torch.optim.SGD(net.parameters(), lr=1e-32)"
    train(["finite"], optimizer=optimizer, backward="(loss * 1e30).backward()").passed("finite")
