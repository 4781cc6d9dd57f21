# For a machine with GPUs, one for each rank. With too few, a job is unverified (exit 3); it never falls back.
#
# docker compose run --rm harness-cuda scenarios/nccl.yaml
name: nccl
world_size: auto  # a rank on each GPU
backend: nccl
seed: 42
determinism: strict  # deterministic kernels, no TF32, and a fixed cuBLAS workspace
precision: [32-true, bf16-mixed]
workload: transformer
env: {NCCL_DEBUG: WARN}  # NCCL's complaints go to the ranks' logs
checks:
  - all_reduce: {ops: [sum, avg]}
  - replicas
  - repeatable
  - parity
  - throughput  # with MFU, if the GPU's peak is known
