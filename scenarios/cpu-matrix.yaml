# Every built-in model in every precision, on the CPU. `harness list` shows the jobs, and --job runs one.
name: cpu
workload: [mlp, convnet, transformer]
world_size: [2, 3]  # with three ranks the order of a sum matters, and an odd rank out can be named
precision: [32-true, 64-true, bf16-mixed, 16-mixed]
backend: gloo
seed: 42
exclude:
  - {world_size: 3, precision: 64-true}  # leaves out each job that has all these values
  - {world_size: 3, precision: 16-mixed}
checks: [replicas, repeatable, parity, throughput]
