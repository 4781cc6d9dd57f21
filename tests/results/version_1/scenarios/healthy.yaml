name: healthy
world_size: 2
backend: gloo
seed: 42
determinism: strict
precision: 32-true
strategy: ddp
timeout: 2m
workload: {name: mlp, steps: 8, global_batch: 16}
checks:
  - all_reduce: {ops: [sum, avg]}
  - replicas
  - repeatable
  - parity
  - finite
  - throughput: {min_samples_per_sec: 1}
  - bandwidth: {calls: [all_reduce], sizes: [1KiB, 64KiB]}
