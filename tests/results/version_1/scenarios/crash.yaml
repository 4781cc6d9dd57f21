workload:
  script: train.py
  args: [--batch-size, "{per_rank_batch}", --seed, "{seed}"]
  global_batch: 8
  steps: 4
checks: [replicas]
