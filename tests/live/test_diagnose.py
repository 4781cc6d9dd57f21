"""`harness diagnose` on real jobs that were started without the harness. It is always given the job's own PID."""

import os
import pickle
import socket
import sys
import threading
import time

import psutil
import pytest
from live_jobs import PYTHON, line_of, torchrun

from harness.live.diagnose import traces
from harness.live.diagnose.judging import judge
from harness.live.diagnose.observing import Sighting
from harness.live.diagnose.processes import RankProcess

STATUS = "Job summary\n===\n\nErrors\n======\n\nWarnings\n========\n\n#0-0 (ab) MISMATCH\n  Rank 2 is one call behind\n"


def stalled(jobs, *arguments, launcher=PYTHON):
    job = jobs.start([*launcher, *arguments]).until_file("stuck")
    ranks = [psutil.Process(int(path.read_text())) for path in jobs.folder.glob("pid-*")]
    job.until(lambda: all(rank.cpu_percent(0.3) == 0 and rank.status() == "sleeping" for rank in ranks))
    return job


def test_the_stuck_rank_is_named_and_left_running(jobs):
    job = stalled(jobs, "--fault", "stuck=5", "--hf-token", "swordfish77")
    diagnosis = jobs.harness("diagnose", "--duration", "1s", job.process.pid)
    finding = diagnosis.findings()["timeout"]
    assert (diagnosis.code, finding.rank, finding.location) == (1, 2, line_of("stuck"))
    assert f"ranks 0 and 1 were in backward at {line_of('backward')}" in finding.message
    assert [one.status() for one in job.family() if "job.py" in one.cmdline()] == ["sleeping"] * 3
    assert not any("swordfish77" in path.read_text() for path in diagnosis.results.rglob("*") if path.is_file())


@pytest.mark.slow
@pytest.mark.nightly
@pytest.mark.parametrize(
    ("arguments", "mark", "codes"),
    [
        ("--until never", "step-0", {0}),
        ("--until never --pause 0.5", "step-0", {0, 3}),  # a look may never catch it outside its pause
        ("--fault spins=5", "stuck", {3}),
        ("--fault spins=5 --ranks 1", "stuck", {3}),
        ("--fault long_save=5", "stuck", {0}),
    ],
)
def test_slow_progress_and_endless_work_are_no_hang(jobs, arguments, mark, codes):
    job = jobs.start([*PYTHON, *arguments.split()]).until_file(mark)
    diagnosis = jobs.harness("diagnose", job.process.pid)
    assert diagnosis.code in codes, diagnosis


@pytest.mark.slow
@pytest.mark.nightly
def test_the_results_of_two_launchers_merge_into_one_verdict(jobs):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    launch += [f"--master-port={port}", "--nproc-per-node=2"]
    first = jobs.start([*launch, "--node-rank=0", "job.py"])
    second = stalled(jobs, "--fault", "stuck=5", launcher=[*launch, "--node-rank=1", "job.py"])
    here, there = (jobs.harness("diagnose", job.process.pid) for job in (first, second))
    assert (here.code, here.check("liveness").reason, there.code) == (3, "undecided", 1)
    merged = jobs.harness("report", here.results, there.results)
    finding = merged.findings()["timeout"]
    assert (merged.code, len(merged.summary.jobs), finding.rank) == (1, 1, 3)
    assert "ranks 0, 1 and 2 were in backward" in finding.message
    assert jobs.harness("report", here.results).code == 4  # a node's results are missing


@pytest.mark.slow
@pytest.mark.nightly
def test_two_jobs_below_one_process_are_not_mixed_up(jobs):
    launch = " ".join([*torchrun(ranks=1), "job.py", "--fault", "stuck=1"])
    job = jobs.start(["sh", "-c", f"{launch} & mkdir b; cp job.py b; cd b; {launch}; wait"])
    job.until_file("stuck").until_file("b/stuck")
    diagnosis = jobs.harness("diagnose", job.process.pid)
    assert (diagnosis.code, "several jobs are running" in diagnosis.err) == (2, True)


def own_process(**variables):
    return RankProcess(os.getpid(), variables, "/", time.time() - 60, set(), rank=1)


@pytest.mark.slow
@pytest.mark.nightly
def test_a_real_flight_recorder_dump_breaks_a_tie(jobs):
    """All three ranks stand on one line, so that only the dumps can tell which has issued another collective."""
    (jobs.folder / "dumps.py").write_text(
        "import pathlib, time, torch, torch.distributed as dist, torch.multiprocessing as mp\n"
        "def run(rank):\n"
        "    dist.init_process_group('gloo', init_method='file://' + str(pathlib.Path('s').absolute()), rank=rank,\n"
        "                            world_size=3)\n"
        "    dist.all_reduce(torch.ones(1))\n"
        "    calls = [dist.all_reduce(torch.ones(1), async_op=True)] if rank != 1 else []\n"
        "    pathlib.Path(f'dump_{rank}').write_bytes(torch._C._distributed_c10d._dump_fr_trace())\n"
        "    pathlib.Path(f'ready-{rank}').touch(); time.sleep(600)\n"
        "mp.start_processes(run, nprocs=3, start_method='fork')\n"
    )
    job = jobs.start([sys.executable, "dumps.py"], TORCH_FR_DUMP_TEMP_FILE="dump_")
    job.until(lambda: len(list(jobs.folder.glob("ready-*"))) == 3)
    finding = jobs.harness("diagnose", "--duration", "1s", job.process.pid).findings()["timeout"]
    assert finding.rank == 1
    assert "is number 1 on rank 1 and 2 on ranks 0 and 2" in finding.hint


def test_a_dump_that_is_old_or_names_code_is_ignored(tmp_path):
    process, dump = own_process(TORCH_FR_DUMP_TEMP_FILE=f"{tmp_path}/dump_"), tmp_path / "dump_1"
    dump.write_bytes(pickle.dumps({"entries": [], "pg_config": {}}))
    assert traces.read_dump(process) == ([], {})
    os.utime(dump, (0, 0))
    assert traces.read_dump(process) is None
    dump.write_bytes(pickle.dumps({"entries": [], "pg_config": {}, "class": range(3)}))
    assert traces.read_dump(process) is None


def test_nccl_s_status_service_is_asked_only_if_a_rank_is_the_one_to_listen(jobs):
    questions = []
    with socket.create_server(("127.0.0.1", 0)) as service:

        def answer():
            with service.accept()[0] as caller:
                questions.append(caller.recv(100))
                caller.sendall(STATUS.encode())

        threading.Thread(target=answer, daemon=True).start()
        process = own_process(NCCL_RAS_ADDR=f"localhost:{service.getsockname()[1]}")
        other = RankProcess(jobs.start(["sleep", "60"]).process.pid, process.variables, "/", 0, set())
        assert (traces.ask_nccl([other], 30), questions) == ("", [])
        assert traces.ask_nccl([other, process], 30) == "#0-0 (ab) MISMATCH\nRank 2 is one call behind"
    assert questions == [b"verbose status\n"]


@pytest.mark.parametrize(
    ("is_busy", "seconds", "status"), [(True, 2, "unverified"), (True, 60, "fail"), (False, 2, "fail")]
)
def test_ranks_that_stand_still_beside_a_busy_gpu_may_be_in_a_long_step(is_busy, seconds, status):
    seen = Sighting(pid=1, seconds=seconds, may_wait=True, may_wait_for_gpu=is_busy)
    assert judge({0: seen, 1: seen}, 2).status == status


# It drops its rights only after its imports, since that user may not be able to read this checkout.
AS_NOBODY = (
    "import os, harness.live.diagnose, harness.cli.app, harness.cli.running, harness.report.text; os.setuid(65534)"
)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a second user")
def test_without_permission_it_says_how_to_get_it(jobs):
    job = jobs.start(["sleep", "300"])
    diagnosis = jobs.harness("diagnose", job.process.pid, first=AS_NOBODY)
    assert (diagnosis.code, "ptrace_scope" in diagnosis.err) == (3, True), diagnosis
