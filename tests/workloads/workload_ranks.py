"""Forks real gloo ranks that train built-in workloads, and records what hooks see from outside.

Run as a program in a fresh interpreter, which imports torch once and runs no op, so that forking is safe.
Usage: workload_ranks.py FOLDER. FOLDER/plan.json maps a run's label to its world size, arguments and planted fault.
"""

import gc
import json
import os
import sys
from pathlib import Path

import torch
import torch._dynamo
import torch.distributed as dist
import torch.multiprocessing as mp
from pytest import MonkeyPatch
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from harness.workloads import exports, halo, strategies, train
from harness.workloads.models import Model


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def set_to(tensor, value):
    if isinstance(tensor, DTensor):
        value = distribute_tensor(value, tensor.device_mesh, tensor.placements, src_data_rank=None)
    tensor.copy_(value)


class Recorder:
    """Keeps each step's inputs, loss, gradients and weights. With a reference, anchors the gradients to it."""

    def __init__(self, patch, reference):
        self.steps, self.reference = [], reference
        self.hooks = [
            register_module_forward_pre_hook(self.before_forward),
            register_module_forward_hook(self.after_forward),
            register_optimizer_step_pre_hook(self.before_step),
            register_optimizer_step_post_hook(self.after_step),
        ]
        backward = torch.Tensor.backward

        def recording_backward(loss):
            self.steps[-1]["loss"] = loss.item()
            backward(loss)

        patch.setattr(torch.Tensor, "backward", recording_backward)

    def before_forward(self, module, inputs):
        if isinstance(module, Model):
            self.model = module
            self.steps.append({"inputs": whole(inputs[0]), "generator": torch.get_rng_state(), "layers": set()})

    def after_forward(self, module, inputs, output):
        if isinstance(module, torch.nn.Linear | torch.nn.Conv2d):
            channels_last = output.dim() == 4 and output.stride(1) == 1
            self.steps[-1]["layers"].add((type(module).__name__, str(output.dtype), channels_last))

    @torch.no_grad()
    def before_step(self, *_):
        step, parameters = self.steps[-1], dict(self.model.named_parameters())
        step["gradients"] = {name: whole(parameter.grad) for name, parameter in parameters.items()}
        step["sharded"] = [name for name, parameter in parameters.items() if isinstance(parameter, DTensor)]
        step["exports"] = {export.name: (export.local, export.offsets) for export in exports.pending}
        exports.pending.clear()
        if self.reference:
            for name, gradient in self.reference[len(self.steps) - 1]["gradients"].items():
                set_to(parameters[name].grad, gradient)

    def after_step(self, *_):
        self.steps[-1]["weights"] = {name: whole(parameter) for name, parameter in self.model.named_parameters()}


def plant(fault, patch):
    if fault == "halo_gradient_dropped":
        patch.setattr(halo._Exchange, "backward", lambda ctx, gradient: (torch.zeros_like(gradient), None, None))
    elif fault == "gradients_not_averaged":
        patch.setattr(strategies, "_average", lambda tensors, group: None)


def rank_main(rank, world_size, runs, folder):
    os.environ["WORLD_SIZE"] = str(world_size)
    torch.use_deterministic_algorithms(True)
    dist.init_process_group("gloo", f"file://{folder}/store-{world_size}", rank=rank, world_size=world_size)
    for label, run in runs.items():
        reference = torch.load(folder / f"{run['reference']}.0.pt") if "reference" in run else None
        with MonkeyPatch.context() as patch:
            plant(run.get("fault"), patch)
            recorder = Recorder(patch, reference)
            train.train(train.parse(run["arguments"]), torch.device("cpu"))
        for hook in recorder.hooks:
            hook.remove()
        torch.save(recorder.steps, folder / f"{label}.{rank}.pt")
    dist.barrier()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    plan = json.loads((folder / "plan.json").read_text())
    gc.freeze()
    for world_size in sorted({run["world_size"] for run in plan.values()}):
        runs = {label: run for label, run in plan.items() if run["world_size"] == world_size}
        mp.start_processes(rank_main, (world_size, runs, folder), nprocs=world_size, start_method="fork")
