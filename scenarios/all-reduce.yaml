# The one collective that data-parallel training depends on, held against arithmetic.
name: all-reduce
world_size: [2, 3]  # 3 shares no size evenly, which is where trailing elements get lost
checks:
  - all_reduce:
      ops: [sum, avg, max]
      dtypes: [float32, bfloat16]
      sizes: [1, 1001, 8MiB]  # elements, or the tensor's size
