"""Forks real gloo ranks that train built-in workloads, and records what hooks see from outside.

Run as a program in a fresh interpreter, which imports torch once and runs no op, so that forking is safe.
Usage: workload_ranks.py FOLDER. FOLDER/plan.json maps a run's label to its world size and arguments.
"""

import gc
import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from pytest import MonkeyPatch
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from harness.workloads import train
from harness.workloads.models import Model


class Recorder:
    """Keeps each step's inputs and loss, what its layers gave, and which parameters were sharded."""

    def __init__(self, patch):
        self.steps = []
        self.hooks = [
            register_module_forward_pre_hook(self.before_forward),
            register_module_forward_hook(self.after_forward),
            register_optimizer_step_pre_hook(self.before_step),
        ]
        backward = torch.Tensor.backward

        def recording_backward(loss):
            self.steps[-1]["loss"] = loss.item()
            backward(loss)

        patch.setattr(torch.Tensor, "backward", recording_backward)

    def before_forward(self, module, inputs):
        if isinstance(module, Model):
            self.model = module
            self.steps.append({"inputs": inputs[0].clone(), "generator": torch.get_rng_state(), "layers": set()})

    def after_forward(self, module, inputs, output):
        if isinstance(module, torch.nn.Linear | torch.nn.Conv2d):
            channels_last = output.dim() == 4 and output.stride(1) == 1
            self.steps[-1]["layers"].add((type(module).__name__, str(output.dtype), channels_last))
        if isinstance(module, torch.nn.Conv2d):
            self.steps[-1]["rows"] = output.shape[2]

    def before_step(self, *_):
        self.steps[-1]["sharded"] = {name: isinstance(p, DTensor) for name, p in self.model.named_parameters()}


def rank_main(rank, world_size, runs, folder):
    os.environ["WORLD_SIZE"] = str(world_size)
    torch.use_deterministic_algorithms(True)
    dist.init_process_group("gloo", f"file://{folder}/store-{world_size}", rank=rank, world_size=world_size)
    for label, arguments in runs.items():
        with MonkeyPatch.context() as patch:
            recorder = Recorder(patch)
            train.train(train.parse(arguments.split()), torch.device("cpu"))
        for hook in recorder.hooks:
            hook.remove()
        torch.save(recorder.steps, folder / f"{label}.{rank}.pt")
    dist.barrier()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    plan = json.loads((folder / "plan.json").read_text())
    gc.freeze()
    for world_size in sorted({size for size, _ in plan.values()}):
        runs = {label: arguments for label, (size, arguments) in plan.items() if size == world_size}
        mp.start_processes(rank_main, (world_size, runs, folder), nprocs=world_size, start_method="fork")
