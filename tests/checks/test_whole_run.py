"""What a script does every N steps, and at its end."""

import ast
import textwrap

import pytest
from training_script import line_of, script

from harness.instruments.counters import Counter
from harness.instruments.counters.rewriting import HANDLER, compile_rewritten
from harness.judging.intervals import Trend

STEPS = {"workload": {"script": "train.py", "steps": 3}}
# No loader: 100,000 steps in one loop.
ENDLESS = {
    "data": "def stream():\n    while True: yield features[rank::world] + torch.randn(6), labels[rank::world]",
    "epoch": "",
    "epochs": "1",
    "batches": "stream()",
}
INIT_BY_HAND = "dist.init_process_group('gloo', 'tcp://127.0.0.1:29555', rank=rank, world_size=2)"
STOP = "if step >= 100_000: break"
HANG = "dist.barrier() if rank else None"


def endless(train, after, checks=("finite",), keys=None, **parts):
    return train(list(checks), STEPS | (keys or {}), **ENDLESS | {"after": f"{textwrap.dedent(after)}\n{STOP}"} | parts)


@pytest.mark.slow
@pytest.mark.parametrize(
    "after",
    [
        f"if step % 100 == 0:\n    if step % 5000 == 0: {HANG}",
        f"if not step % 700: {HANG}",
        f"if step > 5000 and step % 700 == 0: {HANG}",
        f"in_warmup = step < 200\nif step % 700 == 0 and step >= 900: {HANG}",
        f"if step % 700 == 699: {HANG}",
        f"if every(step, 10**4) and every(step, 50): {HANG}",
        f"tokens += 1000 + step % 3\nif tokens >= due:\n    due += 10**7\n    {HANG}",
        f"if step * 96 // 10**6 > (step - 1) * 96 // 10**6: {HANG}",
        f"is_last = step == 99_999\nif is_last: {HANG}",
    ],
)
def test_a_hang_is_reached_however_its_interval_is_written(train, after):
    setup = "tokens, due = 0, 10**7\ndef every(count, interval): return count % interval == 0"
    ran = endless(train, after, setup=setup)
    finding = ran.finding("liveness")
    assert (finding.code, finding.location) == ("deadlock", line_of(ran.source, HANG))
    assert finding.message.startswith("skipping ahead")


def test_tests_that_belong_together_hold_together_and_the_verdict_lists_them(train):
    after = """
        if step % 100 == 0 and rank == 0: dist.barrier()
        if rank != 0 and not step % 100: dist.barrier()
        if step % 300 == 0: print("real step", step)
    """
    ran = endless(train, after, end="print('ended at', step)")
    said = ran.passed("liveness")
    assert f"every 300 steps ({line_of(ran.source, '% 300')}) and the script's own end" in said
    assert "real step 3\n" in ran.log(0) and "ended at 7" in ran.log(0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("check", "fault", "mended"),
    [
        ("parity", "scale = world", "scale = 2"),
        ("repeatable", "torch.seed()", "torch.manual_seed(1)"),
    ],
)
def test_the_steps_after_an_interval_are_compared(train, check, fault, mended):
    def checked(line):
        parts = {"setup": "scale = 1", "backward": "(scale * loss).backward()"}
        return endless(train, f"if step % 900 == 0: {line}", [check], **parts)

    assert checked(fault).finding(check).message.startswith("skipping ahead")
    assert "Skipping ahead" in checked(mended).passed(check)


@pytest.mark.slow
def test_a_seed_that_is_lost_during_training_fails_the_default_checks(run):
    source = script(**ENDLESS | {"after": f"if step % 900 == 0: torch.manual_seed(os.getpid())\n{STOP}"})
    finding = run(STEPS, files={"train.py": source}).finding("repeatable")
    assert finding.severity == "error" and "gives torch a new seed" in finding.hint


@pytest.mark.slow
def test_a_script_that_cannot_load_its_best_checkpoint_at_the_end_fails(train):
    end = "torch.save(net, f'best-{rank}.pt'); torch.load(f'best-{rank}.pt')"
    finding = endless(train, "", end=end).finding("liveness")
    assert finding.code == "rank_raised" and "Weights only load failed" in finding.message


def nested_loops(run, outer_test, batches):
    source = f"""
        import itertools, torch, torch.distributed as dist
        dist.init_process_group()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        batches, step, total = torch.randn(4, 3, 2), 0, 10**9
        while {outer_test}:
            for batch in {batches}:
                step += 1
                if total < step:
                    break
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()
        print("ended")
    """
    return run({"checks": ["finite"]} | STEPS, files={"train.py": textwrap.dedent(source)})


@pytest.mark.slow
@pytest.mark.parametrize("batches", ["batches", "itertools.cycle(batches)"])
def test_two_nested_loops_that_test_one_limit_both_end(run, batches):
    ran = nested_loops(run, "step <= total", batches)
    assert "reached the script's own end" in ran.passed("liveness") and "ended\n" in ran.log(0)


@pytest.mark.slow
def test_an_outer_loop_that_cannot_be_ended_is_stopped(run):
    said = nested_loops(run, "step / total <= 1", "batches").passed("liveness")
    assert "did not reach the script's own end, because the work at train.py:" in said


@pytest.mark.slow
def test_a_script_that_spawns_its_ranks_is_taken_to_its_end(run):
    body = script(**ENDLESS | {"after": STOP, "init": INIT_BY_HAND, "end": HANG})
    imports, _, rest = body.partition("dist.init_process_group")
    main = textwrap.indent(f"dist.init_process_group{rest}", "    ")
    source = f"{imports}def main(rank):\n{main}\nif __name__ == '__main__': torch.multiprocessing.spawn(main, nprocs=2)"
    ran = run({"checks": ["finite"]} | STEPS, files={"train.py": source})
    assert ran.finding("liveness").location == line_of(source, HANG)


@pytest.mark.slow
def test_accumulation_and_sharding_are_left_alone(train):
    parts = {
        "setup": "taken = 0",
        "before": "if step % world != rank: continue\ntaken += 1",
        "update": "if taken % 8 == 0: optimizer.step(); assert taken // 8 * 8 == taken",
        "backward": "loss.backward(); assert step - 2 * taken in (-1, 0)",
    }
    said = endless(train, "if taken % 800 == 0: print(taken)", **parts).passed("liveness")
    assert "every 100 steps" in said and "own end" in said


@pytest.mark.slow
def test_an_interval_of_epochs_is_reached(train):
    ran = train(["finite"], STEPS, epochs=1000, epoch=f"if epoch and epoch % 50 == 0: {HANG}")
    assert ran.finding("liveness").code == "deadlock"


@pytest.mark.slow
@pytest.mark.every_case
@pytest.mark.parametrize(
    ("after", "status"),
    [
        ("seen.append(step)\nif step % 30 == 0: print(seen[-30])", "pass"),
        ("if step % 30 == 0: 1 / 0", "fail"),
        ("if step % 5000 == 0: 1 / rank if world > 1 else 0", "fail"),
        ("seen.append(step)\nif step % 5000 == 0: print(seen[-5000])", "unverified"),
    ],
    ids=["only from skipping", "in real steps too", "only on ranks", "too far to tell"],
)
def test_a_crash_counts_only_if_skipping_is_not_its_cause(train, after, status):
    assert endless(train, after, setup="seen = []").job.check("liveness").status == status


@pytest.mark.slow
def test_a_long_evaluation_is_cut_short_and_said_to_be(train):
    after = "if step % 900 == 0:\n    with torch.no_grad():\n        while True: net(features)"
    said = endless(train, after).passed("liveness")
    assert "did not reach the script's own end, because the work at train.py:" in said


def test_an_early_save_never_reaches_an_allowed_folder(train, tmp_path):
    (real := tmp_path / "real").mkdir()
    (real / "last.pt").write_text("a week of training")
    after = f"if step % 900 == 0 and rank == 0: torch.save(net.state_dict(), '{real}/last.pt')"
    ran = endless(train, after, ["files", "resume"], {"allow_write": str(real)})
    assert "1 save" in ran.passed("liveness") and (real / "last.pt").read_text() == "a week of training"


@pytest.mark.slow
def test_it_can_be_switched_off(train):
    ran = endless(train, f"if step % 900 == 0: {HANG}", [{"liveness": {"whole_run": False}}, "finite"])
    assert "after step 3 was not checked" in ran.passed("liveness")


@pytest.mark.slow
def test_thorough_finds_what_only_a_remainder_shows(train):
    parts = {"loss": "loss = F.cross_entropy(model(x), y) * (world // 2 * 2 / world if world > 1 else 1)"}
    assert train(["parity"], STEPS, **parts).passed("parity")
    finding = train(["parity"], STEPS | {"thorough": True}, **parts).finding("parity")
    assert finding.message.startswith("on 3 ranks")


class Plain:
    """Does what the original operators do, and notes the form of each site."""

    def __init__(self):
        self.forms = []

    def divide(self, site, form, name, text, value, bound):
        self.forms.append(form)
        return value % bound if name == "mod" else value // bound

    def compare(self, site, form, name, left, right):
        self.forms.append(form)
        return getattr(__import__("operator"), name)(left, right)


@pytest.mark.parametrize(
    ("source", "forms"),
    [
        ("if step % 4 == 0 and step > 0: y = 1", ["multiple"]),
        ("if step % 4 < 2: y = 1", ["remainder"]),
        ("while step < 9: step += 9", ["limit", "limit"]),
        ("if step >= due: due += 5", ["threshold"]),
        ("y = [0, 1][step % 2]", []),
        ("if step < 100: y = step / 100", []),
        ("assert step % 2 == 0", []),
        ("if '%d' % step == '8': y = 1", []),
        ("@njit\ndef f(): return step % 2 == 0\ny = f()", []),
    ],
)
def test_only_tests_of_counters_are_rewritten(source, forms):
    plain, rewritten = ({"step": 8, "due": 3, "njit": lambda function: function} for _ in range(2))
    exec(source, plain)
    exec(compile_rewritten(source.encode(), "train.py", "train.py"), rewritten := rewritten | {HANDLER: Plain()})
    assert rewritten[HANDLER].forms == forms
    assert [plain.get(name) for name in ("y", "step", "due")] == [rewritten.get(name) for name in ("y", "step", "due")]


def test_an_error_in_a_rewritten_test_keeps_its_line():
    source = "step = 1\nif (\n    step\n    % 0\n) == 0: pass"
    with pytest.raises(ZeroDivisionError) as raised:
        exec(compile_rewritten(source.encode(), "train.py", "train.py"), {HANDLER: Plain()})
    assert raised.tb.tb_next.tb_lineno == ast.parse(source).body[1].test.left.lineno


@pytest.mark.parametrize(("start", "rate", "interval"), [(0, 1, 100), (1, 1, 100), (12_000, 1, 500), (0, 96, 1000)])
def test_the_real_step_of_an_interval_is_the_first_that_meets_it(start, rate, interval):
    (due,) = Trend(Counter(site="", form="multiple", bound=interval), start, rate).due()
    assert due == next(step for step in range(2, 10**5) if (start + rate * step) % interval == 0)
