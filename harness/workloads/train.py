"""Train a built-in workload. An ordinary script: `torchrun --nproc-per-node 2 -m harness.workloads.train mlp`."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from pydantic import ValidationError
from torch.distributed.tensor import DTensor

from harness.seeding import seed_everything
from harness.workloads import data, shapes
from harness.workloads.models import MODELS, cross_entropy
from harness.workloads.strategies import spread

_AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
# Low and never raised: an overflow would skip a step, and not the same one at every world size.
_LOSS_SCALE = 1024.0


@dataclass(frozen=True)
class Settings:
    name: str
    strategy: str
    precision: str
    size: shapes.Sizes
    steps: int
    global_batch: int
    seed: int
    model_parallel_size: int
    backend: str
    device: str


def main(argv: Sequence[str] | None = None) -> None:
    settings = parse(argv)
    device = torch.device("cpu")
    if settings.device == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())  # gloo ranks may share
        torch.cuda.set_device(device)
    dist.init_process_group(settings.backend, device_id=device if settings.backend == "nccl" else None)
    train(settings, device)
    dist.destroy_process_group()


def train(settings: Settings, device: torch.device) -> None:
    """Run the steps, in a process group that already exists."""
    seed_everything(settings.seed)
    dtype = torch.float64 if settings.precision == "64-true" else torch.float32
    model = MODELS[settings.name](settings.size).to(device, dtype)
    parallel = spread(model, settings.strategy, settings.model_parallel_size, settings.size.halo, device)
    # GradScaler takes the mesh for its overflow vote from the first gradient, so DTensors go first.
    parameters = sorted(model.parameters(), key=lambda parameter: not isinstance(parameter, DTensor))
    optimizer = torch.optim.AdamW(parameters, lr=_learning_rate(settings))
    scaler = torch.amp.GradScaler(
        device.type, _LOSS_SCALE, growth_interval=2**31 - 1, enabled=settings.precision == "16-mixed"
    )

    rank, world_size = dist.get_rank(), dist.get_world_size()
    shares = shapes.data_parallel_size(settings.strategy, world_size, settings.model_parallel_size)
    dataset = data.synthetic_dataset(settings.name, settings.size, settings.global_batch, settings.seed)
    batches = data.batches(dataset, shares, rank // (world_size // shares), settings.seed)
    low_precision = _AUTOCAST.get(settings.precision)

    for step in range(1, settings.steps + 1):
        inputs, labels = next(batches)
        inputs = inputs.to(device, dtype if inputs.is_floating_point() else None)
        optimizer.zero_grad()
        with torch.autocast(device.type, low_precision, enabled=low_precision is not None):
            logits = parallel.module(inputs)
        loss = cross_entropy(logits, labels.to(device))
        scaler.scale(loss).backward()
        parallel.after_backward(scaler.get_scale())
        with parallel.around_step():
            scaler.step(optimizer)
        scaler.update()
        if step in (1, settings.steps):
            print(f"rank {rank}  step {step}  loss {loss.item():.4f}", flush=True)


def _learning_rate(settings: Settings) -> float:
    """Adam moves every weight by about this much, so larger models need less to stay stable."""
    default = shapes.sizes(settings.name, shapes.Shape())
    growth = settings.size.width * settings.size.depth / (default.width * default.depth)
    return 0.01 / max(1.0, growth)


def parse(argv: Sequence[str] | None) -> Settings:
    parser = argparse.ArgumentParser(prog="python -m harness.workloads.train", description=__doc__)
    parser.add_argument("name", choices=shapes.NAMES)
    parser.add_argument("--strategy", choices=shapes.STRATEGIES, default="ddp")
    parser.add_argument("--precision", choices=shapes.PRECISIONS, default="32-true")
    for knob, field in shapes.Shape.model_fields.items():
        parser.add_argument(f"--{knob.replace('_', '-')}", help=field.description)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--global-batch", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model-parallel-size", type=int, default=1)
    parser.add_argument("--backend", choices=("gloo", "nccl"), default="gloo")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    options = vars(parser.parse_args(argv))

    try:
        shape = shapes.Shape(**{knob: options.pop(knob) for knob in shapes.Shape.model_fields})
    except ValidationError as error:
        parser.error("; ".join(f"{item['loc'][0]}: {item['msg']}" for item in error.errors()))
    if "WORLD_SIZE" not in os.environ:
        parser.error("WORLD_SIZE is not set; start this with torchrun, or name the workload in a scenario")
    world_size, parts = int(os.environ["WORLD_SIZE"]), options["model_parallel_size"]
    if options["global_batch"] is None:
        shares = shapes.data_parallel_size(options["strategy"], world_size, max(1, parts))
        options["global_batch"] = shapes.default_global_batch(shares)
    if problem := shapes.problem(
        options["name"], options["strategy"], shape, world_size, parts, options["global_batch"]
    ):
        parser.error(problem)
    return Settings(size=shapes.sizes(options["name"], shape), **options)


if __name__ == "__main__":
    main()
