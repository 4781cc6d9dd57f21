x-short: &short {steps: 2}
name: matrix
world_size: [1, 2]
backend: [gloo, nccl]
exclude:
  - {world_size: 2, backend: gloo}
  - {world_size: 1, backend: nccl}
workload: {<<: *short, name: convnet}
determinism: {mode: strict, cublas_workspace: ":16:8", launch_blocking: true}
env: {NCCL_DEBUG: INFO}
start: auto
allow_unverified: true
checks: [finite, replicas]
