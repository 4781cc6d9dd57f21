"""The real Lightning, Accelerate, transformers, DeepSpeed and FSDP."""

from pathlib import Path

import pytest

FRAMEWORKS = Path(__file__).parents[1] / "frameworks"

pytestmark = pytest.mark.slow


@pytest.fixture
def check(run):
    def check_script(
        name, *args, checks=("replicas", "parity", "data", "finite"), without=(), instead=None, steps=8, **keys
    ):
        source = (FRAMEWORKS / f"{name}.py").read_text()
        for text, other in (dict.fromkeys(without, "") | (instead or {})).items():
            assert text in source
            source = source.replace(text, other)
        scenario = (
            {
                "workload": {"script": "train.py", "args": args, "steps": steps},
                "timeout": "5m",
            }
            | ({"checks": checks} if checks else {})
            | keys
        )
        return run(scenario, files={"train.py": source})

    return check_script


@pytest.mark.parametrize(
    "command",
    ["lightning_trainer", "fabric_loop", "accelerate_loop", "hf_trainer --arrow", "deepspeed_zero"],
)
def test_shared_imports_change_neither_weights_nor_findings(check, monkeypatch, command):
    shared = check(*command.split(), checks=None)
    monkeypatch.setenv("HARNESS_SHARE_IMPORTS", "off")
    separate = check(*command.split(), checks=None)
    shared.passed("parity")
    assert "each rank runs" not in shared.log(0)
    assert shared.job.environment["weights_digest"] == separate.job.environment["weights_digest"]
    assert verdicts(shared) == verdicts(separate)


def verdicts(ran):
    return [(check.name, check.status, check.reason, check.findings) for check in ran.job.checks]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("fabric_loop", 'accelerator="cpu", strategy="ddp", devices=int(os.environ.get("WORLD_SIZE", 1))'),
        ("lightning_trainer", 'accelerator="cpu", strategy=a.strategy, devices=a.devices, '),
    ],
)
def test_bare_lightning_objects_join_the_job(check, name, arguments):
    check(name, checks=["replicas"], without=[arguments]).passed("replicas")


def test_accelerate_with_its_own_shuffle(check):
    check("accelerate_loop", "--no-cpu-flag").passed("parity")


@pytest.mark.nightly
def test_transformers_trainer_with_dropout(check):
    assert "dropout" not in check("hf_trainer", "--dropout", "0.1", "--ragged").passed("parity")


def test_transformers_trainer_without_token_average_fails(check):
    finding = check("hf_trainer", "--ragged", "--no-token-average", checks=["parity"]).finding("parity")
    assert (finding.step, "Rank 0 divides its loss by" in finding.hint) == (1, True)


def test_a_trainer_whose_devices_are_fixed_in_the_code_runs_as_one_process(check):
    check("lightning_trainer", checks=["parity"], instead={"devices=a.devices": "devices=2"}).passed("parity")


def test_lightning_on_a_gpu_in_mixed_precision(check):
    ran = check("lightning_trainer", instead={'accelerator="cpu"': 'accelerator="gpu", precision="16-mixed"'})
    ran.passed("parity")
    assert "autocast or GradScaler too" in ran.job.message


@pytest.mark.nightly
def test_transformers_trainer_in_bfloat16(check):
    ran = check("hf_trainer", "--bf16", "--no-cpu-flag")
    ran.passed("parity")
    assert "autocast or GradScaler too" in ran.job.message


@pytest.mark.nightly
def test_resume_with_the_transformers_trainer(check):
    resume = {"args": "--save-steps {save_step}", "resume_args": "--resume hf_out/checkpoint-{save_step}"}
    assert "after step 4" in check("hf_trainer", "--dropout", "0.1", checks=[{"resume": resume}]).passed("resume")
    assert check("hf_trainer", "--only-model", checks=[{"resume": resume}]).finding("resume").code == "optimizer_state"


def test_resume_with_lightning(check):
    resume = {"args": "--save-steps {save_step}", "resume_args": "--resume saved/step={save_step}.ckpt"}
    assert "after step 8" in check("lightning_trainer", checks=[{"resume": resume}], steps=16).passed("resume")


@pytest.mark.nightly
def test_whole_shares_of_an_arrow_dataset(check):
    assert "could not be compared" not in check("hf_trainer", "--arrow", checks=["data"], steps=2).passed("data")
    finding = check("hf_trainer", "--arrow", "--own-order", checks=["data"], steps=2).finding("data")
    assert "shares of ranks 0 and 1 overlap" in finding.message


@pytest.mark.parametrize("stage", "123")
def test_deepspeed(check, stage):
    # Each rank starts from weights of its own, which the copies must be given.
    check("deepspeed_zero", "--stage", stage, instead={"model = nn.": "torch.seed(); model = nn."}).passed("parity")


def test_zero_s_replicated_weights_are_compared(check):
    assert "4 tensors" in check("deepspeed_zero", "--stage", "2", checks=["replicas"]).passed("replicas")
    drift = {"engine.step()": "engine.step(); model[0].bias.data += torch.distributed.get_rank()"}
    assert (
        check("deepspeed_zero", "--stage", "1", checks=["replicas"], instead=drift).finding("replicas").tensor
        == "0.bias"
    )


@pytest.mark.nightly
def test_deepspeed_with_faults(check):
    scaled = {"engine.backward(loss)": "engine.backward(loss / torch.distributed.get_world_size())"}
    ran = check("deepspeed_zero", "--stage", "3", "--bug", "same_data", instead=scaled)
    assert (ran.finding("parity").step, ran.finding("data").code) == (1, "shared_samples")


@pytest.mark.parametrize(
    ("arguments", "world_size"),
    [("fsdp1", 2), ("fsdp1 --orig-params", 3), ("fsdp2", 2), ("fsdp2tp", 4), ("pp", 2), ("pp", 4)],
)
def test_sharded_training_has_parity(check, arguments, world_size):
    check("sharded", *arguments.split(), world_size=world_size, steps=4).passed("parity")


@pytest.mark.parametrize(
    ("arguments", "world_size", "name", "code"),
    [
        ("fsdp1 --bug local_clip", 2, "parity", "gradient_differs"),
        ("fsdp1 --orig-params --bug local_clip", 2, "parity", "gradient_differs"),
        ("fsdp2tp --bug tp_data", 4, "data", "other_samples_in_group"),
        ("pp --bug sum", 2, "parity", "micro_batches_summed"),
    ],
)
def test_sharded_training_with_a_fault(check, arguments, world_size, name, code):
    finding = check("sharded", *arguments.split(), checks=[name], world_size=world_size, steps=3).finding(name)
    assert (finding.code, finding.step) == (code, 1)


def test_pipeline_stage_with_a_wrong_gradient(check):
    halved = {
        "        optimizer.step()": "        if rank: next(model.parameters()).grad /= 2\n        optimizer.step()"
    }
    finding = check("sharded", "pp", checks=["parity"], instead=halved, steps=3).finding("parity")
    assert (finding.tensor, finding.rank) == ("2.0.weight", 1)


def test_pipeline_whose_gradients_are_all_scaled_is_told_where_to_divide(check):
    doubled = {
        "        optimizer.step()": "        for p in model.parameters(): p.grad *= world\n        optimizer.step()"
    }
    finding = check("sharded", "pp", checks=["parity"], instead=doubled, steps=3).finding("parity")
    assert "scale_grads" in finding.hint


def test_pipeline_that_divides_its_gradients_itself(check):
    divided = {"        optimizer.step()": "        for p in model.parameters(): p.grad /= 4\n        optimizer.step()"}
    check("sharded", "pp", "--bug", "sum", checks=["parity"], instead=divided, steps=3).passed("parity")


def test_partial_gradients(check):
    check("sequence_parallel").passed("parity")
    lost = {
        "    optimizer.step();": (
            "    if dist.get_rank(): model[1].weight.grad.to_local().zero_()\n    optimizer.step();"
        )
    }
    assert check("sequence_parallel", checks=["parity"], instead=lost).finding("parity").tensor == "1.weight"


@pytest.mark.nightly
def test_fsdp_in_mixed_precision_where_one_process_goes_without(check):
    policy = (
        "mp_policy=torch.distributed.fsdp.MixedPrecisionPolicy(torch.bfloat16 if world > 1 else None, None,"
        " torch.float32)"
    )
    ran = check("sharded", "fsdp2", instead={'block, mesh=mesh["dp"]': f'block, mesh=mesh["dp"], {policy}'}, steps=3)
    assert "mixed precision was off" in ran.passed("parity")


@pytest.mark.parametrize("framework", ["dcp", "trainer", "lightning", "accelerate", "deepspeed"])
def test_a_long_run_reaches_its_intervals_its_end_and_a_restart(check, framework):
    ran = check("long_runs", framework, checks=["resume"], steps=3)
    assert "every 1,000 steps" in ran.passed("liveness") and "did not reach" not in ran.passed("liveness")
    assert "resumed with --resume" in ran.passed("resume")
    assert (
        check("long_runs", framework, "--forget", checks=["resume"], steps=3).finding("resume").code
        == "optimizer_state"
    )


@pytest.mark.nightly
def test_lightning_s_progress_bar_is_read(check):
    assert check("long_runs", "lightning", checks=["evaluation"], steps=3).passed("evaluation")
    ran = check("long_runs", "lightning", "--forget", checks=["evaluation"], steps=3)
    assert ran.finding("evaluation").code == "never_reduced"
