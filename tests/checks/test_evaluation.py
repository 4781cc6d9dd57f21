import pytest

EVALUATE = """
    held_out = TensorDataset(features[:{size}] + 0.5, labels[:{size}])
    def evaluate():
        started, totals, means = time.time(), torch.zeros(2), []
        with torch.no_grad():
            for x, y in DataLoader(held_out, 8, sampler={share}):
                losses = F.cross_entropy(net(x), y, reduction="none")
                totals += torch.tensor([losses.sum(), len(y)])
                means.append(losses.mean())
                print(f"so far {{totals[0] / totals[1]:.4f}}")
        {reduce}
        if rank == 0:
            {report}
"""
PARTS = {
    "size": 21,
    "share": "range(rank, len(held_out), world)",
    "reduce": "dist.all_reduce(totals); result = totals[0] / totals[1]",
    "report": "print(f'loss {result:.5f} after {time.time() - started:.6f} s, training loss {loss:.5f}')",
}
AVERAGED = "dist.all_reduce(result := {}); result /= world"


@pytest.fixture
def evaluate(train):
    def check(keys=None, after="if step % 4 == 0: evaluate()", **parts):
        return train(["evaluation"], keys, setup=EVALUATE.format(**PARTS | parts), after=after)

    return check


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, {"world_size": 3}, {"nodes": 2}], ids=str)
def test_timings_progress_and_training_losses_are_no_fault(evaluate, keys):
    ran = evaluate(keys)
    assert ran.passed("evaluation").startswith("one process reproduced 2 numbers that rank 0 reported")
    assert ran.job.check("evaluation").metrics["evaluations"] == 2
    assert not ran.job.check("evaluation").findings


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reduce", "code"),
    [
        ("result = totals[0] / totals[1]", "never_reduced"),
        ("dist.barrier(); result = totals[0] / totals[1]", "never_reduced"),
        ("dist.all_reduce(totals); result = totals[0] / len(held_out) / world", "wrong_denominator"),
        (AVERAGED.format("totals[0] / totals[1]"), "uneven_means"),
    ],
)
def test_a_wrong_number_and_its_cause(evaluate, reduce, code):
    finding = evaluate(reduce=reduce).finding("evaluation")
    assert finding.code == code
    assert (
        f"reports {finding.actual:.5f} where one process with the same weights reports {finding.expected:.5f}"
        in finding.message
    )


@pytest.mark.slow
def test_a_number_that_is_half_in_one_evaluation_only_is_no_wrong_denominator(train):
    after = """
        if step % 4 == 0:
            losses = []
            with torch.no_grad():
                for x, y in DataLoader(dataset, 24, sampler=range(rank, 96, world)):
                    dist.all_reduce(value := F.cross_entropy(net(x), y))
                    losses.append(value / world)
            # It stands for a statistic that depends on the batches, such as their median.
            print(f"median {sum(losses) / len(losses) * (len(losses) / 4 if step == 4 else 1):.4f}")
    """
    assert [one.code for one in train(["evaluation"], after=after).job.check("evaluation").findings] == [
        "mean_of_batches"
    ]


@pytest.mark.slow
def test_a_mean_over_batches_that_are_reduced_one_by_one_is_explained(train):
    after = """
        if step % 4 == 0:
            means = []
            with torch.no_grad():
                for x, y in DataLoader(dataset, 8, sampler=range(rank, 96, world)):
                    losses = F.cross_entropy(net(x), y, reduction="none", ignore_index=0)
                    dist.all_reduce(totals := torch.tensor([losses.sum(), (y != 0).sum()]))
                    means.append(totals[0] / totals[1] * {})
            print(f"loss {{sum(means) / len(means):.5f}}")
    """
    ran = train(["evaluation"], after=after.format(1))
    assert ran.passed("evaluation") and [one.code for one in ran.job.check("evaluation").findings] == [
        "mean_of_batches"
    ]
    assert train(["evaluation"], after=after.format("(1 + world / 20)")).summary.exit_code


@pytest.mark.slow
def test_a_ranking_by_weights_outside_the_called_module_is_no_fault(train):
    after = """
        if step % 4 == 0:
            with torch.no_grad():
                for x, y in DataLoader(dataset, 96 // world, sampler=range(rank, 96, world)):
                    scores = net[0](x) @ net[2].weight.T
            dist.all_reduce(place := scores.argsort(1).argsort(1)[:, 0].float().mean())
            print(f"mean rank {place / world:.4f}")
    """
    parts = {
        "optimizer": "optimizer = torch.optim.SGD(model.parameters(), lr=1e-7)",
        "setup": "net[2].weight.data += world % 2 * features[:3, :1]",  # as other training would
    }
    ran = train(["evaluation"], after=after, **parts)
    assert ran.unverified("evaluation") == "no_numbers"


@pytest.mark.slow
def test_metrics_are_paired_in_whatever_order_they_are_printed(evaluate):
    report = "print('val', *[f'loss: {result:.4f} ({result:.4f})', 'lr: 0.1'][::1 if world > 1 else -1])"
    assert evaluate(report=report).passed("evaluation")
    wrong = evaluate(report=report, reduce="result = totals[0] / totals[1]")
    assert wrong.finding("evaluation").code == "never_reduced"


@pytest.mark.slow
def test_a_duration_that_matches_by_chance_is_no_evidence(evaluate):
    jitter = (
        "0.01 + 0.01 * (abs(net[0].weight.sum().item()) % 1 > 0.5)"  # it differs in the scrambled run, as if by chance
    )
    assert evaluate(report=f"print(f'done in {{{jitter}:.2f}} s')").unverified("evaluation") == "no_numbers"


@pytest.mark.slow
def test_names_that_follow_their_numbers_are_not_mixed_up(evaluate):
    report = "print(*[f'{result:.4f} loss,', f'{1 / result:.4f} score,'][::1 if world > 1 else -1], '3 ppl')"
    assert evaluate(report=report).unverified("evaluation") == "no_reference"


@pytest.mark.slow
@pytest.mark.every_case
@pytest.mark.parametrize(("seconds", "reason"), [(30, "wrong_denominator"), (2, "other_samples")])
def test_a_time_limit_in_the_evaluation_hides_no_fault(train, seconds, reason):
    after = f"""
        if step % 4 == 0:
            started, totals = time.time(), torch.zeros(2)
            with torch.no_grad():
                for x, y in DataLoader(dataset, 2, sampler=range(rank, 96, world)):
                    totals += torch.tensor([F.cross_entropy(net(x), y), 1])
                    if time.time() - started > {seconds}: break
            dist.all_reduce(totals)
            print(f"loss {{totals[0] / totals[1] * world:.4f}}")
    """
    assert train(["evaluation"], after=after).job.check("evaluation").reason == reason


@pytest.mark.slow
def test_the_ranks_and_one_process_may_call_the_model_from_different_lines(train):
    after = """
        if step % 4 == 0 and rank == 0:
            with torch.no_grad():
                for x, y in DataLoader(dataset, 96):
                    if world > 1:
                        logits = model.module(x)
                    else:
                        logits = model(x)
            print(f"loss {F.cross_entropy(logits, y):.5f}")
    """
    assert train(["evaluation"], after=after).passed("evaluation").startswith("one process reproduced 2 numbers")


@pytest.mark.slow
@pytest.mark.parametrize(
    "report",
    [
        "import logging; logging.basicConfig(filename='log', level='INFO'); logging.info('loss %.4f', result)",
        "from lightning.fabric.loggers import CSVLogger; CSVLogger('logs').log_metrics({'loss': result})",
    ],
)
def test_a_number_that_is_only_logged(evaluate, report):
    assert (
        evaluate(reduce="result = totals[0] / totals[1]", report=report).finding("evaluation").code == "never_reduced"
    )


def test_a_mean_of_batches_that_one_process_takes_too_is_a_warning(evaluate):
    ran = evaluate(size=20, reduce=AVERAGED.format("sum(means) / len(means)"))
    ran.passed("evaluation")
    assert [finding.code for finding in ran.job.check("evaluation").warnings] == ["mean_of_batches"]


def test_rank_0_alone_with_a_sharded_loader(evaluate):
    ran = evaluate(after="if step == 4 and rank == 0: evaluate()", reduce="result = totals[0] / totals[1]")
    assert ran.finding("evaluation").code == "samples_left_out"


@pytest.mark.parametrize(
    "parts",
    [
        {
            "after": "if step == 4 and rank == 0: evaluate()",
            "share": "None",
            "reduce": "result = totals[0] / totals[1]",
        },
        {"reduce": "print(f'rank {rank}: {totals[0] / totals[1]:.4f}'); " + PARTS["reduce"]},
        {"report": "print(f'{result:.5f}, and {result + loss:.5f} with the last training loss')"},
    ],
    ids=["the whole set on rank 0", "a rank's own number under its name", "a number that training enters"],
)
def test_no_fault(evaluate, parts):
    ran = evaluate(**parts)
    ran.passed("evaluation")
    assert not ran.job.check("evaluation").findings


@pytest.mark.parametrize("label", ["localization loss", "loss on /mnt/local/val:", "node classification loss"])
def test_a_word_that_only_resembles_a_rank_s_label(evaluate, label):
    ran = evaluate(reduce=f"result = totals[0] / totals[1]; print(f'{label} {{result:.5f}}')", report="pass")
    assert ran.finding("evaluation").code == "never_reduced"


def test_a_rank_s_own_number_is_fine_beside_the_whole_one_and_a_warning_alone(evaluate):
    own = "print(f'local_loss={totals[0] / totals[1]:.5f}'); "
    assert not evaluate(reduce=own + PARTS["reduce"]).job.check("evaluation").findings
    assert [one.code for one in evaluate(reduce=own, report="pass").job.check("evaluation").warnings] == [
        "never_reduced"
    ]


def test_16_bits_do_not_excuse_a_number_that_was_never_reduced(train):
    evaluation = EVALUATE.format(**PARTS | {"reduce": "result = totals[0] / totals[1]"})
    in_16_bits = evaluation.replace("torch.no_grad():", "torch.no_grad(), torch.autocast('cpu'):")
    finding = train(["evaluation"], setup=in_16_bits, after="if step == 4: evaluate()").finding("evaluation")
    assert (finding.code, abs(finding.actual / finding.expected - 1) < 0.01) == ("never_reduced", True)


def test_a_metric_that_is_not_reported_is_no_pass(evaluate):
    assert (
        evaluate(report="print(f'evaluated in {time.time() - started:.6f} s')").unverified("evaluation") == "no_numbers"
    )


def test_a_script_without_an_evaluation_has_nothing_to_judge(train):
    assert train(["evaluation", "finite"]).job.check("evaluation").status == "skip"


STREAM = """
    if step == 4:
        with torch.no_grad():
            stream = torch.randn(96, 6, generator=torch.Generator().manual_seed(1)).chunk(world)[rank]
            total = sum(net(x).square().sum() for x in stream.split(8)[: 4 // world])
        {reduction}
        print(f"loss {{total / 32:.5f}}")
"""


ENDLESS = """
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            source = torch.Generator().manual_seed(7 + rank + 10 * world)
            while True:
                yield {"x": torch.randn(6, generator=source)}, torch.randint(-1, 3, (), generator=source)
    held_out = torch.utils.data.DataLoader(Stream(), 16)
"""
FIRST_BATCHES = """
    if step == 4:
        total, count = torch.zeros(()), torch.zeros(())
        with torch.no_grad():
            for index, (inputs, labels) in enumerate(held_out):
                if index == 3:
                    break
                total += F.cross_entropy(net(inputs["x"]), labels, ignore_index=-1, reduction="sum")
                count += (labels >= 0).sum()
        {reduction}
        print(f"loss {{total / count:.5f}}")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reduction", "status", "reason"),
    [
        pytest.param("dist.all_reduce(total); dist.all_reduce(count)", "pass", None, id="reduced"),
        pytest.param("dist.all_reduce(total); count = 48 * world", "pass", None, id="constant count"),
        pytest.param("pass", "pass", None, id="rank 0's estimate"),
        pytest.param("dist.all_reduce(count)", "fail", "wrong_denominator", id="only the count"),
        pytest.param("dist.all_reduce(total); count = 48", "unverified", "other_samples", id="too small a constant"),
        pytest.param(
            "total /= count * world; dist.all_reduce(total); count = 1", "unverified", "other_samples", id="of means"
        ),
    ],
)
def test_an_endless_stream_of_which_every_rank_evaluates_as_much_as_one_process(train, reduction, status, reason):
    ran = train(["evaluation"], setup=ENDLESS, after=FIRST_BATCHES.format(reduction=reduction))
    verdict = ran.job.check("evaluation")
    assert (verdict.status, verdict.reason) == (status, reason), str(ran)


@pytest.mark.slow
def test_without_a_loader_the_ranks_may_evaluate_more_than_one_process(train):
    after = """
        if step == 4:
            source = torch.Generator().manual_seed(rank)
            with torch.no_grad():
                total = sum(net(torch.randn(8, 6, generator=source)).square().mean() for _ in range(3))
            dist.all_reduce(total)
            print(f"loss {total / 3 / world:.5f}")
    """
    train(["evaluation"], after=after).passed("evaluation")


@pytest.mark.slow
def test_ranks_that_all_evaluate_the_same_half_of_a_stream(train):
    setup = """
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(torch.randn(32, 6, generator=torch.Generator().manual_seed(1))[::world])
    """
    after = """
        if step == 4:
            with torch.no_grad():
                total = sum(net(x).square().sum() for x in torch.utils.data.DataLoader(Stream(), 8))
            dist.all_reduce(total)
            print(f"loss {total / 32:.5f}")
    """
    finding = train(["evaluation"], setup=setup, after=after).finding("evaluation")
    assert finding.code == "samples_left_out" and "only 16 different ones" in finding.hint


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reduction", "reason"), [("dist.all_reduce(total)", None), ("total *= world", "never_reduced")]
)
def test_a_stream_of_which_the_ranks_read_other_parts_than_one_process(train, reduction, reason):
    ran = train(["evaluation"], after=STREAM.format(reduction=reduction))
    assert (ran.job.check("evaluation").reason, ran.summary.exit_code) == (reason, bool(reason)), str(ran)
