import os
import shlex
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import pytest

from harness.cli import main

PLANTS = Path(__file__).parents[1] / "plants"

# Trains correctly, unless it is given --drift.
TRAIN = """\
import argparse
import torch
import torch.distributed as dist

parser = argparse.ArgumentParser(add_help=False)
parser.add_argument("--batch-size", type=int, default=4)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--drift", action="store_true")
args, rest = parser.parse_known_args()
print("given", args.batch_size, args.seed, rest)
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(args.seed)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1 + 0.1 * rank * args.drift)
data = torch.utils.data.TensorDataset(torch.randn(256, 4), torch.randn(256, 1))
sampler = torch.utils.data.DistributedSampler(data)
for x, y in torch.utils.data.DataLoader(data, args.batch_size, sampler=sampler):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()
"""


@dataclass
class CommandResult:
    code: int
    out: str
    err: str


@pytest.fixture
def harness(tmp_path, monkeypatch, capsys, launcher):
    """harness("a command line") runs it in this process, on the warm launcher, in a folder that holds train.py."""
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(TRAIN)
    monkeypatch.setattr("harness.launch.open_launcher", lambda name, early_servers=0: nullcontext(launcher))
    # A fork server that starts here goes on to serve the tests that plant faults.
    monkeypatch.setenv("HARNESS_PRELOAD", "planting")
    monkeypatch.setenv("PYTHONPATH", str(PLANTS))
    for name in [name for name in os.environ if name.startswith("GITHUB_")]:
        monkeypatch.delenv(name)

    def command(line):
        code = main(shlex.split(line))
        return CommandResult(code, *capsys.readouterr())

    return command
