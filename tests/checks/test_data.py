import pytest

AUGMENTED = """
    class Augmented(Dataset):
        def __init__(self):
            self.features, self.labels = features, labels
        def __len__(self):
            return len(self.labels)
        def __getitem__(self, index):
            return self.features[index] + random.random(), self.labels[index]
    dataset = Augmented()
"""
STREAM = """
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return zip(features[{0}], labels[{0}])
    loader = DataLoader(Stream(), 12)
"""


def manual(indices, steps=8):
    """No DataLoader: each batch is picked by this expression."""
    batches = f"[(features[i], labels[i]) for i in [{indices} for s in range({steps})]]"
    return {"data": "", "epoch": "", "epochs": 1, "batches": batches}


def loaded(data):
    return {"data": data, "epoch": ""}


def reshuffled(data):
    return {"data": data, "epoch": "getattr(loader.sampler, 'set_epoch', int)(epoch)"}


CORRECT = {
    "padding": {
        "seed": "torch.manual_seed(0)",
        "data": "sampler = DistributedSampler(range(49))\n"
        "loader = DataLoader(TensorDataset(features[:49], labels[:49]), 12, sampler=sampler)",
    },
    "equal indices into different shards": loaded(
        "loader = DataLoader(TensorDataset(features[rank::world], labels[rank::world]), 12, shuffle=True)"
    ),
    "rows equal by chance": {
        "data": "sampler = DistributedSampler(features)\n"
        "loader = DataLoader(TensorDataset((features[:, :1] > 0).float().expand(-1, 6), labels), 12, "
        "sampler=sampler)"
    },
    "chance without a loader": manual(
        "torch.randint(3, (12,), generator=torch.Generator().manual_seed(s * world + rank))"
    ),
    "independent draws": manual("torch.randint(96, (12,), generator=torch.Generator().manual_seed(s * world + rank))"),
    "with replacement": loaded(
        "torch.manual_seed(rank)\n"
        "loader = DataLoader(TensorDataset(features, labels), 12, "
        "sampler=torch.utils.data.WeightedRandomSampler([1] * 96, 48))"
    ),
    "slices of a shared batch": loaded("loader = DataLoader(TensorDataset(features, labels), 24, shuffle=True)")
    | {"before": "x, y = x[rank::world], y[rank::world]"},
    "shared evaluation": {
        "before": "x = x * 2",
        "after": "for held, _ in DataLoader(dataset, 48):\n"
        "    net(held)\n"
        "with torch.no_grad():\n"
        "    net(next(iter(DataLoader(dataset, 8)))[0])",
    },
    "sharded stream": loaded(STREAM.format("rank::world")),
    "full batch": manual("torch.arange(rank, 96, world)"),
}
SHARED = {
    "same seed": manual("torch.randint(96, (12,))"),
    "overlapping slices": manual("torch.arange(12 * s + 4 * rank, 12 * s + 4 * rank + 8)", steps=7),
    "augmented": loaded(AUGMENTED + "    loader = DataLoader(dataset, 12)"),
    "own shuffles": loaded(
        "torch.manual_seed(rank)\nloader = DataLoader(TensorDataset(features, labels), 12, shuffle=True)"
    ),
    "unsharded stream": loaded(STREAM.format(":")),
    "one batch an epoch": loaded("loader = DataLoader(TensorDataset(features, labels), 96)"),
    "workers": loaded("loader = DataLoader(TensorDataset(features, labels), 12, shuffle=True, num_workers=2)"),
}


@pytest.mark.slow
@pytest.mark.parametrize("parts", CORRECT.values(), ids=CORRECT)
def test_no_false_alarm(train, parts):
    train(["data"], **parts).passed("data")


@pytest.mark.parametrize("parts", SHARED.values(), ids=SHARED)
def test_shared_samples_fail(train, parts):
    finding = train(["data"], **parts).finding("data")
    assert (finding.code, finding.ranks) == ("shared_samples", [0, 1])


LARGE = """
    class Files(Dataset):
        def __init__(self, names, folder="all", file=None):
            self.names, self.folder, self.file = names, folder, file
        def __len__(self):
            return len(self.names)
        def __getitem__(self, index):
            return torch.full((6,), int(self.names[index][:-4]) / 1e5 + rank), 0
    names = [f"{{number}}.png" for number in range(50_000)]
    table = TensorDataset(torch.randn(50_000, 6), torch.zeros(50_000).long())
    torch.manual_seed(rank)
    dataset = {}
    loader = DataLoader(dataset, 2, sampler={})
"""
SPLIT, WHOLE = "DistributedSampler(dataset)", "torch.utils.data.RandomSampler(dataset)"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dataset", "sampler", "hint"),
    [
        ("table", "DistributedSampler(dataset, seed=rank)", "differ by rank"),
        ("table", WHOLE, "Give the DataLoader a DistributedSampler"),
        ("torch.utils.data.random_split(table, [0.9, 0.1])[0]", SPLIT, "a random split"),
        ("Files(list(set(names)))", SPLIT, "a file list"),
    ],
)
def test_shares_of_a_large_dataset_overlap_though_no_step_shows_it(train, dataset, sampler, hint):
    finding = train(["data"], **loaded(LARGE.format(dataset, sampler))).finding("data")
    assert (finding.code, finding.ranks, finding.step) == ("shared_samples", [0, 1], None)
    assert hint in finding.hint


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dataset", "sampler"),
    [
        ("Files(names)", SPLIT),
        ("Files(names[rank::world])", WHOLE),
        ("Files(names, folder=f'shard-{rank}')", WHOLE),
        ("Files(names, file=open(os.devnull))", WHOLE),
        ("Files(names * 2)", SPLIT),
    ],
)
def test_shares_of_a_large_dataset_raise_no_false_alarm(train, dataset, sampler):
    train(["data"], **reshuffled(LARGE.format(dataset, sampler))).passed("data")


def test_only_data_has_the_whole_dataset_read(train):
    tripwire = "type('Name', (str,), {'__repr__': lambda _: 1 / 0})('25000.png')"
    parts = loaded(LARGE.format(f"Files([*names[:25_000], {tripwire}, *names[25_001:]])", SPLIT))
    train(["replicas"], **parts).passed("replicas")
    assert "ZeroDivisionError" in train(["data"], **parts).job.check("data").message


def test_workers_that_each_read_the_whole_stream_fail(train):
    stream = STREAM.replace("12)", "6, num_workers=2)")
    finding = train(["data"], **loaded(stream.format("rank::world"))).finding("data")
    assert (finding.code, finding.step) == ("workers_repeat", 2)
    train(["data"], **loaded(stream.format("2 * rank + torch.utils.data.get_worker_info().id::4"))).passed("data")


def test_only_the_ranks_that_share_are_named(train):
    data = (
        "sampler = DistributedSampler(features, rank=min(rank, 1))\n"
        "loader = DataLoader(TensorDataset(features, labels), 8, sampler=sampler)"
    )
    assert train(["data"], {"world_size": 3}, data=data).finding("data").ranks == [1, 2]


def test_fixed_order_is_found_with_persistent_workers(train):
    data = (
        "sampler = DistributedSampler(features)\n"
        "loader = DataLoader(TensorDataset(features, labels), 12, "
        "sampler=sampler, num_workers=1, persistent_workers=True)"
    )
    assert "order changed" in train(["data"], data=data).passed("data")
    finding = train(["data"], data=data, epoch="").finding("data")
    assert (finding.code, finding.step) == ("same_order", 5)


@pytest.mark.parametrize(
    ("order", "status"),
    [
        ("random.Random(self.epoch).sample(range(96), 96)", "pass"),
        ("random.Random(0).sample(range(96), 96)", "fail"),
        ("range(96)", "pass"),
    ],
)
def test_own_sampler_that_keeps_an_epoch_must_shuffle_by_it_or_not_at_all(train, order, status):
    data = f"""
        class Own:
            def set_epoch(self, epoch):
                self.epoch = epoch
            def __iter__(self):
                return iter({order}[rank::world])
        sampler = Own()
        loader = DataLoader(TensorDataset(features, labels), 12, sampler=sampler)
    """
    assert train(["data"], data=data).job.check("data").status == status


def test_pass_says_when_no_second_epoch_was_seen(train):
    assert "Too little of a second epoch" in train(["data"], epochs=1, epoch="").passed("data")


REPEATING = """
    class Repeating:
        def __iter__(self):
            return iter([index for index in range(96) for _ in range(3)][{}][: 96 // world])
    loader = DataLoader(dataset, 8, sampler={})
"""


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [2, 3])
def test_repeated_augmentation_is_no_fault_unless_nothing_shards_it(train, world_size):
    scenario = {"world_size": world_size}
    sharded, whole = (AUGMENTED + REPEATING.format(part, "Repeating()") for part in ("rank::world", ":"))
    assert "no more than one process does" in train(["data"], scenario, **loaded(sharded)).passed("data")
    assert train(["data"], scenario, **loaded(whole)).finding("data").code == "shared_samples"


def test_repeating_sampler_that_one_process_does_not_use(train):
    train(["data"], **loaded(AUGMENTED + REPEATING.format("rank::world", "Repeating() if world > 1 else None"))).passed(
        "data"
    )


def test_ranks_that_draw_from_one_stream_are_told_to_offset_the_seed(train):
    parts = {
        "setup": "text = torch.randn(100_000, 6)\nif rank == 0: torch.randint(100_000, (24,))",
        "batches": "[(text[torch.randint(100_000, (12,))], labels[:12]) for _ in range(8)]",
    }
    assert "Offset the data's seed by the rank" in train(["data"], **parts).finding("data").hint


LAZY = """
    class Lazy(Dataset):
        def __init__(self):
            self.rank, self.noise = rank, np.random.default_rng(rank)
        def __len__(self):
            return 100_000
        def __getitem__(self, index):
            return torch.randn(6, generator=torch.Generator().manual_seed({})) + {}, 0
    torch.manual_seed(rank)
    dataset = Lazy()
    loader = DataLoader(dataset, 2, sampler={})
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "noise", "sampler", "outcome"),
    [
        ("index", "torch.rand(6)", "None", "shared_samples"),
        ("index", "torch.rand(6)", WHOLE, "shared_samples"),
        ("index", "torch.rand(6)", "DistributedSampler(dataset, seed=rank)", "shared_samples"),
        ("index", "self.noise.random()", "None", "same_indices"),
        ("index", "random.Random(index + rank).random() / 10", "None", "same_indices"),
        ("index * world + rank", "torch.rand(6)", "None", None),
        ("index * world + rank", "torch.rand(6)", WHOLE, None),
        ("index", "torch.rand(6)", SPLIT, None),
    ],
)
def test_dataset_that_holds_no_data_is_judged_by_loading_the_same_indices(train, seed, noise, sampler, outcome):
    assert train(["data"], **reshuffled(LAZY.format(seed, noise, sampler))).job.check("data").reason == outcome


def test_augmented_stream_that_is_not_sharded_is_no_pass(train):
    stream = STREAM.replace("features[{0}]", "features[{0}] + random.random()")
    assert train(["data"], **loaded(stream.format(":"))).unverified("data") == "same_labels"
    train(["data"], **loaded(stream.format("rank::world"))).passed("data")


def test_mixup_in_the_collate_function_hides_no_shared_samples(train):
    data = """
        def mixed(pairs):
            x, y = torch.utils.data.default_collate(pairs)
            share = random.random()
            return x.lerp(x.flip(0), share), F.one_hot(y, 3).float().lerp(F.one_hot(y.flip(0), 3).float(), share)
        loader = DataLoader(TensorDataset(features, labels), 12, collate_fn=mixed)
    """
    assert train(["data"], **loaded(data)).finding("data").code == "shared_samples"


WINDOWED = """
    class Windowed(torch.utils.data.Sampler):
        def __iter__(self):
            source = random.Random({seed})
            order = source.sample(range(96), 96)
            for position in range(10**6):
                here, there = position % 96, (position - source.randrange(90)) % 96
                if position % world == rank:
                    yield order[here]
                order[here], order[there] = order[there], order[here]
    loader = DataLoader(TensorDataset(features, labels), {batch}, sampler=Windowed())
"""


@pytest.mark.parametrize(("seed", "batch", "status"), [(0, "8 // world", "pass"), (0, 4, "pass"), ("rank", 4, "fail")])
def test_repeats_that_one_process_makes_too_are_no_overlap(train, seed, batch, status):
    scenario = {"workload": {"script": "train.py", "steps": 8}}
    ran = train(["data"], scenario, data=WINDOWED.format(seed=seed, batch=batch), epoch="")
    assert ran.job.check("data").status == status, str(ran)
