import platform

import numpy as np
import pytest
import torch
from training_script import line_of, script

from harness.probes.operations import Builder, tensor_core_matmul

SMALL = {"compute": {"size": 48, "memory": "1MiB"}}
# Exact inputs are whole numbers, so this spoils only the random ones, and by one bit.
SUBTLE = """
    import torch
    real = torch.matmul
    def matmul(left, right):
        product = real(left, right)
        if rank == 1 and left.dtype == torch.float64 and left.frac().any():
            product.view(torch.int64)[5, 7] ^= 1
        return product
    torch.matmul = matmul
"""


def test_healthy_ranks_pass_and_say_what_was_covered(run):
    ran = run({"checks": ["compute"]})
    assert "2 ranks computed 28 cases exactly" in ran.passed("compute")
    assert all(verdict.checks[1].metrics["device/flops_per_sec"] > 0 for verdict in ran.ranks)


@pytest.mark.parametrize(("world_size", "rank"), [(1, 0), (2, 0), (2, 1), (4, 2)])
def test_a_corrupt_rank_is_named_with_the_operation_and_the_index(run, world_size, rank):
    ran = run({"world_size": world_size, "checks": [SMALL], "faults": [{"kind": "corrupt", "rank": rank}]})
    finding = ran.finding("compute")
    assert (finding.code, finding.rank, finding.tensor) == ("wrong_result", rank, "matmul float32[24, 24]")
    assert (finding.actual, finding.host, finding.device) == (-1 - finding.expected, platform.node(), "cpu")
    assert [verdict.rank for verdict in ran.ranks if verdict.status == "fail"] == [rank]
    for report in ("report.html", "summary.md", "junit.xml"):
        assert f"Rank {rank} ran on {platform.node()} (cpu)." in (ran.folder / report).read_text()


def test_one_wrong_bit_in_random_inputs_is_outvoted(run):
    finding = run({"world_size": 3, "checks": [SMALL]}, plant=SUBTLE).finding("compute")
    assert (finding.code, finding.rank, finding.tensor) == ("outvoted", 1, "matmul float64[5, 7]")


def test_two_devices_that_disagree_blame_neither(run):
    finding = run({"checks": [SMALL]}, plant=SUBTLE).finding("compute")
    assert (finding.code, finding.rank, finding.ranks) == ("devices_disagree", None, [0, 1])


def test_unlike_devices_do_not_vote_on_each_other(run):
    other_model = "    if rank == 1: from harness.rank import environment; environment._cpu_name = lambda: 'Other'"
    assert "speed was not compared" in run({"checks": [SMALL]}, plant=SUBTLE + other_model).passed("compute")


def test_a_fault_that_strikes_once_under_load_is_named(run):
    plant = """
        import itertools, torch
        real, calls = torch.matmul, itertools.count()
        torch.matmul = lambda left, right: real(left, right) + (rank == 1 and next(calls) == 100)
    """
    finding = run({"checks": [SMALL]}, plant=plant).finding("compute")
    assert (finding.code, finding.rank) == ("unstable_result", 1)


def test_a_stuck_bit_in_memory_is_named(run):
    plant = """
        import torch
        real = torch.Tensor.copy_
        def copy(tensor, source):
            real(tensor, source)
            if rank == 1 and tensor.dtype == torch.int64:
                tensor[999] |= 1 << 40
        torch.Tensor.copy_ = copy
    """
    finding = run({"checks": [SMALL]}, plant=plant).finding("compute")
    assert (finding.rank, finding.tensor, finding.actual ^ finding.expected) == (1, "memory int64[999]", 1 << 40)


def test_a_fault_on_every_rank_blames_the_software(run):
    finding = run({"checks": [SMALL]}, plant="import torch; torch.amax = torch.amin").finding("compute")
    assert (finding.rank, finding.ranks, "software" in finding.hint) == (None, [0, 1], True)


@pytest.mark.parametrize(("runs", "status"), [("spec.name", "fail"), ("spec.name == 'compute'", "pass")])
def test_a_slow_device_counts_only_if_a_second_run_confirms_it(run, runs, status):
    plant = f"""
        import time, torch
        real = torch.matmul
        if rank == 1 and {runs}:
            torch.matmul = lambda left, right: (time.sleep(0.001), real(left, right))[1]
    """
    check = run({"checks": [SMALL]}, plant=plant).job.check("compute")
    assert check.status == status
    assert [(finding.code, finding.rank) for finding in check.findings] == [("slow_device", 1)] * (status == "fail")


@pytest.mark.parametrize(("where", "outcome"), [("True", ("unverified", "no_cases")), ("rank", ("fail", "refused"))])
def test_an_operation_that_is_refused_is_no_pass(run, where, outcome):
    plant = f"""
        import torch
        def lacking(*args, **kwargs): raise RuntimeError("not implemented for 'Half'")
        if {where}: torch.amax = lacking
    """
    check = run({"checks": [{"compute": {"operations": "amax", "size": 32}}]}, plant=plant).job.check("compute")
    assert (check.status, check.reason) == outcome


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_no_partial_sum_can_round_at_a_gpu_s_size(dtype):
    left, right = Builder(dtype, 4096, np.random.default_rng(0))._factors(61, 4096, (4096, 67))
    assert 0 < (abs(left) @ abs(right)).max() + 8 <= 2 / torch.finfo(dtype).eps


@pytest.mark.slow
@pytest.mark.parametrize(("world_size", "rank"), [(2, 0), (3, 2)])
def test_parity_of_a_built_in_workload_says_which_rank_computes_wrongly(run, world_size, rank):
    keys = {"world_size": world_size, "workload": {"steps": 2}, "faults": [{"kind": "corrupt", "rank": rank}]}
    finding = run(keys | {"checks": ["parity"]}).finding("parity")
    assert (finding.rank, finding.message.endswith(f"rank {rank} computes wrong values")) == (rank, True)


@pytest.mark.slow
def test_parity_also_names_a_rank_that_errs_only_in_the_workload_s_own_operators(run):
    plant = """
        from torch.nn import functional
        real = functional.layer_norm
        if rank == 1:
            functional.layer_norm = lambda *args, **kwargs: real(*args, **kwargs) * 1.01
    """
    finding = run({"world_size": 3, "workload": {"steps": 2}, "checks": ["parity"]}, plant=plant).finding("parity")
    assert (finding.rank, "trained alone" in finding.hint) == (1, True)


def test_a_hardware_fault_that_nothing_meets_is_no_pass(run):
    ran = run({"checks": [{"all_reduce": {"sizes": [1]}}], "faults": [{"kind": "corrupt", "rank": 1}]})
    assert (ran.summary.exit_code, "Add the check compute" in ran.job.message) == (3, True)


# No synthetic case calls these operators, and one bit of one element is wrong.
ONE_WRONG_BIT = """
    import itertools, torch
    from harness.rank.patching import intercept_operators
    calls = itertools.count()
    def run(operator, args, kwargs):
        output = operator(*args, **kwargs)
        if rank == {rank} and str(operator) == "aten.{operator}.default" and {when}:
            output.view(torch.int32)[0, 0] ^= 1
        return output
    intercept_operators(run)
"""


@pytest.mark.slow
@pytest.mark.every_case
@pytest.mark.parametrize(
    ("world_size", "rank", "operator", "when", "code", "line"),
    [
        (3, 0, "tanh", "True", "outvoted", "loss = "),
        (2, 1, "tanh_backward", "next(calls) % 2", "unstable_result", "loss.backward"),
        (2, 1, "tanh", "spec.name == 'the step again' and output.view(7, 7, 7)", "refused", "loss = "),
        (2, 1, "tanh", "True", "devices_disagree", "loss = "),
    ],
)
def test_a_device_that_errs_only_in_the_script_s_own_step_is_named(run, world_size, rank, operator, when, code, line):
    plant = ONE_WRONG_BIT.format(rank=rank, operator=operator, when=when)
    scenario = {"world_size": world_size, "workload": "train.py", "checks": [SMALL]}
    finding = run(scenario, files={"train.py": script()}, plant=plant).finding("compute")
    assert (finding.code, finding.rank) == (code, None if code == "devices_disagree" else rank)
    assert (f"aten.{operator} " in finding.message, finding.location) == (True, line_of(script(), line))


@pytest.mark.slow
def test_a_step_that_no_device_can_repeat_is_no_pass(run):
    plant = """
        from harness.checks.compute import stored_calls
        def lost(*args): raise RuntimeError("cannot read it")
        stored_calls.load = lost
    """
    ran = run({"workload": "train.py", "checks": [SMALL]}, files={"train.py": script()}, plant=plant)
    assert ran.unverified("compute") == "nothing_repeated"


@pytest.mark.slow
def test_a_lone_device_with_two_results_gets_a_warning(run):
    plant = ONE_WRONG_BIT.format(rank=0, operator="tanh", when="next(calls) % 2")
    ran = run({"world_size": 1, "workload": "train.py", "checks": [SMALL]}, files={"train.py": script()}, plant=plant)
    assert ran.passed("compute") and [one.code for one in ran.job.check("compute").warnings] == ["unstable_result"]


@pytest.mark.slow
def test_the_local_operators_of_a_sharded_update_are_repeated(run):
    plant = ONE_WRONG_BIT.format(rank=2, operator="sqrt", when="output.dim() == 2")
    wrap = "from torch.distributed.fsdp import fully_shard; model = fully_shard(net)"
    scenario = {"world_size": 3, "workload": "train.py", "checks": [SMALL]}
    finding = run(scenario, files={"train.py": script(wrap=wrap)}, plant=plant).finding("compute")
    assert (finding.code, finding.rank, "aten.sqrt " in finding.message) == ("outvoted", 2, True)


def test_healthy_devices_repeat_a_step_with_dropout_and_strided_inputs(train):
    net = "net = nn.Sequential(nn.Linear(6, 12), nn.BatchNorm1d(12), nn.Dropout(), nn.Linear(12, 3))"
    said = train([SMALL], net=net, before="x = x.T.contiguous().T").passed("compute")
    assert "operator calls of the script's first step" in said and "could not be stored" not in said


@pytest.mark.parametrize("mode", ["int8", "float8"])
def test_the_exact_inputs_of_8_bit_products_survive_their_dtype(mode):
    for size in (32, 100, 512):
        operation = tensor_core_matmul(mode, size, np.random.default_rng(0))
        assert torch.equal(operation.inputs[0].double() @ operation.inputs[1].double(), operation.answer.double())
