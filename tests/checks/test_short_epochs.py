"""Epochs that are far longer than the steps."""

import pytest

pytestmark = pytest.mark.slow

MILLIONS = """
    class Many(Dataset):
        def __len__(self): return {size}
        def __getitem__(self, index): return features[index % 96] + index * 1e-7, labels[index % 96]
    dataset = {dataset}
    sampler = {sampler}
    loader = DataLoader(dataset, 8, sampler=sampler)
"""
OWN_SAMPLER = """
class Strided(torch.utils.data.Sampler):
    def __init__(self, data): self.indices = range(rank, len(data), world)
    def __len__(self): return len(self.indices)
    def __iter__(self): return iter(self.indices)
torch.manual_seed(0)
"""
STREAM = """
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self): return ((features[i % 96] + i * 1e-6, labels[i % 96]) for i in range(rank, 10**7, world))
    loader = DataLoader(Stream(), 8)
"""
STEPS = {"workload": {"script": "train.py", "steps": 4}}


def data(size=400_000, dataset="Many()", sampler="DistributedSampler(dataset)"):
    return MILLIONS.format(size=size, dataset=dataset, sampler=sampler)


def test_a_missing_set_epoch(train):
    finding = train(["data"], STEPS, data=data(3_000_000), epoch="").finding("data")
    assert finding.message.startswith("with shortened datasets, the epoch that starts at step 4 repeats the order")


def test_the_verdict_says_what_was_reached(train):
    end = "if epoch and rank == 0:\n    torch.save(net, 'last.pt')\n    with torch.no_grad(): net(features)"
    ran = train(["finite"], STEPS, data=data(), epochs=3, epoch=end)
    assert "With shortened datasets, the ranks reached 3 epoch ends, 2 evaluations and 2 saves" in ran.passed(
        "liveness"
    )


@pytest.mark.parametrize(
    "loading",
    [
        data(dataset="[(features[i % 96], labels[i % 96]) for i in range(5000)]"),
        data(sampler="Strided(dataset)"),
        data(sampler="range(rank, len(dataset), world)"),
        STREAM,
    ],
    ids=["a list", "a sampler of its own", "indices", "a stream"],
)
def test_a_hang_at_the_end_of_an_epoch(train, loading):
    ran = train(["finite"], STEPS, seed=OWN_SAMPLER, data=loading, epoch="if epoch and rank: dist.barrier()")
    finding = ran.finding("liveness")
    assert (finding.code, finding.rank, finding.message.startswith("with shortened")) == ("deadlock", 1, True)


@pytest.mark.parametrize(("size", "is_uneven"), [(400_001, True), (400_003, False)])
def test_batch_counts_are_as_uneven_as_they_were(train, size, is_uneven):
    ran = train(["finite"], STEPS, seed=OWN_SAMPLER, data=data(size, sampler="Strided(dataset)"), epoch="")
    assert ran.summary.exit_code == is_uneven, str(ran)
    if is_uneven:
        assert "Rank 0's loader has 4 batches and rank 1's has 3" in ran.finding("liveness").hint


@pytest.mark.parametrize(
    ("parts", "says"),
    [
        ({"setup": "assert len(loader) > 5000, 'the warm-up is longer than an epoch'"}, "does not run on a short"),
        ({"after": "if step % 5 == 0: seen = step", "epoch": "if epoch: print(globals()['seen'])"}, "2 epoch ends"),
        ({"after": "if step % 100 == 0: seen = step", "epoch": "if epoch: print(seen)"}, "2 epoch ends"),
        ({"after": "if step % 10 == 0: net.seen = step", "epoch": "if epoch: print(net.seen)"}, "2 epoch ends"),
    ],
    ids=[
        "a warm-up",
        "a value that one process gets in time",
        "a variable that is set every 100 steps",
        "an attribute",
    ],
)
def test_a_crash_that_only_shortening_causes(train, parts, says):
    loading = data().replace("dataset, 8,", "dataset, 4,")
    assert says in train(["finite"], STEPS, data=loading, **parts).passed("liveness")


@pytest.mark.parametrize(("samples", "status"), [(10**7, "pass"), (1000, "unverified")], ids=["endless", "runs out"])
def test_a_script_that_never_expects_its_stream_to_end(train, samples, status):
    parts = {"data": STREAM.replace("10**7", str(samples)), "epoch": "", "setup": "stream = iter(loader)"}
    ran = train(["finite"], STEPS, epochs=1, batches="(next(stream) for _ in range(900))", **parts)
    assert ran.job.check("liveness").status == status, str(ran)


def test_a_nan_that_only_shortening_causes(train):
    loss = "loss = F.cross_entropy(model(x), y) / (len(loader) // 10)"
    train(["finite"], STEPS, data=data(), loss=loss).passed("finite")


def test_a_crash_that_no_affordable_epoch_can_judge_is_no_pass(train):
    ran = train(["finite"], STEPS, data=data(), epoch="if epoch: torch.save(1, 'missing/last.pt')")
    assert ran.unverified("liveness") == "short_epochs_failed"
    assert "Parent directory missing does not exist" in ran.job.check("liveness").message


@pytest.mark.parametrize(
    ("check", "code", "parts"),
    [
        ("repeatable", "samples", {"epoch": "sampler.set_epoch(epoch and os.getpid())"}),
        ("parity", "gradient_differs", {"loss": "loss = F.cross_entropy(model(x), y) * (world if epoch else 1)"}),
        ("updates", "cleared_unused", {"before": "if epoch: F.cross_entropy(model(x), y).backward()", "epochs": 3}),
        ("data", "shared_samples", {"epoch": "sampler.rank = 0 if epoch else rank; sampler.set_epoch(epoch)"}),
    ],
)
def test_a_fault_that_begins_in_the_second_epoch(train, check, code, parts):
    finding = train([check], STEPS, data=data(), **parts).finding(check)
    assert (finding.code, finding.step, finding.message.startswith("with shortened datasets")) == (code, 4, True)


@pytest.mark.parametrize(("check", "factor"), [("parity", "world"), ("repeatable", "os.getpid()")])
def test_a_fault_in_an_epoch_that_the_whole_run_skips(train, check, factor):
    loss = f"loss = F.cross_entropy(model(x), y) * ({factor} if epoch == 1 else 1)"
    finding = train([check], STEPS, data=data(), epochs=10, loss=loss).finding(check)
    assert finding.message.startswith("with shortened datasets")


@pytest.mark.parametrize("crash", ["model.evaluate()", "torch.load(f'last-{rank}.pt')"])
def test_a_crash_at_the_end_of_an_epoch(train, crash):
    ran = train(["finite"], STEPS, data=data(), epoch=f"torch.save(1, 'last-0.pt')\nif epoch: {crash}")
    assert ran.finding("liveness").code == "rank_raised"


def test_it_can_be_switched_off(train):
    ran = train([{"liveness": {"short_epochs": False}}, "finite"], STEPS, data=data(), epoch="if epoch: 1 / 0")
    assert "The ranks reached no epoch end" in ran.passed("liveness")


@pytest.mark.parametrize(
    ("loading", "counts"),
    [
        (data(sampler="DistributedSampler(dataset, 8, rank)"), "100,000 of the 400,000"),
        (data(sampler="range(rank, len(dataset), world * world)"), "200,000 of the 400,000"),
        (data(dataset="torch.utils.data.Subset(Many(), range(rank, 400_000, world))"), "200,000 of the 400,000"),
    ],
    ids=["too many replicas", "sharded twice", "split and then sharded"],
)
def test_samples_that_no_rank_gets(train, loading, counts):
    finding = train(["data"], STEPS, data=loading, epoch="").finding("data")
    assert (finding.code, counts in finding.message) == ("samples_left_out", True)


def test_a_subset_that_one_process_trains_on_too(train):
    train(["data"], STEPS, data=data(sampler="range(rank, 1000, world)"), epoch="").passed("data")


@pytest.mark.slow
def test_a_signal_after_a_stream_was_ended_early_is_no_failure(train):
    data = """
        class Stream(torch.utils.data.IterableDataset):
            is_reading = False
            def __iter__(self):
                if self.is_reading and rank == 1: os.kill(os.getpid(), 7)
                self.is_reading = True
                for _ in range(10**5): yield from zip(features[rank::world], labels[rank::world])
                self.is_reading = False
        loader = DataLoader(Stream(), 12)
    """
    ran = train(["finite"], {"workload": {"script": "train.py", "steps": 3}}, data=data, epoch="")
    assert ran.unverified("liveness") == "short_epochs_failed"
