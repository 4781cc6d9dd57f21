# Metrics that ranks reduce and log with harness.metrics equal one process's, though batches are uneven.
name: metric-sync
world_size: [2, 3]
checks: [metric_sync]
