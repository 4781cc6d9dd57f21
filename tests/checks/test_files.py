import pytest
from training_script import line_of

SAVE = "if rank == 0: torch.save(net.state_dict(), 'last.pt')"
LOAD = "if rank == 1: time.sleep(0.3); torch.load('last.pt')"


@pytest.mark.parametrize(
    "write", ["torch.save(net.state_dict(), 'out')", "open('out', 'w').close()", "np.save('out', 1)"]
)
def test_every_rank_overwrites_one_file(train, write):
    ran = train(["files"], after=f"time.sleep(0.01 * rank); {write}")
    finding, line = ran.finding("files"), line_of(ran.source, "'out'")
    assert (finding.code, finding.step) == ("overwritten", 1)
    assert f"rank 0 at {line} and rank 1 at {line} both overwrite out" in finding.message


@pytest.mark.parametrize("place", ["init", "end"])
def test_a_read_that_came_late_only_by_luck(train, place):
    before = "rank = int(os.environ['RANK']); net = nn.Linear(1, 1)\n" * (place == "init")
    after = "\ndist.init_process_group('gloo')" * (place == "init")
    ran = train(["files"], **{place: f"{before}{SAVE}\n{LOAD}{after}"})
    reader, writer = (line_of(ran.source, call) for call in ("torch.load", "torch.save"))
    assert f"rank 1 at {reader} reads last.pt, which rank 0 at {writer} writes" in ran.finding("files").message


def test_a_race_that_strikes_is_named_beside_the_crash(train):
    ran = train(["files"], end=f"{SAVE}\nif rank == 1: time.sleep(0.3); open('last.pt', 'rb').close(); 1 / 0")
    assert (ran.finding("liveness").rank, ran.finding("files").code) == (1, "read_while_written")


NO_FAULTS = {
    "a barrier": f"{SAVE}\ndist.barrier()\n{LOAD}",
    "a message": f"{SAVE}\n(dist.recv if rank else dist.send)(torch.zeros(1), 1 - rank)\n{LOAD}",
    "a marker": f"{SAVE}; open('done', 'w').close()\nwhile not os.path.exists('done'): time.sleep(0.01)\n{LOAD}",
    "turns": "for turn in range(world):\n    if rank == turn: open('out', 'w').close()\n    dist.barrier()",
    "own files and a log": "torch.save(1, f'{rank}.pt'); print(rank, file=open('log', 'a'))",
    "a lock": (
        "import filelock\nwith filelock.FileLock('cache.lock'):\n    torch.load('cache') if os.path.exists('cache')"
        " else torch.save(1, 'cache')"
    ),
    "a rename": "torch.save(1, f'{rank}.tmp'); os.replace(f'{rank}.tmp', 'cache'); torch.load('cache')",
    "a distributed checkpoint": (
        "import torch.distributed.checkpoint as dcp\ndcp.save(net.state_dict(),"
        " checkpoint_id='c')\ndcp.load(net.state_dict(), checkpoint_id='c')"
    ),
}


@pytest.mark.parametrize("end", NO_FAULTS.values(), ids=NO_FAULTS)
def test_no_fault(train, end):
    train(["files"], end=end).passed("files")


def test_a_save_that_is_never_reached_counts_only_if_the_check_is_named(train):
    keys = {"workload": {"script": "train.py", "steps": 3}}
    late = {"setup": "range = lambda count: iter([*__builtins__.range(count)])", "epochs": 9, "end": SAVE}
    assert train(["files"], keys, **late).unverified("files") == "no_files"
    ran = train(None, keys, **late)
    assert (ran.job.check("files").status, ran.summary.exit_code) == ("skip", 0)


def test_a_background_save_that_begins_just_after_an_update(train):
    setup = """
        import threading
        def save_in_background(*_):
            if step == 2 and rank == 0:
                threading.Thread(target=torch.save, args=(net.state_dict(), "last.pt")).start()
                time.sleep(0.3)
        optimizer.register_step_post_hook(save_in_background)
    """
    ran = train(["files"], setup=setup, before="time.sleep(0.05)")
    assert ran.finding("files").code == "saved_while_training"
