"""The hooks of `harness monitor` never wait for a GPU."""

import os
import subprocess
import sys

import pytest
import torch
from live_jobs import harness

from harness.live.in_rank.device import Device
from harness.results.folder import ResultsFolder


class LateEvent:
    """Stands in for a CUDA event, which is reached only when the test says so."""

    made = []

    def __init__(self, enable_timing):
        self.is_reached, self.milliseconds = False, 250 * len(self.made)
        self.made.append(self)

    def record(self, stream):
        pass

    def query(self):
        return self.is_reached

    def elapsed_time(self, end):
        assert self.is_reached and end.is_reached
        return end.milliseconds - self.milliseconds


def test_a_step_is_timed_by_the_gpu_s_clock_and_only_once_the_gpu_has_got_there(monkeypatch):
    monkeypatch.setattr(torch.cuda, "Event", LateEvent)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    device, answers = Device(torch.device("cuda:0")), []
    start, end = device.now(), device.now()
    device.when_reached([start, end], lambda: answers.append(device.between(start, end)))
    device.fetch([loss := torch.tensor(2.0)], answers.append)
    loss += 1
    for moment, expected in ((start, []), (end, [0.25, [2.0]])):
        moment.event.is_reached = True
        device.poll()
        assert answers == expected


# torch raises at any wait for the GPU, which would switch the hooks off and leave the checks unverified.
NO_WAITS = """
import torch, torch.distributed as dist
torch.cuda.set_device(0)
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(512, 512).cuda())
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
for step in range(100):
    torch.cuda.set_sync_debug_mode("error" if step > 2 else "default")
    model(torch.randn(64, 512, device="cuda")).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
torch.cuda.set_sync_debug_mode("default")
torch.cuda.synchronize()
dist.destroy_process_group()
"""


@pytest.mark.skipif(os.environ.get("HARNESS_TEST_GPUS") != "real", reason="needs a real GPU")
def test_a_job_on_a_gpu_is_watched_without_a_wait(tmp_path):
    subprocess.run(harness("monitor", "--out", tmp_path, "--", sys.executable, "-c", NO_WAITS), check=True)
    (job,) = ResultsFolder(tmp_path).read_summary().jobs
    assert [check.status for check in job.checks] == ["pass", "pass", "skip", "pass", "pass"], job
