"""`compare` up to rounding: what is harmless passes, and what is not is named."""

import pytest
from small_gpt import FUSED_ATTENTION, SCALE_OFF, edited

from harness.checks.compare.pairing import pair

DDP = "model = nn.parallel.DistributedDataParallel(model)"
FSDP2 = DDP, "from torch.distributed.fsdp import fully_shard\nfor one in (*model.blocks, model): fully_shard(one)"
FSDP1 = (
    DDP,
    "from torch.distributed import fsdp\nmodel = fsdp.FullyShardedDataParallel(model, device_id=torch.device('cpu'))",
)
OWN_CLIPPING = "nn.utils.clip_grad_norm_(model.parameters(), 0.5)", "model.clip_grad_norm_(0.5)"
ACCUMULATION = ", 1\ndist", ", 4\ndist"
DROPOUT = "P, PARTS = 0.0", "P, PARTS = 0.1"
CHECKPOINTING = "x = block(x)", "x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)"
AUTOCAST = "logits = model(part[:, :-1])", "with torch.autocast('cpu'): logits = model(part[:, :-1]).float()"
UNSEEDED = "torch.manual_seed(0)", ""
OTHER_DATA = "manual_seed(dist.get_rank())", "manual_seed(7 + dist.get_rank())"
RENAMED = "self.up", "self.widen"
RELU = "F.gelu", "F.relu"
BATCH_NORM = [
    ("self.embed, self", "self.stats = nn.BatchNorm1d(6)\n        self.embed, self"),
    ("x = self.embed(tokens)", "x = self.stats(self.embed(tokens))"),
]
NOISE = "x = self.embed(tokens)", "x = self.embed(tokens) + torch.randn(len(tokens), 6, 16)"
RESEEDED = "    optimizer.zero_grad()", "    optimizer.zero_grad(); torch.manual_seed(1)"
COMPILED_STEP = (
    "logits = model(part[:, :-1])",
    "logits = torch.compile(lambda x: model(x), backend='eager')(part[:, :-1])",
)


def compiled(backend):
    return DDP, f"model = nn.parallel.DistributedDataParallel(torch.compile(model, backend={backend!r}))"


def nightly(*values, id):
    return pytest.param(*values, id=id, marks=[pytest.mark.slow, pytest.mark.nightly])


def slow(*values, id):
    return pytest.param(*values, id=id, marks=[pytest.mark.slow, pytest.mark.every_case])


@pytest.fixture
def diff(run):
    def compare(changes, shared=(), base_only=(), **keys):
        options = {"against": "base.py", "match": "rounding", "aspects": "weights"}
        files = {"train.py": edited(*shared, *changes), "base.py": edited(*shared, *base_only)}
        return run({"workload": "train.py", "checks": [{"compare": options}], **keys}, files=files)

    return compare


def errors(ran):
    return [finding.code for finding in ran.job.check("compare").findings if finding.severity == "error"]


def test_fused_attention_is_rounding_and_the_limit_is_measured(diff):
    ran = diff([FUSED_ATTENTION, RENAMED])
    message, check = ran.passed("compare"), ran.job.check("compare")
    assert message.startswith("equal up to rounding")
    assert "blocks.0.up.weight is now blocks.0.widen.weight" in message
    assert 0 < check.metrics["largest_difference"] < check.metrics["typical_limit"] < 5e-5
    assert not check.findings
    assert len(check.series["loss"]) == len(check.series["against/loss"]) == 6
    page = (ran.folder / "report.html").read_text()
    assert "Loss by step" in page
    assert "<title>blocks.1.widen: " in page


@pytest.mark.parametrize(
    ("changes", "shared", "outcome"),
    [
        pytest.param([CHECKPOINTING], [DROPOUT], "identical", id="checkpointing"),
        slow([ACCUMULATION], [], "equal up to rounding", id="accumulation"),
        slow([FSDP2], [], "equal up to rounding", id="fsdp2"),
        nightly(
            [FUSED_ATTENTION], [UNSEEDED, DROPOUT, AUTOCAST], "equal up to rounding", id="unseeded-dropout-autocast"
        ),
        nightly([FSDP1, OWN_CLIPPING, FUSED_ATTENTION], [], "equal up to rounding", id="fsdp1"),
        nightly([FUSED_ATTENTION], [FSDP2], "equal up to rounding", id="both-sharded"),
        nightly([compiled("inductor")], [DROPOUT, NOISE], "equal up to rounding", id="compiled"),
        nightly([ACCUMULATION], [DROPOUT], "equal up to rounding", id="accumulation-dropout"),
        nightly([FUSED_ATTENTION], [RELU, *BATCH_NORM], "equal up to rounding", id="relu-batch-norm"),
        nightly([("betas=", "fused=True, betas=")], [], "equal up to rounding", id="fused-adam"),
        nightly([FUSED_ATTENTION], [COMPILED_STEP], "equal up to rounding", id="compiled-step"),
        nightly([RENAMED], [], "identical", id="renamed"),
    ],
)
def test_a_harmless_change_passes(diff, changes, shared, outcome):
    ran = diff(changes, shared)
    assert ran.passed("compare").startswith(outcome)
    assert not ran.job.check("compare").findings


@pytest.mark.parametrize(
    ("changes", "shared", "code", "step", "words", "line"),
    [
        nightly([SCALE_OFF], [], "forward", 1, "`mul` in blocks.0 (Block)", "1.02", id="scale"),
        slow([RELU, FUSED_ATTENTION], [], "forward", 1, "`relu` in blocks.0", "F.relu", id="activation"),
        pytest.param(
            [("return x +", "return x.detach() +")], [], "backward", 1, "`detach` in blocks.1", "detach", id="detach"
        ),
        pytest.param([("0.999", "0.99")], [], "optimizer", 1, "betas is (0.9, 0.99)", "AdamW", id="beta"),
        nightly(
            [FUSED_ATTENTION, ("is_causal", "scale=0.36, is_causal")],
            [AUTOCAST, DROPOUT],
            "forward",
            1,
            "`scaled_dot_product_attention`",
            "0.36",
            id="fused-scale",
        ),
        slow(
            [("flatten())", "flatten(), label_smoothing=0.01 * (step > 3))")],
            [],
            "loss",
            4,
            "`cross_entropy`",
            "smoothing",
            id="later-loss",
        ),
        nightly([OTHER_DATA], [], "samples", 1, "in the data", "model(", id="data"),
        nightly(
            [("manual_seed(0)", "manual_seed(1)")], [], "initial_weights", 0, "embed.weight", "nn.Embedding", id="seed"
        ),
        nightly([SCALE_OFF, FSDP2], [], "forward", 1, "`mul` in blocks.0 (Block)", "1.02", id="scale-sharded"),
        nightly([SCALE_OFF, compiled("aot_eager")], [], "forward", 1, "`mul` in blocks.0", "1.02", id="scale-compiled"),
        nightly(
            [("P, PARTS = 0.1", "P, PARTS = 0.2")], [DROPOUT], "forward", 1, "in blocks.0", "F.dropout", id="dropout"
        ),
        nightly([RESEEDED], [DROPOUT], "random_numbers", 1, "random numbers", "manual_seed", id="same-masks"),
        nightly([RESEEDED], [NOISE], "random_numbers", 1, "random numbers", "manual_seed", id="same-noise"),
        nightly([ACCUMULATION, ("(loss / PARTS)", "loss")], [], "loss", 1, "the loss differs", "", id="undivided"),
        nightly([("part[:, 1:]", "part[:, :-1]")], [], "samples", 1, "targets", "", id="targets"),
        nightly(
            [("parameters(), 0.5", "parameters(), 0.4")], [], "backward", 1, "clipping", "clip_grad", id="clipping"
        ),
        nightly(
            [("x = self.embed(tokens)", "x = self.embed(tokens).detach()")],
            [("(model)\nopt", "(model, find_unused_parameters=True)\nopt")],
            "backward",
            1,
            "embed.weight gets a gradient only in the base",
            "detach",
            id="no-gradient",
        ),
        nightly([("betas=", "amsgrad=True, betas=")], [], "optimizer", 1, "amsgrad is 1", "AdamW", id="amsgrad"),
        nightly(
            [("for step in", "optimizer.register_step_pre_hook(lambda *_: optimizer.state.clear())\nfor step in")],
            [],
            "optimizer",
            2,
            "from the same gradients",
            "AdamW",
            id="lost-state",
        ),
        nightly([SCALE_OFF, FSDP1, OWN_CLIPPING], [], "forward", 1, "`mul` in blocks.0", "1.02", id="scale-fsdp1"),
        nightly([("AdamW", "Adam")], [], "optimizer", 1, "it is Adam, and AdamW in the base", "Adam", id="adam"),
        nightly([("lr=0.01", "lr=0.011")], [], "learning_rate", 1, "lr is 0.011", "AdamW", id="rate"),
        nightly(
            [("optimizer.step()", "optimizer.step(); model.module.head.bias.data.mul_(0.99)")],
            [],
            "weights",
            2,
            "head.bias",
            "",
            id="between-steps",
        ),
        nightly(
            [("BatchNorm1d(6)", "BatchNorm1d(6, momentum=0.2)")],
            BATCH_NORM,
            "weights",
            1,
            "stats.running_",
            "",
            id="buffer",
        ),
        nightly(
            [("nn.Linear(16, 11)", "nn.Linear(16, 11, bias=False)")],
            [],
            "missing_tensor",
            None,
            "head.bias [11]",
            "",
            id="missing",
        ),
        nightly([AUTOCAST], [], "precision", None, "mixed precision is bfloat16", "", id="precision"),
        nightly([("range(1, 7)", "range(1, 6)")], [], "step_count", 6, "took 5 steps", "", id="steps"),
    ],
)
def test_a_change_is_named_and_nothing_else(diff, changes, shared, code, step, words, line):
    ran = diff(changes, shared)
    finding = ran.finding("compare")
    assert (errors(ran), finding.step) == ([code], step), ran
    assert words in f"{finding.message} {finding.hint}".replace("The loss", "the loss")
    assert line in (finding.source.text if finding.source else "")


@pytest.mark.slow
def test_other_weights_and_data_do_not_hide_a_change_in_the_steps(diff):
    ran = diff([("manual_seed(0)", "manual_seed(1)"), OTHER_DATA, SCALE_OFF, ("0.999", "0.99")])
    assert errors(ran) == ["initial_weights", "samples", "forward", "optimizer"], ran
    assert "1.02" in ran.job.check("compare").findings[2].source.text


@pytest.mark.slow
@pytest.mark.nightly
def test_a_change_at_the_edge_of_rounding_is_a_warning(diff):
    ran = diff([("(1 / math.sqrt(8))", "(1.00001 / math.sqrt(8))")])
    ran.passed("compare")
    (warning,) = ran.job.check("compare").warnings
    assert (warning.code, "1.00001" in warning.source.text) == ("near_rounding", True)


@pytest.mark.slow
@pytest.mark.nightly
def test_what_leaves_the_gradients_alone_is_a_warning(diff):
    ran = diff(
        [
            ("(loss / PARTS)", "(loss + 1)"),
            ("model = Model()", "model = Model(); model.register_buffer('mask', torch.ones(1))"),
        ]
    )
    ran.passed("compare")
    assert {finding.code for finding in ran.job.check("compare").warnings} == {"other_buffers", "other_values"}


@pytest.mark.parametrize(
    ("changes", "shared", "base_only", "keys", "reason"),
    [
        nightly(
            [], [(OTHER_DATA[0], "manual_seed(__import__('time').time_ns())")], [], {}, "not_repeatable", id="clock"
        ),
        nightly([ACCUMULATION], [("Model()\n", "Model().bfloat16()\n")], [], {}, "too_coarse", id="bfloat16"),
        nightly([("16, 11)", "16, 12)")], [], [], {"accept": "compare:missing_tensor"}, "not_compared", id="accepted"),
        slow(
            [FUSED_ATTENTION],
            [],
            [
                (
                    "    optimizer.step()",
                    "    optimizer.step(); assert step < 3 or not hasattr(F.dropout, '__wrapped__')",
                )
            ],
            {},
            "extra_run_failed",
            id="cut-short",
        ),
    ],
)
def test_what_cannot_be_told_does_not_pass(diff, changes, shared, base_only, keys, reason):
    assert diff(changes, shared, base_only, **keys).unverified("compare") == reason


CONVNET = """
import sys, torch, torch.distributed as dist
from torch import nn
dist.init_process_group("gloo")
torch.manual_seed(0)
def block(a, b): return nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(inplace=True), nn.MaxPool2d(2)
model = nn.Sequential(*block(3, 32), *block(32, 64), nn.Flatten(), nn.Linear(4096, 4))
torch.backends.mkldnn.enabled = "kernels" not in sys.argv
model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
for step in range(8):
    optimizer.zero_grad()
    nn.functional.mse_loss(model(torch.randn(32, 3, 32, 32)), torch.randn(32, 4)).backward()
    for parameter in model.parameters():
        parameter.grad *= 1.001 if "scale" in sys.argv else 1
    optimizer.step()
"""


@pytest.mark.slow
@pytest.mark.nightly
@pytest.mark.parametrize(("args", "codes"), [("kernels", []), ("kernels scale", ["backward"])])
def test_relus_that_switch_are_rounding_but_hide_no_change(run, args, codes):
    checks = [{"compare": {"base_args": [], "aspects": "weights"}}]
    ran = run({"workload": {"script": "train.py", "args": args}, "checks": checks}, files={"train.py": CONVNET})
    assert (errors(ran), ran.summary.exit_code) == (codes, len(codes)), ran
    assert ran.job.check("compare").metrics["largest_difference"] > 1e-4


@pytest.mark.slow
@pytest.mark.nightly
def test_a_built_in_workload_s_shards_are_compared_with_whole_tensors(run):
    options = {"against": {"strategy": "ddp"}, "match": "rounding", "aspects": "weights"}
    ran = run({"strategy": "fsdp", "world_size": 3, "workload": {"steps": 4}, "checks": [{"compare": options}]})
    assert ran.passed("compare").startswith("equal up to rounding")


@pytest.mark.parametrize(
    ("own", "base", "pairs"),
    [
        ({"b": [2], "a": [2]}, {"a": [2], "b": [2]}, {"a": "a", "b": "b"}),
        ({"0": [2], "2": [2], "3": [2]}, {"0": [2], "1": [2], "2": [2]}, {"0": "0", "2": "1", "3": "2"}),
        ({"a": [1], "new": [2], "c": [3]}, {"c": [3], "a": [1], "old": [2]}, {"a": "a", "c": "c", "new": "old"}),
        ({"x": [2], "y": [2], "a": [1]}, {"old": [2], "a": [1]}, {"a": "a"}),
        ({"a": [3]}, {"a": [2]}, {}),
    ],
)
def test_tensors_are_paired_only_where_that_is_certain(own, base, pairs):
    assert pair(own, base) == pairs
