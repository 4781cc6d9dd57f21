"""The CPU standing in for CUDA."""

import pytest

pytestmark = pytest.mark.slow

CUDA = {
    "init": """
        assert torch.cuda.is_available()
        local_rank = int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
        torch.cuda.set_device(local_rank)
        device = torch.device(f"cuda:{local_rank}")
        dist.init_process_group(backend="nccl", device_id=device)
    """,
    "net": "net = nn.Sequential(nn.Linear(6, 12), nn.BatchNorm1d(12), nn.Linear(12, 3)).cuda(local_rank)",
    "wrap": "model = DDP(nn.SyncBatchNorm.convert_sync_batchnorm(net).to(local_rank), device_ids=[local_rank])",
    "setup": "scaler = torch.amp.GradScaler('cuda')\ntotal = torch.zeros(1, device='cuda')",
    "before": "x, y = x.to(device, non_blocking=True), y.pin_memory().cuda()",
    "loss": "with torch.autocast('cuda', torch.bfloat16):\n    loss = F.cross_entropy(model(x), y)",
    "after": "torch.cuda.synchronize()\ndist.barrier(device_ids=[local_rank])",
}


def test_hard_coded_cuda_runs_on_the_cpu_and_faults_still_show(train):
    ran = train(**CUDA)
    ran.passed("parity")
    assert "stood in" in ran.job.message
    assert "exactly 2 times" in train(["parity"], **CUDA, backward="(loss * world).backward()").finding("parity").hint


def test_compiled_code_runs_eagerly_and_the_report_says_so(train):
    wrap = """
        torch.compiler.set_stance("eager_then_compile")
        model = torch.compile(DDP(net, device_ids=[local_rank]), mode="reduce-overhead")
        assert model._orig_mod.module is net
    """
    loss = """
        with torch.autocast("cuda", torch.bfloat16):
            logits = model(x).float()
        loss = F.cross_entropy(torch.cond(x.isfinite().all(), torch.clone, torch.tanh, (logits,)), y)
    """
    compiled = CUDA | {"net": "net = nn.Linear(6, 3).cuda()", "wrap": wrap, "loss": loss}
    ran = train(["replicas", "parity"], **compiled)
    ran.passed("parity")
    assert "torch.compile had no effect" in ran.job.notes[1]
    assert (
        "exactly 2 times" in train(["parity"], **compiled, backward="(loss * world).backward()").finding("parity").hint
    )


def test_cuda_that_is_first_used_in_a_later_step_is_mapped_too(train):
    ran = train(["replicas"], after="if step == 3: net[0].bias.data += torch.tensor(rank).cuda()")
    assert ran.finding("replicas").step == 4
    assert ran.job.environment["cuda_mapped_to_cpu"] and "stood in" in ran.job.notes[0]


def test_script_that_needs_a_real_gpu_is_unverified(train):
    assert train(["replicas"], setup="torch.cuda.CUDAGraph()").unverified("replicas") == "needs_cuda"


def test_script_that_keeps_its_ranks_together_only_on_gpus(train):
    wrap, after = "model = DDP(net.cuda()) if torch.cuda.is_available() else net", "dist.barrier()"
    ran = train(["replicas"], wrap=wrap, after=after)
    assert ran.passed("replicas") and ran.job.environment["cuda_mapped_to_cpu"]
    ran = train(["replicas"], wrap="model = net.cuda() if torch.cuda.is_available() else net", after=after)
    assert ran.finding("replicas").code == "replicas_differ" and not ran.job.environment.get("cuda_mapped_to_cpu")


ON = {"cuda_on_cpu": True}


@pytest.mark.parametrize(
    "parts",
    [
        {"seed": "torch.manual_seed(0)\nif torch.accelerator.device_count() < 2: sys.exit()"},
        {"wrap": "model = DDP(net.cuda()) if torch.cuda.is_available() else net"},
    ],
    ids=["leaves quietly", "trains alone"],
)
def test_script_that_does_without_a_gpu_what_it_should_not(train, parts):
    ran = train(["replicas", "parity"], **parts)
    ran.passed("parity")
    assert ran.job.environment["cuda_mapped_to_cpu"]
    assert train(["replicas"], {"cuda_on_cpu": "off"}, **parts).unverified("replicas") in (
        "no_steps",
        "no_communication",
    )


def test_script_that_leaves_anyway_shows_its_last_words(train):
    hint = train(["replicas"], setup="print('no data found'); sys.exit()").job.check("replicas").findings[0].hint
    assert "no data found" in hint and "test/logs/rank-0.log" in hint


def test_what_a_gpu_script_commonly_calls(train):
    setup = """
        import threading
        from torch.distributed.tensor import init_device_mesh
        device = torch.device(torch.accelerator.current_accelerator().type, rank)
        torch.accelerator.set_device_index(rank)
        assert (torch.cuda.current_device(), init_device_mesh("cuda", (world,)).size()) == (rank, world)
        stream, event = torch.cuda.Stream(), torch.cuda.Event(enable_timing=True)
        with torch.cuda.device(device), torch.cuda.stream(stream), torch.device(device):
            torch.ones(1).record_stream(stream)
        torch.cuda.current_stream().wait_stream(stream)
        assert event.elapsed_time(stream.record_event()) > 0
        own = torch.Generator(device).manual_seed(1)
        assert isinstance(own, torch.Generator) and torch.rand(1, device=device, generator=own) > 0
        state = torch.cuda.get_rng_state(device)
        with torch.random.fork_rng([rank]):
            drawn = torch.rand(3, device=device)
        assert torch.equal(drawn, torch.rand(3, device=device))
        torch.cuda.set_rng_state(state)
        assert torch.equal(drawn, torch.rand(3, device=device))
        dist.all_reduce(total := torch.ones(1).cuda(), dist._make_nccl_premul_sum(0.25))
        assert total == 0.25 * world
        moved = []
        (thread := threading.Thread(target=lambda: moved.append(total.to(device)))).start()
        thread.join()
        assert moved
        net[0].weight.register_hook(lambda gradient: gradient + torch.zeros(1, device=device))
    """
    train(["replicas"], ON, init='dist.init_process_group("nccl")', setup=setup).passed("replicas")


def test_an_installed_package_gets_the_same_answers(train):
    files = {"site-packages/library.py": "import torch\nGPUS = torch.cuda.device_count()"}
    setup = "sys.path.append('site-packages')\nimport library\nassert library.GPUS == world"
    train(["replicas"], ON, setup=setup, files=files).passed("replicas")


AMP = {
    "setup": "scaler = torch.amp.GradScaler(init_scale=4.0)",
    "loss": "with torch.autocast('cuda'):\n    loss = F.cross_entropy(logits := model(x), y)",
    "backward": "scaler.scale(loss).backward()",
    "update": "scaler.step(optimizer); scaler.update(); print(logits.dtype, scaler.get_scale())",
}


def test_cuda_autocast_and_grad_scaler_take_effect_or_the_verdict_says_that_they_did_not(train):
    ran = train(["replicas", "parity"], **AMP)
    ran.passed("parity")
    assert "torch.float16 4.0" in ran.log(0) and "autocast or GradScaler too" in ran.job.message
    ran = train(["replicas"], {"cuda_on_cpu": "off"}, **AMP)
    assert "torch.float16" not in ran.log(0) and "switched off" in ran.job.message


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ("dist.all_reduce(torch.ones(2, dtype=torch.uint16))", "needs_nccl"),
        ("assert features.cuda().is_cuda", "needs_cuda"),
    ],
)
def test_what_the_stand_in_lacks_is_no_failure(train, call, reason):
    assert train(["replicas"], **CUDA | {"after": call}).unverified("replicas") == reason


def test_a_slip_that_mentions_a_gpu_is_still_a_failure(train):
    assert "gpu_id" in train(["replicas"], **CUDA | {"after": "{}['gpu_id']"}).finding("liveness").message


@pytest.mark.parametrize("text", ["per_gpu_batch_size must be positive", "the batch per GPU needs to be even"])
def test_an_error_that_only_mentions_gpus_is_still_a_failure(train, text):
    assert text in train(["replicas"], **CUDA | {"after": f"raise ValueError({text!r})"}).finding("liveness").message


@pytest.mark.slow
def test_fsdp_offloads_a_full_state_dict(train):
    wrap = "from torch.distributed import fsdp\nmodel = fsdp.FullyShardedDataParallel(net.cuda())"
    save = """
        offloading = fsdp.FullStateDictConfig(offload_to_cpu=True, rank0_only=True)
        with model.state_dict_type(model, fsdp.StateDictType.FULL_STATE_DICT, offloading):
            state = model.state_dict()
        assert rank or state["0.weight"].shape == (12, 6)
    """
    train(["finite"], ON, wrap=wrap, after=save).passed("finite")
