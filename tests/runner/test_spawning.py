"""Scripts that start their own ranks."""

import textwrap

import pytest
from training_script import line_of, script

pytestmark = pytest.mark.slow

COUNT = "torch.cuda.device_count()"
SPAWN = f"mp.spawn(work, [{COUNT}], {COUNT})"
BY_HAND = f"""
    ranks = [mp.get_context({{!r}}).Process(target=work, args=[rank, {COUNT}]) for rank in range({COUNT})]
    [rank.start() for rank in ranks]
    [rank.join() for rank in ranks]
"""
# Port 1 is closed to the script: only the harness's own store can make this work.
INIT = "init_process_group('gloo', 'tcp://127.0.0.1:1', rank=rank, world_size=world)"


@pytest.fixture
def spawn(run):
    def check_script(start=SPAWN, checks=("replicas", "parity", "data"), scenario=None, **parts):
        imports, body = script(**{"init": INIT} | parts).split("TensorDataset\n", 1)
        source = (
            f"{imports}TensorDataset\nimport torch.multiprocessing as mp\n"
            "from torch.distributed import init_process_group\n"
            f"def work(rank, world, queue=None):\n{textwrap.indent(body, '    ')}\n"
            "def helper(seconds=600):\n    time.sleep(seconds)\n"
            f"if __name__ == '__main__':\n{textwrap.indent(textwrap.dedent(start), '    ')}\n"
        )
        ran = run({"workload": "train.py", "checks": checks} | (scenario or {}), files={"train.py": source})
        ran.source = source
        return ran

    return check_script


STARTS = {
    "spawn": SPAWN,
    "start_processes": f"mp.start_processes(work, [{COUNT}], {COUNT}, start_method='fork')",
    "spawned by hand": BY_HAND.format("spawn"),
    "forked by hand": BY_HAND.format("fork"),
    "after a helper": f"mp.Process(target=helper, daemon=True).start()\n{SPAWN}",
    "after a helper that ends": f"mp.Process(target=helper, args=[0]).start()\n{SPAWN}",
    "long after a helper": f"""
        (first := mp.get_context("spawn").Process(target=helper, args=[0])).start()
        first.join()
        time.sleep(3 * ({COUNT} > 1))
        {SPAWN}
    """,
    "one directly": f"{SPAWN} if {COUNT} > 1 else work(0, 1)",
}


@pytest.mark.parametrize("start", STARTS.values(), ids=STARTS)
def test_children_get_every_check(spawn, start):
    spawn(start).passed("parity")
    finding = spawn(start, ["parity"], backward="(loss * world).backward()").finding("parity")
    assert (finding.step, "exactly 2 times" in finding.hint) == (1, True)


def test_the_parent_runs_once_and_shares_what_it_made(spawn):
    start = f"""
        queue = mp.get_context("spawn").Queue()
        mp.spawn(work, [{COUNT}, queue], {COUNT})
        assert "RANK" not in os.environ
        print("got", sorted(queue.get() for _ in range({COUNT})))
    """
    ran = spawn(start, ["replicas"], {"world_size": 3, "cuda_on_cpu": "on"}, end="queue.put(rank); print('I am', rank)")
    assert ran.passed("replicas").startswith("4 tensors stayed identical on 3 ranks")
    assert [ran.log(rank).count("got [0, 1, 2]") for rank in range(3)] == [1, 0, 0]
    assert "I am 2" in ran.log(2)


@pytest.mark.parametrize("method", ["spawn", "fork"])
@pytest.mark.parametrize(
    ("fault", "code"),
    [("1 / 0", "rank_raised"), ("os.kill(os.getpid(), 11)", "rank_killed"), ("dist.barrier()", "deadlock")],
)
def test_a_child_s_fault_names_its_rank_and_line(spawn, method, fault, code):
    start = f"mp.start_processes(work, [3], 3, start_method={method!r})"
    ran = spawn(start, ["replicas"], {"world_size": 3}, after=f"if (rank, step) == (1, 2): {fault}")
    finding = ran.finding("liveness")
    assert (finding.code, finding.rank, finding.step, finding.location) == (code, 1, 3, line_of(ran.source, fault))


@pytest.mark.parametrize("start", [f"{SPAWN}\n1 / 0", "mp.spawn(work, [2, lambda: 1 / 0], 2)"], ids=["after", "at"])
def test_a_crash_of_the_parent_fails(spawn, start):
    ran = spawn(start, ["replicas"])
    assert "in the process that starts the ranks" in ran.finding("liveness").message
    assert ran.finding("liveness").location == line_of(ran.source, "1 / 0")


def test_a_spawned_rank_does_not_see_what_the_parent_set(spawn):
    assert "NameError" in spawn(f"rate = 1\n{SPAWN}", ["replicas"], after="rate").finding("liveness").message


@pytest.mark.parametrize("start", ["mp.spawn(work, [3], 3)", BY_HAND.replace(COUNT, "3").format("fork")])
def test_a_fixed_number_of_ranks_is_used_and_leaves_parity_undecided(spawn, start):
    ran = spawn(start)
    assert (ran.unverified("parity"), ran.job.check("replicas").status) == ("fixed_world_size", "pass")
    assert (len(ran.ranks), "a world size of 2 was not tested" in ran.job.notes[0]) == (3, True)


def test_a_store_of_the_script_s_own_does_not_listen(spawn):
    init = (
        "dist.init_process_group('gloo', store=dist.TCPStore('127.0.0.1', 1, world, rank == 0), rank=rank,"
        " world_size=world)"
    )
    spawn(
        init=init, after="import psutil; assert 1 not in [c.laddr.port for c in psutil.Process().net_connections()]"
    ).passed("parity")


def test_a_parent_that_is_a_rank_is_unverified(spawn):
    start = "mp.Process(target=work, args=[1, 2]).start()\nwork(0, 2)"
    assert spawn(start, ["replicas"]).unverified("replicas") == "own_processes"


def test_several_nodes_are_unverified(spawn):
    assert spawn(checks=["replicas"], scenario={"nodes": 2}).unverified("replicas") == "own_processes"


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_helper_of_an_ordinary_script_is_no_rank(train, nodes):
    init = """
        import multiprocessing
        (helper := multiprocessing.Process(target=lambda: None)).start()
        helper.join()
        dist.init_process_group("gloo")
    """
    train(["replicas", "parity"], {"nodes": nodes}, init=init).passed("parity")
