"""What evaluations, saves, logs and schedules must leave as it is, or get right."""

import pytest
from training_script import line_of

SHARD = "from torch.distributed.fsdp import fully_shard\nmodel = fully_shard(net)"
PEEK = "with torch.no_grad(): model(x)"
MLFLOW_IN_FILES = {"MLFLOW_TRACKING_URI": "file:mlruns", "MLFLOW_ALLOW_FILE_STORE": "true"}
EVALUATE = """
if epoch:
    net.eval()
    with torch.no_grad(): totals = F.cross_entropy(net(features[rank::world] * 2), labels[rank::world])
    net.train()
    if {reduce}: dist.all_reduce(totals); totals /= world
    if rank == 0: {report}
"""


@pytest.mark.parametrize("reshard", ["", "; model.reshard()"])
def test_gathered_weights_must_not_outlive_an_update(train, reshard):
    ran = train(["updates"], wrap=SHARD, update=f"{PEEK}{reshard}\noptimizer.step()")
    findings = [(one.code, one.location) for one in ran.job.check("updates").findings]
    assert findings == ([] if reshard else [("stale_weights", line_of(ran.source, "loss = "))]), str(ran)


@pytest.mark.parametrize(("back", "status"), [("", "fail"), ("net.load_state_dict(kept)", "pass")])
def test_a_cast_for_a_save_must_be_undone(train, back, status):
    save = "kept = {k: v.clone() for k, v in net.state_dict().items()}; torch.save(net.bfloat16(), f'{rank}.pt')"
    check = train(["updates"], after=f"if step == 3: {save}; net.float(); {back}").job.check("updates")
    assert (check.status, check.reason) == (status, "weights_left_changed" if status == "fail" else None)


def test_weights_that_are_shrunk_before_a_save_get_only_a_warning(train):
    after = "if step == 3: [p.data.mul_(0.8) for p in net.parameters()]; torch.save(net.state_dict(), f'{rank}.pt')"
    ran = train(["updates"], after=after)
    assert ran.passed("updates") and [one.code for one in ran.job.check("updates").warnings] == ["weights_left_changed"]


def test_weights_that_are_changed_after_every_step_are_no_fault(train):
    after = "for p in net.parameters(): p.data.mul_(0.99)\nif step == 3: torch.save(net.state_dict(), f'{rank}.pt')"
    assert train(["updates"], after=after).passed("updates")


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_an_evaluation_in_training_mode_changes_batch_norm(train, mode):
    net = "net = nn.Sequential(nn.Linear(6, 12), nn.BatchNorm1d(12), nn.Linear(12, 3))"
    epoch = f"net.{mode}()\nwith torch.no_grad(): [net(x) for x in DataLoader(features * 2, 32)]\nnet.train()"
    warnings = train(["updates"], net=net, epoch=epoch).job.check("updates").warnings
    assert [one.code for one in warnings] == ["evaluation_changes_buffers"] * (mode == "train")


@pytest.mark.parametrize("keeps_state", [False, True])
def test_dropout_at_the_end_of_a_checkpointed_block(train, keeps_state):
    net = f"""
        from torch.utils.checkpoint import checkpoint
        class Net(nn.Sequential):
            def forward(self, x):
                return self[1](checkpoint(self[0], x, use_reentrant=False, preserve_rng_state={keeps_state}))
        net = Net(nn.Sequential(nn.Linear(6, 12), nn.Dropout()), nn.Linear(12, 3))
    """
    findings = train(["updates"], net=net).job.check("updates").findings
    assert [(one.code, one.tensor) for one in findings] == [("recomputed_differently", "0.1")] * (not keeps_state)


@pytest.mark.parametrize(("buffer", "code"), [("used", "never_initialised"), ("unused", None), ("zeroed", None)])
def test_memory_from_to_empty_must_be_filled_before_it_is_used(train, buffer, code):
    net = f"""
        class Net(nn.Linear):
            def forward(self, x): return super().forward(x) + ({buffer != "unused"} and self.offset[:3].clamp(-1, 1))
        net = Net(6, 3, device="meta")
        net.register_buffer("offset", torch.zeros(1 << 20, device="meta"), persistent=False)
        net.to_empty(device="cpu").reset_parameters()
        if {buffer == "zeroed"}: net.offset.zero_()
    """
    assert train(["finite"], net=net).job.check("finite").reason == code


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheduler", "steps", "is_early"),
    [
        ("LambdaLR(optimizer, lambda at: max(0, 1 - at / (500 * len(loader))))", 2, True),
        ("LambdaLR(optimizer, lambda at: max(0, 1 - at / (500 * len(loader))))", 1, False),
        ("CosineAnnealingLR(optimizer, 500)", 1, True),
        ("CosineAnnealingLR(optimizer, 500 * len(loader))", 1, False),
        ("LambdaLR(optimizer, lambda at: 1 - at % 100 / 99)", 1, False),
    ],
)
def test_a_schedule_that_is_used_up_early_gets_a_warning(train, scheduler, steps, is_early):
    parts = {"setup": f"scheduler = torch.optim.lr_scheduler.{scheduler}", "after": "scheduler.step();" * steps}
    data = """
        dataset = TensorDataset(torch.randn(9600, 6), labels.repeat(100))
        loader = DataLoader(dataset, 8, sampler=(sampler := DistributedSampler(dataset)))
    """
    ran = train(["updates"], {"workload": {"script": "train.py", "steps": 4}}, epochs=500, data=data, **parts)
    warnings = [(one.code, one.location) for one in ran.job.check("updates").warnings]
    assert warnings == [("schedule_ends_early", line_of(ran.source, "scheduler = "))] * is_early, str(ran)


@pytest.mark.slow
@pytest.mark.parametrize("reduce", [False, True])
@pytest.mark.parametrize(
    "report",
    [
        "log.write(__import__('json').dumps({'val': totals.item()}) + '\\n')",
        "__import__('pathlib').Path('metrics.json').write_text(f'val: {totals}')",
        "__import__('tqdm').tqdm().set_description(f'val {totals:.4f}')",
        "__import__('wandb').init(mode='offline').log({'val': totals})",
        "__import__('mlflow').log_metrics({'val': totals.item()})",
    ],
)
def test_a_metric_is_read_wherever_it_is_reported(train, report, reduce):
    epoch = "sampler.set_epoch(epoch)" + EVALUATE.format(reduce=reduce, report=report)
    ran = train(["evaluation"], {"env": MLFLOW_IN_FILES}, setup="log = open(f'log-{rank}.jsonl', 'a')", epoch=epoch)
    assert ran.job.check("evaluation").status == ("pass" if reduce else "fail"), str(ran)


@pytest.mark.parametrize(
    ("count", "codes"),
    [("x.numel() * world * world", ["overcounted"]), ("x.numel()", ["counts_own_share"]), ("x.numel() * world", [])],
)
def test_a_count_of_tokens_is_that_of_one_process(train, count, codes):
    after = (
        f"seen += {count}\nif rank == 0: print(f'step {{step}} | tokens_seen: {{seen:,}} | {{seen / 7:.0f}} tokens/s')"
    )
    check = train(["evaluation"], setup="seen = 0", after=after).job.check("evaluation")
    assert ([one.code for one in check.findings], check.status == "fail") == (codes, codes == ["overcounted"])


def test_a_rank_s_own_count_may_stand_beside_the_total(train):
    after = "seen += x.numel()\nif rank == 0: print({'tokens': seen, 'total_tokens': seen * world})"
    ran = train(["evaluation"], setup="seen = 0", after=after)
    assert ran.passed("evaluation") and not ran.job.check("evaluation").findings
    ran = train(["evaluation"], setup="seen = 0", after=after.replace("'tokens'", "'total_samples'"))
    assert [one.code for one in ran.job.check("evaluation").findings] == ["counts_own_share"]


@pytest.mark.parametrize(
    ("setup", "count", "status", "said"),
    [
        ("assert world > 1", "24", "unverified", "what one process counts"),
        ("", "24 + 12 * (world - 1)", "skip", "1.5 times as fast"),
    ],
)
def test_a_count_that_cannot_be_judged_is_named(train, setup, count, status, said):
    after = f"seen += {count}\nif rank == 0: print(f'tokens_seen: {{seen}}')"
    check = train(["evaluation"], setup=f"seen = 0; {setup}", after=after).job.check("evaluation")
    assert check.status == status and said in check.message


def test_an_evaluation_after_the_optimizer_was_deleted_is_compared(train):
    end = """
        del optimizer, loss
        model.eval()
        __import__('gc').collect()
        with torch.no_grad(): total = F.cross_entropy(model(features[rank::world]), labels[rank::world])
        dist.all_reduce(total)
        print(f'final loss {total.item() / world:.4f}')
    """
    train(["evaluation"], end=end).passed("evaluation")
