import textwrap
from pathlib import Path

import pytest
from training_script import line_of

from harness.errors import UsageError

ZOO = Path(__file__).parents[1] / "zoo"
CHECKS = [{"resume": {"args": ["{steps}", "{checkpoint}"]}}]
SCENARIO = {"workload": {"script": "train.py", "steps": 6}}
LOAD = """
    total, path = int(sys.argv[1]), sys.argv[2]
    done = 0
    if os.path.exists(path):
        done, weights, moments = torch.load(path)
        {}
        optimizer.load_state_dict(moments)
"""
PARTS = {
    "setup": LOAD.format("net.load_state_dict(weights)"),
    "before": "if not done < step <= total: continue",
    "end": "if rank == 0: torch.save((total, net.state_dict(), optimizer.state_dict()), path)",
}


def test_correct_checkpoint_passes(train):
    assert "after step 3" in train(CHECKS, SCENARIO, **PARTS).passed("resume")


@pytest.mark.parametrize(
    ("parts", "code", "rank"),
    [
        ({"before": "if step > total - done: continue"}, "data_position", None),
        ({"setup": LOAD.format("if rank == 0: net.load_state_dict(weights)")}, "weights", 1),
        ({"end": ""}, "weights", None),
        ({"before": "if not done < step <= total + bool(done): continue"}, "step_count", None),
    ],
)
def test_says_what_was_lost(train, parts, code, rank):
    finding = train(CHECKS, SCENARIO, **PARTS | parts).finding("resume")
    assert (finding.code, finding.rank) == (code, rank)


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("without_optimizer", "optimizer_state"),
        ("without_scheduler", "learning_rate"),
        ("with_rank0_rng", "random_state"),
    ],
)
def test_names_the_loss_in_the_zoo(run, name, code):
    checks = [{"resume": {"args": "--steps {steps} --checkpoint {checkpoint}"}}]
    ran = run({"workload": {"script": str(ZOO / f"resume_{name}.py"), "steps": 10}, "checks": checks})
    assert ran.finding("resume").code == code


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        ({"before": ""}, "does_not_stop"),
        ({"seed": ""}, "not_repeatable"),
        ({"after": "optimizer.param_groups[0]['lr'] = 0.01 * (1 - step / total)"}, "schedule_follows_steps"),
    ],
)
def test_undecidable_scripts_are_unverified(train, parts, reason):
    assert train(CHECKS, SCENARIO, **PARTS | parts).unverified("resume") == reason


@pytest.mark.parametrize(("share", "lost"), [(0.1, True), (1.0, False)])
def test_a_moving_average_must_be_restored_but_not_a_plain_copy(train, share, lost):
    parts = PARTS | {
        "setup": "import copy\naverage = copy.deepcopy(net)\n" + textwrap.dedent(PARTS["setup"]),
        "after": f"for old, new in zip(average.parameters(), net.parameters()): old.data.lerp_(new.data, {share})",
    }
    check = train(CHECKS, SCENARIO, **parts).job.check("resume")
    assert (check.status, check.reason) == (("fail", "other_model") if lost else ("pass", None))


def test_args_must_say_where_to_stop(train):
    with pytest.raises(UsageError, match="where to stop"):
        train([{"resume": {"args": "--verbose"}}])


def saving(option, path, load="optimizer.load_state_dict(moments)", save="optimizer.state_dict()"):
    """A script that saves after its third step, and resumes from `path` unless that is empty."""
    setup = f"""
        import argparse
        parser, done = argparse.ArgumentParser(), 0
        {option}
        args = parser.parse_args()
        if path := {path}:
            done, weights, moments = torch.load(path)
            net.load_state_dict(weights)
            {load}
    """
    after = f"if step == 3 and rank == 0: torch.save((step, net.state_dict(), {save}), 'last.pt')"
    return {"setup": setup, "before": "if step <= done: continue", "after": after}


@pytest.mark.parametrize(
    ("option", "path", "how"),
    [
        ("", "os.path.exists('last.pt') and 'last.pt'", "by itself"),
        ("parser.add_argument('--resume', action='store_true')", "args.resume and 'last.pt'", "with --resume."),
        ("parser.add_argument('--resume', nargs='?', const=True, default=False)", "args.resume", "with --resume '{"),
        ("parser.add_argument('--load-from')", "args.load_from", "with --load-from '{checkpoint}'"),
        ("parser.add_argument('--start')", "args.start == 'resume' and 'last.pt'", "with --start=resume"),
        ("parser.add_argument('--from_resume', type=int, default=0)", "args.from_resume and 'last.pt'", "with --from"),
        ("parser.add_argument('--resume')", "args.resume == 'latest' and 'last.pt'", "with --resume=latest"),
    ],
)
def test_finds_out_how_the_script_resumes(train, option, path, how):
    said = train(["resume"], **saving(option, path)).passed("resume")
    assert "the whole state" in said and f"resumed {how}" in said


def test_resume_args_say_what_cannot_be_found(train):
    parts = saving("parser.add_argument('--warm')", "args.warm")
    assert train(["resume", "finite"], **parts).job.check("resume").reason == "no_way_to_resume"
    assert train([{"resume": {"resume_args": "--warm {checkpoint}"}}], **parts).passed("resume")
    assert train([{"resume": {"resume_args": "--warm ''"}}], **parts).unverified("resume") == "not_resumed"


def test_says_how_a_restart_failed_before_it_read_anything(train):
    parts = saving("parser.add_argument('--resume')", "args.resume and 'model.bin'")
    check = train(["resume", "finite"], **parts).job.check("resume")
    assert check.reason == "no_way_to_resume" and "No such file or directory: 'model.bin'" in check.message


def test_state_that_was_never_saved_is_one_warning(train):
    parts = saving("parser.add_argument('--resume')", "args.resume", "", "None") | {"before": "x = F.dropout(x)"}
    ran = train(["resume"], **parts)
    (warning,) = ran.job.check("resume").warnings
    assert ran.passed("resume") and warning.location == line_of(ran.source, "torch.save")
    assert "the optimizer's state, the random state and the position in the data" in warning.message


def test_state_that_the_script_keeps_itself_shows_in_the_next_step(train):
    parts = saving("parser.add_argument('--resume'); seen = 0", "args.resume")
    ran = train(["resume"], backward="seen += 1; (loss * seen).backward()", **parts)
    assert "some other state" in ran.job.check("resume").warnings[0].message


@pytest.mark.parametrize(
    ("part", "update", "code"),
    [
        ("torch.optim.lr_scheduler.MultiStepLR(optimizer, [1000])", "optimizer.step(); part.step()", "learning_rate"),
        ("torch.amp.GradScaler('cpu', 1.0)", "part.scale(loss); part.step(optimizer); part.update()", "grad_scaler"),
    ],
)
def test_saved_state_must_be_loaded_even_if_it_shows_only_later(train, part, update, code):
    option, save = f"parser.add_argument('--resume'); part = {part}", "(optimizer.state_dict(), part.state_dict())"
    for load, reason in (("", code), ("part.load_state_dict(moments[1])", None)):
        parts = saving(option, "args.resume", f"optimizer.load_state_dict(moments[0]); {load}", save)
        assert train(["resume"], update=update, **parts).job.check("resume").reason == reason


def test_a_checkpoint_behind_a_link_is_found_and_an_earlier_one_is_named(train):
    link = "\nif step == 3 and rank == 0: os.rename('last.pt', '3.pt'); os.symlink('3.pt', 'x'); os.replace('x', 'now')"
    parts = saving("", "os.path.exists('now') and 'now'")
    assert "by itself" in train(["resume"], **parts | {"after": parts["after"] + link}).passed("resume")
    parts = saving("parser.add_argument('--resume', action='store_true')", "args.resume and '900.pt'")
    ran = train(["resume"], files={"900.pt": ""}, **parts | {"after": parts["after"] + link})
    assert ran.unverified("resume") and "900.pt" in ran.job.check("resume").message


def test_a_script_that_sets_no_seed_is_judged_too(train):
    ran = train(["resume"], seed="", **saving("parser.add_argument('--resume')", "args.resume", ""))
    finding = ran.finding("resume")
    assert (finding.code, finding.location) == ("optimizer_state", line_of(ran.source, "torch.load"))
    assert line_of(ran.source, "torch.save") in finding.message


def test_a_checkpoint_that_does_not_load_fails(train):
    parts = saving("parser.add_argument('--resume')", "args.resume", "model.load_state_dict(weights)")
    finding = train(["resume"], **parts).finding("resume")
    assert (finding.code, "Missing key" in finding.message + finding.stack) == ("restart_failed", True)


def test_an_object_that_torch_load_refuses_gets_its_remedy(train):
    finding = train(["resume"], **saving("parser.add_argument('--resume')", "args.resume", "", "args")).finding(
        "resume"
    )
    assert "pass weights_only=False" in finding.hint


def test_a_checkpoint_that_is_saved_under_two_names_is_one_checkpoint(train):
    parts = saving("parser.add_argument('--resume')", "args.resume", "", "args")
    parts["after"] += "\n" + parts["after"].replace("last.pt", "a_much_longer_name_for_the_same_state.pt")
    assert train(["resume"], **parts).finding("resume").code == "restart_failed"


def test_a_checkpoint_is_found_beside_a_larger_export(train):
    parts = saving("parser.add_argument('--resume')", "args.resume")
    parts["after"] += "\nif step == 3 and rank == 0: torch.save(torch.zeros(300_000), 'export.pt')"
    assert "the whole state" in train(["resume"], **parts).passed("resume")


def test_a_script_that_fails_on_the_file_that_it_chose_from_the_folder(train):
    parts = saving("parser.add_argument('--resume')", "args.resume and args.resume + '/last.pt'", "moments['absent']")
    parts["after"] += "\nif step == 3 and rank == 0: [torch.save(torch.zeros(900 + n), f'{n}.pt') for n in range(4)]"
    assert train(["resume"], **parts).finding("resume").code == "restart_failed"


def test_weights_that_are_saved_in_16_bits_are_said_to_be_rounded(train):
    parts = saving("parser.add_argument('--resume')", "args.resume")
    parts["after"] = parts["after"].replace("net.state_dict()", "{k: v.half() for k, v in net.state_dict().items()}")
    (warning,) = train(["resume"], **parts).job.check("resume").findings
    assert warning.message.endswith("does not bring back the exact weights") and "16 bits" in warning.hint
    parts["setup"] = parts["setup"].replace("net.load_state_dict(weights)", "net.load_state_dict({}, strict=False)")
    assert train(["resume"], **parts).finding("resume").code == "weights"


@pytest.mark.parametrize("is_saved", [True, False])
def test_a_moving_average_beside_16_bit_weights(train, is_saved):
    half = "{k: v.half() for k, v in %s.state_dict().items()}"
    save = f"(optimizer.state_dict(), {half % ('average' if is_saved else 'net')})"
    load = "optimizer.load_state_dict(moments[0]); average.load_state_dict(moments[1])"
    parts = saving(
        "parser.add_argument('--resume'); average = __import__('copy').deepcopy(net)", "args.resume", load, save
    )
    parts["after"] = parts["after"].replace("step, net.state_dict()", f"step, {half % 'net'}")
    update = "optimizer.step()\nfor a, p in zip(average.parameters(), net.parameters()): a.data.lerp_(p.data, 0.1)"
    (warning,) = train(["resume"], update=update, **parts).job.check("resume").findings
    assert ("moving average" in warning.message) != is_saved


@pytest.mark.parametrize(("use_cpu", "reason"), [(False, None), (True, "restart_failed")])
def test_a_trainer_that_only_the_harness_put_on_the_cpu_can_load_onto_its_device(train, use_cpu, reason):
    option = f"""parser.add_argument('--resume')
        class Trainer:
            args = argparse.Namespace(use_cpu={use_cpu})
            def load(self, path): return torch.load(path, map_location=torch.device('cpu:0'))"""
    parts = saving(option, "args.resume", "optimizer.load_state_dict(Trainer().load(path)[2])")
    assert train(["resume"], **parts).job.check("resume").reason == reason


def test_a_save_that_the_script_tests_before_it_trains_is_not_called_the_user_s(train):
    parts = saving("torch.save(0, f'last{rank}.pt'); torch.load(f'last{rank}.pt')", "None")
    assert train(["resume", "finite"], **parts).job.check("resume").reason == "no_way_to_resume"


def test_reading_a_checkpoint_to_copy_it_is_no_resuming(train):
    parts = saving("os.path.exists('last.pt') and __import__('shutil').copy('last.pt', f'old-{rank}')", "None")
    parts["after"] += "\nif step == 1 and os.path.exists('last.pt'): open('last.pt', 'rb').close()"
    assert train(["resume", "finite"], **parts).job.check("resume").reason == "no_way_to_resume"


def test_a_script_that_never_saves_is_skipped(train):
    assert train(["resume", "finite"]).job.check("resume").status == "skip"


@pytest.mark.slow
def test_a_checkpoint_for_each_rank_is_tied_to_the_world_size(train):
    parts = saving(
        "", "os.path.exists('1.pt') and f'{rank}.pt'", "assert world == 2; optimizer.load_state_dict(moments)"
    )
    parts["after"] = "if step == 3: torch.save((step, net.state_dict(), optimizer.state_dict()), f'{rank}.pt')"
    warnings = train(["resume"], {"thorough": True}, **parts).job.check("resume").warnings
    assert [one.code for one in warnings] == ["fixed_to_world_size"]


def test_a_moving_average_that_is_not_saved_is_a_warning(train):
    parts = saving("parser.add_argument('--resume'); import copy; average = copy.deepcopy(net)", "args.resume")
    parts["update"] = """
        optimizer.step()
        for old, new in zip(average.parameters(), net.parameters()): old.data.lerp_(new.data, 0.1)
    """
    assert "a moving average" in train(["resume"], **parts).job.check("resume").warnings[0].message
