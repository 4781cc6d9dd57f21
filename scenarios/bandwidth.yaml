# Latency and bandwidth against size, by the definitions of nccl-tests. report.html draws the curves.
name: bandwidth
world_size: 2
checks:
  - bandwidth:
      calls: [all_reduce, all_gather, reduce_scatter]
      sizes: [1KiB, 64KiB, 1MiB, 16MiB]
      iterations: 20
      min_bus_gb_per_sec: {all_reduce: 0.01}  # a floor at the largest size; set it from a healthy run of your own
