# A first look at a machine or an image: a few seconds on any CPU.
name: smoke
world_size: [2, 3]   # a list makes a matrix: this file has two jobs
backend: gloo        # gloo runs on the CPU; nccl needs a GPU for each rank
seed: 42
determinism: strict  # deterministic algorithms, and no TF32
workload: mlp        # a small built-in model that learns seeded synthetic data
checks:
  - all_reduce: {ops: [sum, avg]}  # each rank gets the value that arithmetic gives
  - replicas                       # the ranks hold the same weights after every step
  - repeatable                     # a second run gives the same weights
  - parity                         # the ranks compute what one process computes
