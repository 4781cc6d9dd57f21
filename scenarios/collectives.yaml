# Every collective, op and dtype that the backend supports: each root, async calls, subgroups and empty tensors.
name: collectives
world_size: 3
checks:
  - collectives  # to narrow it: {calls: [reduce_scatter], ops: [avg], dtypes: [bf16], sizes: [1MiB]}
---
# gloo takes a strided view for a contiguous tensor, and returns wrong values with no error.
name: collectives-trap
checks:
  - collectives: {calls: [all_reduce, broadcast], ops: sum, dtypes: float32, sizes: 8, traps: non_contiguous}
expect: {fail: collectives}  # so this job passes for as long as the trap is there
