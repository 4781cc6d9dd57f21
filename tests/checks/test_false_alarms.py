"""Correct scripts that look wrong, each beside a fault that looks much the same."""

import pytest
from training_script import script

pytestmark = pytest.mark.slow

FIXED_BATCH = (
    "dataset = TensorDataset(features, labels)\nsampler = DistributedSampler(dataset)\n"
    "loader = DataLoader(dataset, 12, sampler=sampler)"
)
MIXING = """
    class Spread(nn.Module):
        def forward(self, h): return h + h.std(0)
    net = nn.Sequential(nn.Linear(6, 12), Spread(), nn.Linear(12, 3))
"""
ROLLOUT = {
    "setup": "def play(): return torch.tensor([[(step * 7 + rank * 3 + row * column) % 11 for column in range(6)] "
    "for row in range(8)]) / 5",
    "batches": "((play(), play().sum(1).sin()) for _ in range(4))",
}
COMPILER = "import time\nend = time.monotonic() + 7\nwhile time.monotonic() < end: {work}"


@pytest.mark.parametrize(("rate", "warnings"), [("world", 0), ("world ** 0.5", 1)])
def test_the_linear_scaling_rule_needs_no_warning(train, rate, warnings):
    ran = train(["parity"], data=FIXED_BATCH, optimizer=f"optimizer = torch.optim.SGD(net.parameters(), 0.01 * {rate})")
    assert ("linear scaling rule" in ran.passed("parity"), len(ran.job.check("parity").warnings)) == (
        not warnings,
        warnings,
    )


def test_a_layer_that_mixes_a_rank_s_samples_is_a_warning(train):
    ran = train(["parity"], net=MIXING)
    ran.passed("parity")
    assert [one.code for one in ran.job.check("parity").warnings] == ["loss_from_own_batch"]


@pytest.mark.parametrize(("divisor", "status"), [("1", "pass"), ("world", "fail")])
def test_targets_from_a_rollout(train, divisor, status):
    loss = f"loss = -(model(x).log_softmax(1)[:, 0] * y).mean() / {divisor}"
    ran = train(["parity"], loss=loss, **ROLLOUT)
    assert ran.job.check("parity").status == status, str(ran)


def test_uninitialised_memory_is_not_the_hash_seed(train):
    stale = (
        "stale = torch.full((12,), os.getpid() % 97 / 97); del stale\nnet[0].bias.data = torch.empty(12).clamp(-1, 1)"
    )
    hint = (
        train(["repeatable"], wrap=f"{stale}\nnet[2].bias.data += os.getpid() % 1000 / 1000\nmodel = DDP(net)")
        .finding("repeatable")
        .hint
    )
    assert "uninitialised memory" in hint


def test_looking_at_a_compiler_does_not_delay_its_destructors(train):
    compiler = """
import threading, time
class Guard:
    def __del__(self):
        threads.add(threading.current_thread().name)
def compile_part():
    guard = Guard()
    sum(range(20_000))
threads, end = set(), time.monotonic() + 2
while time.monotonic() < end:
    compile_part()
assert threads == {"MainThread"}, threads
"""
    setup = f"exec(compile({compiler!r}, '/site-packages/torch/_inductor/made_up.py', 'exec'), {{}})"
    train(["finite"], setup=setup).passed("finite")


@pytest.mark.parametrize(("work", "exit_code"), [("pass", 0), ("time.sleep(1)", 1)])
def test_a_compiler_at_work_is_no_hang(train, work, exit_code):
    compiling = (
        f"if rank: exec(compile({COMPILER.format(work=work)!r}, '/site-packages/torch/_inductor/made_up.py', 'exec'))"
    )
    assert train(["finite"], {"timeout": 3}, setup=compiling).summary.exit_code == exit_code


@pytest.mark.parametrize(
    ("name", "text"), [("c.json", '{"dp_size": 2, "layers": 2}'), ("c.yaml", "dp_size: 2\nlayers: 2")]
)
def test_one_process_gets_a_config_file_with_degrees_of_1(run, name, text):
    setup = "import yaml\nassert yaml.safe_load(open(sys.argv[1])) == {'dp_size': world, 'layers': 2}"
    files = {"train.py": script(setup=setup), name: text}
    run({"workload": {"script": "train.py", "args": [name]}, "checks": ["parity"]}, files=files).passed("parity")


CALLABLE_BATCH = """
    class Graph:
        def __init__(self, samples): self.x, self.y = map(torch.stack, zip(*samples))
        def __call__(self): pass
    dataset = TensorDataset(features, labels)
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, 12, sampler=sampler, collate_fn=Graph)
"""
SAMPLE_GRID = """
    average = nn.Linear(6, 3).eval().requires_grad_(False)
    torch.cat([average(part) for part in features.split(24 // world)]).view(96, 3)
"""


@pytest.mark.every_case
@pytest.mark.parametrize(
    "parts",
    [{"data": CALLABLE_BATCH, "batches": "((one.x, one.y) for one in loader)"}, {"setup": SAMPLE_GRID}],
    ids=["a callable batch", "a frozen model with batches of its own"],
)
def test_copies_reproduce_their_ranks(train, parts):
    assert "joined into one" not in train(["parity"], **parts).passed("parity")


def test_a_folder_without_init_inside_a_package(train):
    files = {"own/__init__.py": "", "own/folder/module.py": ""}
    train(["finite"], init="import own.folder.module\ndist.init_process_group('gloo')", files=files).passed("finite")


@pytest.mark.slow
def test_a_pair_of_queries_and_passages_is_no_list_of_two_samples(train):
    data = """
        dataset = TensorDataset(features)
        def collate(rows):
            queries = torch.stack([row for row, in rows])
            return queries, torch.stack([queries.flip(1), -queries], 1).flatten(0, 1)
        sampler = DistributedSampler(dataset)
        loader = DataLoader(dataset, 2, sampler=sampler, collate_fn=collate)
    """
    loss = """
        from torch.distributed.nn import all_gather
        queries, passages = (torch.cat(all_gather(part)) for part in model(torch.cat([x, y])).split([len(x), len(y)]))
        loss = F.cross_entropy(queries @ passages.T, 2 * torch.arange(len(queries)))
    """
    train(["parity"], {"workload": {"script": "train.py", "steps": 3}}, data=data, loss=loss).passed("parity")


@pytest.mark.slow
@pytest.mark.every_case
@pytest.mark.parametrize(("share", "exit_code"), [("rank::world", 0), ("::world", 1)])
def test_ranks_may_share_out_many_shuffled_copies_of_a_dataset(train, share, exit_code):
    data = f"order = (torch.randperm(960) % 96)[{share}].tolist()\n"
    data += "loader = DataLoader(TensorDataset(features, labels), 12, sampler=order)"
    ran = train(["data", {"liveness": {"short_epochs": False}}], data=data, epoch="")
    assert ran.summary.exit_code == exit_code, str(ran)
