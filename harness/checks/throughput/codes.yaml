straggler:
  kind: failure
  cause: >-
    One rank computes for much longer than the others, and holds them up.
  remedy: >-
    Look for work that only this rank does, and then at its disk and device. If it is meant to be slower, raise
    `straggler_ratio`.
below_floor:
  kind: failure
  cause: >-
    Training is slower than `min_samples_per_sec` or `min_mfu` requires.
  remedy: >-
    Compare each rank's computing and waiting time in the report. Long waits point to the network.
not_measured:
  kind: unverified
  cause: >-
    You set a minimum for a rate that could not be measured.
  remedy: >-
    Pass the batch to the model as a tensor, whose rows count as samples. For `min_mfu`, set `peak_flops` if the
    device is unknown, and make the script run as one process.
not_timed:
  kind: skipped
  cause: >-
    The script took only one step, which could not be timed. If you set a minimum, the check is unverified.
  remedy: >-
    Let it take at least 2 steps.
slowed_down:
  kind: warning
  cause: >-
    Under `harness monitor`, a step has taken a quarter longer than it once did for a minute, and no single rank is to
    blame.
  remedy: >-
    Compare the whole step with the ranks' own work in the report. Longer waits point to the network, and longer work
    to the data, the storage or the GPUs' clocks.
memory_grows:
  kind: warning
  cause: >-
    Under `harness monitor`, the least memory that a rank holds has kept rising for minutes.
  remedy: >-
    Look for a list or a sum that keeps each step's tensors. A cache that is still filling looks the same.
