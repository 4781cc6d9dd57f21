# Accepts a new machine, image, driver or torch version: every check that applies to the built-in workloads.
# On GPUs, add --set backend=nccl. Keep the results, and pass them as --baseline after the next upgrade.

# The backend and the library, with no model.
name: acceptance-backend
world_size: 3  # an odd number of ranks shares few sizes evenly
seed: 42
checks:
  - all_reduce
  - collectives
  - metric_sync
  - seeding
  - bandwidth: {iterations: 10}
  - python: ../examples/own_check.py:gradients_are_averaged
---
# Data-parallel training of each model.
name: acceptance-ddp
world_size: 2
seed: 42
workload: [mlp, convnet, transformer]
checks: [replicas, repeatable, parity, data, finite, throughput]
---
# The other precisions.
name: acceptance-precision
world_size: 2
seed: 42
workload: {name: mlp, steps: 8}
precision: [64-true, bf16-mixed, 16-mixed]
checks: [replicas, parity, finite]
---
# Each way to split a model, on a 2 x 2 data x model mesh.
name: acceptance-split
world_size: 4
model_parallel_size: 2
seed: 42
strategy: [fsdp, tensor, spatial]
workload: {steps: 5}
checks: [replicas, parity]
---
# Two ways to exchange a halo give the same weights.
name: acceptance-compare
world_size: 2
seed: 42
strategy: spatial
workload: {name: convnet, steps: 5, halo: send_recv}
checks:
  - compare: {against: {name: convnet, halo: all_gather}, aspects: weights}
  - seeding: {workers: 0}  # here both ranks hold one model, and must draw alike
