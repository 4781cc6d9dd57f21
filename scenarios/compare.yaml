# Does Lightning Fabric train exactly as plain DDP does, and at what price? Needs `pip install lightning`.
name: compare
world_size: 2
workload: ../examples/compare/with_fabric.py
checks:
  - compare:
      against: ../examples/compare/plain_ddp.py  # the same weights and buffers, bit for bit, at every step
      rtol: 0.1         # Fabric's median step may be 10% slower,
      atol: 0.005       # and 5 ms besides
      memory_rtol: 0.5  # on the CPU, resident memory includes Lightning's own modules
