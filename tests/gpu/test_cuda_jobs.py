"""Jobs on CUDA, with one card and with two."""

import pytest

pytestmark = pytest.mark.slow

SCRIPT = """
import os, time, torch, torch.distributed as dist
local_rank = int(os.environ["LOCAL_RANK"])
{choose}
dist.init_process_group("nccl")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(3):
    batch = torch.randn(4, 8, generator=torch.Generator().manual_seed(10 * step + dist.get_rank()))
    optimizer.zero_grad()
    model(batch.to(device)).square().mean().backward()
    {before_step}
    optimizer.step()
"""
BY_LOCAL_RANK = "torch.cuda.set_device(local_rank); device = torch.device('cuda', local_rank)"


@pytest.fixture
def check_script(run, gpus):
    def check(cards, choose=BY_LOCAL_RANK, before_step="", checks=("replicas",), plant=None, **keys):
        scenario = gpus(cards) | {"workload": "train.py", "backend": "auto"} | keys
        scenario |= {"checks": list(checks)} if checks else {}
        return run(scenario, files={"train.py": SCRIPT.format(choose=choose, before_step=before_step)}, plant=plant)

    return check


@pytest.mark.parametrize("cards", [1, 2])
def test_auto_puts_a_rank_on_each_gpu_and_the_checks_pass(run, gpus, sized, cards):
    checks = [sized("compute", size=64), sized("links", size="1MiB"), sized("all_reduce", ops="sum", sizes=[5])]
    checks += [sized("bandwidth", sizes=["1KiB"], calls="all_reduce"), "replicas", "repeatable", "parity", "throughput"]
    ran = run(gpus(cards) | {"world_size": "auto", "backend": "auto", "workload": {"steps": 5}, "checks": checks})
    assert ran.passed("compute") and ran.passed("repeatable")
    assert (ran.job.world_size, ran.job.backend, ran.job.idle) == (cards, "nccl", [])
    assert [verdict.environment["device"] for verdict in ran.ranks] == [f"cuda:{index}" for index in range(cards)]
    assert ("mfu" in ran.job.check("throughput").metrics) == ("float32" in ran.job.environment["peak_flops"])


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "tensor", "spatial"])
def test_each_strategy_matches_one_process_over_nccl(run, gpus, strategy):
    keys = {"backend": "nccl", "strategy": strategy, "workload": {"steps": 3}, "checks": ["parity"]}
    assert run(gpus(1) | keys).passed("parity")


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_two_ranks_share_one_gpu_over_gloo(run, gpus, precision):
    keys = {"device": "cuda", "precision": precision, "workload": {"steps": 3}, "checks": ["replicas", "parity"]}
    ran = run(gpus(1) | keys)
    assert ran.passed("parity")
    assert [verdict.environment["device"] for verdict in ran.ranks] == ["cuda:0"] * 2


def test_a_flipped_bit_is_seen_by_the_checksum_on_the_device(run, gpus):
    keys = {"device": "cuda", "world_size": 3, "workload": {"steps": 3}, "checks": ["replicas"]}
    finding = run(gpus(1) | keys | {"faults": [{"kind": "bitflip", "rank": 1, "step": 2}]}).finding("replicas")
    assert (finding.rank, finding.step, finding.device) == (1, 2, "cuda:0")


def test_tensor_core_products_are_exact_and_a_wrong_one_is_named(run, gpus):
    plant = "import torch; real = torch._int_mm; torch._int_mm = lambda *inputs: real(*inputs) + 1"
    compute = {"size": 64, "memory": "1MiB", "operations": "matmul", "dtypes": ["tf32", "int8", "float8"]}
    scenario = gpus(1) | {"backend": "nccl", "world_size": 1, "checks": [{"compute": compute}]}
    assert run(scenario).passed("compute")
    assert run(scenario, plant=plant).finding("compute").tensor == "matmul int8[0, 0]"


def test_a_corrupt_gpu_is_named_with_its_uuid(run, gpus, sized):
    keys = {"backend": "nccl", "checks": [sized("compute", size=64)], "faults": [{"kind": "corrupt", "rank": 1}]}
    ran = run(gpus(2) | keys)
    finding = ran.finding("compute")
    assert (finding.rank, finding.device) == (1, "cuda:1")
    assert (
        finding.placements[0].gpu_uuid == ran.ranks[1].environment["gpu_uuid"] != ran.ranks[0].environment["gpu_uuid"]
    )


@pytest.mark.parametrize(("keys", "idle"), [({"backend": "nccl", "world_size": 1}, "GPU 1"), ({}, "GPUs 0 and 1")])
def test_idle_gpus_are_named_in_every_report(run, gpus, keys, idle):
    ran = run(gpus(2) | keys | {"workload": {"steps": 2}, "checks": ["finite"]})
    assert ran.job.idle == [f"{idle} of {ran.job.environment['host']}"]
    for report in ("report.html", "summary.md", "junit.xml", "metrics.prom"):
        assert f"{idle} of " in (ran.folder / report).read_text(), report


@pytest.mark.parametrize("check", ["compute", "throughput"])
def test_a_missing_gpu_is_not_hidden_from_a_check_of_hardware_or_speed(run, gpus, check):
    ran = run(gpus(1) | {"backend": "nccl", "checks": [check]})
    assert ran.unverified(check) == "too_few_gpus"
    assert "device=cuda" in ran.job.check(check).findings[0].hint


def test_a_halo_that_gloo_cannot_send_is_refused(run, gpus):
    ran = run(gpus(1) | {"device": "cuda", "strategy": "spatial", "checks": ["parity"]})
    assert ran.unverified("parity") == "needs_nccl"


def test_a_script_chooses_its_own_gpu(check_script):
    ran = check_script(2, checks=["replicas", "repeatable", "parity", "finite"])
    assert ran.passed("parity")
    assert [verdict.environment["device"] for verdict in ran.ranks] == ["cuda:0", "cuda:1"]


def test_a_missing_set_device_fails_as_under_torchrun(check_script):
    assert check_script(2, choose="device = 'cuda'").finding("liveness").code == "rank_raised"


def test_a_script_may_hide_the_other_gpus_before_cuda_starts(check_script):
    choose = "cards = os.environ.get('CUDA_VISIBLE_DEVICES', '0,1').split(',')\n"
    ran = check_script(2, choose=choose + "os.environ['CUDA_VISIBLE_DEVICES'] = cards[local_rank]; device = 'cuda:0'")
    assert ran.passed("replicas")
    assert len({verdict.environment["gpu_uuid"] for verdict in ran.ranks}) == 2


def test_a_script_may_name_a_gpu_for_each_rank_where_there_is_one(check_script):
    choose = "os.environ['CUDA_VISIBLE_DEVICES'] = str(local_rank); device = 'cuda:0'"
    ran = check_script(1, choose=choose, checks=["replicas", "parity"])
    assert ran.passed("parity") and "shared 1 GPU" in ran.job.message


def test_a_script_for_two_gpus_runs_on_one_over_nccl(check_script):
    ran = check_script(1, checks=None)
    assert ran.passed("parity") and ran.job.check("throughput").status == "skip"
    assert (ran.job.backend, ran.ranks[1].environment["device"]) == ("nccl", "cuda:0")
    assert "shared 1 GPU" in ran.job.message and "speed was not measured" in ran.job.message
    assert ran.job.transports == ["NET/Socket"]
    assert not any("NCCL" in log.read_text() for log in ran.folder.rglob("*.log"))


def test_nccl_s_log_still_reaches_a_user_who_asks_for_it(run, gpus):
    keys = {"backend": "nccl", "checks": [{"all_reduce": {"ops": "sum", "sizes": [5]}}], **gpus(1)}
    keys["env"]["NCCL_DEBUG"] = "INFO"
    ran = run(keys)
    assert "via NET/Socket" in ran.log(0)
    assert "nccl via NET/Socket" in (ran.folder / "summary.md").read_text()


@pytest.mark.every_case
@pytest.mark.parametrize("refusal", ["raise RuntimeError('NCCL error')", "time.sleep(600)"])
def test_gloo_stands_in_where_nccl_cannot_share_a_gpu(check_script, refusal):
    plant = f"""
        import time
        from harness.probes import shared_nccl
        def refuse(context, options):
            {refusal}
        shared_nccl.sum_ranks = refuse
    """
    ran = check_script(1, checks=["replicas", "parity"], plant=plant, timeout=15)
    assert ran.passed("parity")
    assert (ran.job.backend, ran.ranks[1].environment["device"]) == ("gloo", "cuda:0")
    assert "gloo stood in for NCCL" in ran.job.message


UNORDERED_SUM = (
    "model.module.bias.grad += (os.getpid() * 1e-7 if not torch.are_deterministic_algorithms_enabled() else 0)"
)
WITHOUT_DETERMINISTIC_KERNEL = "; torch.zeros(4).put_(torch.tensor([0]), torch.ones(1))"


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("before_step", "status"),
    [
        (UNORDERED_SUM + WITHOUT_DETERMINISTIC_KERNEL + "; import random; random.random()", "pass"),
        ("import random; model.module.bias.grad += random.random()", "fail"),
        (UNORDERED_SUM + "; model.module.bias.grad += hash('label') % 1000", "fail"),
        ("model.module.bias.grad += os.getpid() * 1e-7", "unverified"),
        ("torch.use_deterministic_algorithms(False); model.module.bias.grad += os.getpid() * 1e-7", "unverified"),
        (UNORDERED_SUM.replace("os.getpid() * 1e-7", "hash('label') % 1000"), "unverified"),
        (UNORDERED_SUM + "; model.module.weight.grad.fill_(float('inf'))", "unverified"),
    ],
)
def test_the_rounding_of_cuda_kernels_is_told_from_other_differences(check_script, before_step, status):
    ran = check_script(1, before_step=before_step, checks=["repeatable"], determinism="off")
    assert ran.job.check("repeatable").status == status, str(ran)


def test_the_library_s_setup_takes_a_shared_gpu(check_script):
    choose = (
        "from harness import seeding; device = seeding.setup(0, backend='nccl').device; dist.init_process_group = str"
    )
    assert check_script(1, choose=choose, checks=["replicas", "seeding"]).passed("seeding")


def test_a_fault_on_a_shared_gpu_is_still_found(check_script):
    ran = check_script(1, before_step="model.module.bias.grad += local_rank")
    assert ran.finding("replicas").tensor == "bias"


def test_a_script_s_own_misuse_of_nccl_is_not_blamed_on_sharing(check_script):
    ran = check_script(1, before_step="raise dist.DistBackendError('NCCL error: invalid argument')")
    assert (ran.finding("liveness").code, ran.job.backend) == ("rank_raised", "nccl")


def test_a_script_that_cannot_share_a_gpu_runs_on_the_cpu(check_script):
    too_large = "if local_rank and model.module.bias.is_cuda | ('FAKE_GPUS' in os.environ) and "
    too_large += "os.environ.get('CUDA_VISIBLE_DEVICES') != '': raise torch.OutOfMemoryError('CUDA out of memory')"
    ran = check_script(1, before_step=too_large)
    assert ran.passed("replicas")
    assert "could not share a GPU" in ran.job.message
    assert ran.job.idle == [f"GPU 0 of {ran.job.environment['host']}"]


def test_auto_lets_a_script_stay_on_gloo_and_the_cpu(train, gpus):
    ran = train(["replicas"], gpus(2) | {"backend": "auto"})
    assert ran.passed("replicas")
    assert (ran.job.backend, ran.job.idle) == ("gloo", [f"GPUs 0 and 1 of {ran.job.environment['host']}"])
    assert train(["replicas"], gpus(2) | {"backend": "nccl"}).summary.exit_code == 3


def test_backend_checks_leave_nccl_all_its_algorithms(run, gpus):
    plant = """
        import torch, torch.distributed as dist
        init = dist.init_process_group
        def join(*args, **kwargs):
            print("deterministic:", torch.are_deterministic_algorithms_enabled())
            init(*args, **kwargs)
        dist.init_process_group = join
    """
    keys = {"backend": "nccl", "world_size": 1, "checks": [{"all_reduce": {"ops": "sum", "sizes": [5]}}]}
    ran = run(gpus(1) | keys, plant=plant)
    assert ran.passed("all_reduce")
    assert "deterministic: False" in ran.log(0)
    assert "NCCL_ALGO" not in ran.job.environment["variables"]


def test_a_script_that_captures_cuda_graphs_is_unverified(check_script):
    ran = check_script(1, before_step="torch.cuda.is_current_stream_capturing = lambda: True")
    assert ran.unverified("replicas") == "cuda_graphs"


def test_gpus_whose_health_cannot_be_read_are_unverified(run, gpus):
    plant = "import sys, torch; sys.modules['pynvml'] = None; torch.version.cuda = torch.version.cuda or '13.0'"
    assert run(gpus(2) | {"backend": "nccl", "checks": ["hosts"]}, plant=plant).unverified("hosts") == "no_nvml"
