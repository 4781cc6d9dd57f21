"""The restarts that `thorough` adds: on fewer ranks, and after a kill during a save."""

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.every_case]

SCRIPT = """
import os
import torch
import torch.distributed as dist
from torch import nn
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
rows = torch.randn(960, 6)
net = {net}
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

def write(state, path):
    torch.save(state, path + ".tmp")
    os.replace(path + ".tmp", path)

step = 0
if os.path.exists({path}):
    state = torch.load({path})
    step = state["step"]
    for name, part in (("net", net), ("optimizer", optimizer), ("scheduler", scheduler)):
        if name in state and (name != {forgets!r} or world == 2):
            part.load_state_dict(state[name])
    {load}
while step < 6:
    start = step * 12
    model(rows[start : start + 12][rank::world]).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    {more}
    step += 1
    if step in {saves}:
        state = dict(step=step, net=net.state_dict(), optimizer=optimizer.state_dict())
        state["scheduler"] = scheduler.state_dict()
        {save}
        dist.barrier()
"""
DEFAULTS = {
    "net": "nn.Sequential(nn.Linear(6, 40), nn.Tanh(), nn.Linear(40, 3))",
    "path": "'last.pt'",
    "forgets": "",
    "load": "",
    "more": "",
    "saves": "[2]",
    "save": "rank or write(state, 'last.pt')",
}
SECOND_MODEL = {
    "net": f"{DEFAULTS['net']}; head = nn.parallel.DistributedDataParallel(nn.Linear(6, 2)); "
    "other = torch.optim.Adam(head.parameters())",
    "more": "other.zero_grad(); head(rows[start : start + 12][rank::world]).square().mean().backward(); other.step()",
    "save": "rank or write(state | {'head': head.state_dict(), 'other': other.state_dict()}, 'last.pt')",
    "load": "head.load_state_dict(state['head']); other.load_state_dict(state['other'])",
}


@pytest.fixture
def restart(run):
    def check(**parts):
        scenario = {"workload": "train.py", "checks": ["resume"], "thorough": True}
        return run(scenario, files={"train.py": SCRIPT.format(**DEFAULTS | parts)})

    return check


@pytest.mark.parametrize("parts", [{}, SECOND_MODEL])
def test_a_correct_script_keeps_everything(restart, parts):
    said = restart(saves="[2, 4]", **parts).passed("resume")
    assert "kept the weights, the optimizer's state, the learning rate and the position in the data" in said
    assert "came up from a whole checkpoint" in said


@pytest.mark.parametrize(
    ("parts", "loss"),
    [
        ({"forgets": "net"}, "loses the weights"),
        ({"forgets": "optimizer"}, "loses the optimizer's state"),
        ({"forgets": "scheduler", "load": "optimizer.param_groups[0]['lr'] = scheduler.get_last_lr()[0]"}, "schedule"),
        ({"load": "rows = rows if world == 2 else rows[240:]"}, "skips the samples"),
        (SECOND_MODEL | {"load": SECOND_MODEL["load"] + "; world == 2 or other.state.clear()"}, "optimizer's state"),
    ],
)
def test_state_that_is_lost_only_on_fewer_ranks(restart, parts, loss):
    finding = restart(**parts).finding("resume")
    assert finding.code == "other_world_size" and loss in finding.message


def test_another_order_of_the_data_is_no_skipping(restart):
    said = restart(net=f"{DEFAULTS['net']}; rows = rows.roll(240 * world, 0)").passed("resume")
    assert "could not be compared in the position in the data" in said


@pytest.mark.parametrize("forgets", ["", "net"])
def test_tensors_of_other_names_are_compared_in_sum(restart, forgets):
    net = "nn.Linear(6, 40); outer = net if world == 2 else nn.Sequential(net); nn.parallel.DistributedDataParallel = "
    ran = restart(net=net + "lambda _, wrap=nn.parallel.DistributedDataParallel: wrap(outer)", forgets=forgets)
    assert ran.unverified("resume") == "not_comparable" if forgets else "kept the weights" in ran.passed("resume")


@pytest.mark.parametrize(
    ("parts", "problem"),
    [
        (
            {"save": "rank or (step > 2 and os.remove('last.pt')) or write(state, 'last.pt')"},
            "no checkpoint is left",
        ),
        (
            {"save": "rank or (step > 2 and os.rename('last.pt', 'old.pt')) or write(state, 'last.pt')"},
            "reads no checkpoint",
        ),
        (
            {
                "save": "rank or write(step, 'step.pt') or write(state, 'last.pt')",
                "load": "step = torch.load('step.pt')",
            },
            "not with the position in the data",
        ),
        (
            {
                "net": f"{DEFAULTS['net']}; average = __import__('copy').deepcopy(net)",
                "more": "[old.data.lerp_(new.data, 0.1) for old, new in zip(average.parameters(), net.parameters())]",
                "save": "rank or write(average.state_dict(), 'average.pt') or write(state, 'last.pt')",
                "load": "average.load_state_dict(torch.load('average.pt'))",
            },
            "not with the averaged weights",
        ),
        (
            SECOND_MODEL
            | {
                "save": "rank or write(other.state_dict(), 'other.pt') "
                "or write(state | {'head': head.state_dict()}, 'last.pt')",
                "load": "head.load_state_dict(state['head']); other.load_state_dict(torch.load('other.pt'))",
            },
            "not with the optimizer's state",
        ),
        (
            {
                "save": "rank or write(state.pop('optimizer'), 'moments.pt') or write(state, 'last.pt')",
                "load": "optimizer.load_state_dict(torch.load('moments.pt'))",
            },
            "not with the optimizer's state",
        ),
        (
            {
                "path": "f'{rank % 2}.pt'",
                "save": "rank and write(state, '1.pt'); dist.barrier(); rank or write(state, '0.pt')",
                "load": "step = 2",
            },
            "weights of different steps",
        ),
        (
            {
                "save": "rank or write(state, 'last.pt') or write(step, 'step.pt')",
                "load": "rank and step == 4 and optimizer.state.clear()",
            },
            "not with the optimizer's state",
        ),
    ],
)
def test_what_a_kill_during_a_save_leaves(restart, parts, problem):
    finding = restart(**parts | {"saves": "[2, 4]"}).finding("resume")
    assert finding.code == "torn_checkpoint" and problem in finding.message


def test_unknown_weights_on_a_rank_that_the_kill_took_with_it_are_no_pass(restart):
    save = "rank or write(state, 'last.pt') or write(step, 'step.pt')"
    ran = restart(saves="[2, 4]", save=save, load="rank and step == 4 and net[0].bias.data.zero_()")
    assert ran.unverified("resume") == "unknown_state"


def test_state_that_is_always_a_step_behind_is_not_torn(restart):
    ran = restart(saves="[2, 3]", load="step -= 1")
    assert "came up from a whole checkpoint" in ran.passed("resume")


def test_says_so_if_no_save_could_be_killed(restart):
    save = "rank or (write(state, 'last.pt') if step == 2 else torch.save(state, __import__('io').BytesIO()))"
    assert "no write to interrupt" in restart(saves="[2, 4]", save=save).passed("resume")
