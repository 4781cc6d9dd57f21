rank_raised:
  kind: failure
  cause: >-
    A rank raised an exception.
  remedy: >-
    Fix the line that the finding names. The rank's log has the traceback.
rank_exited:
  kind: failure
  cause: >-
    A rank exited with an error, as through `sys.exit(1)`.
  remedy: >-
    Read its last output, in the finding or in its log.
rank_killed:
  kind: failure
  cause: >-
    A signal killed a rank. SIGKILL most often means that memory ran out.
  remedy: >-
    Use less memory. After a bus error, give the container more shared memory, or use fewer loader workers.
early_exit:
  kind: failure
  cause: >-
    Some ranks ended while the others still needed them.
  remedy: >-
    Broadcast the decision to stop, so that all ranks stop together. Give every rank equally many batches.
deadlock:
  kind: failure
  cause: >-
    The ranks wait in calls that can never match.
  remedy: >-
    Issue the same collectives in the same order on every rank. Look for one in a branch that depends on the rank,
    and for loaders of different lengths.
collective_mismatch:
  kind: failure
  cause: >-
    The ranks' calls did not match, so the backend aborted a rank or their connection failed.
  remedy: >-
    Make the same calls on every rank, with the same group, shapes and dtypes.
timeout:
  kind: failure
  cause: >-
    No rank made progress within the timeout, the backend timed out, or a rank finished but did not exit.
  remedy: >-
    Look at where the finding says that each rank was. If the work needs that long, raise `timeout`.
node_lost:
  kind: failure
  cause: >-
    A node was killed, ran out of memory or was cut off during a run.
  remedy: >-
    Read that node's own output, and check its memory and its network.
zero_gradients:
  kind: failure
  look_at: [loss, optimizer]
  cause: >-
    Every gradient was zero or missing in every step, so the model learns nothing.
  remedy: >-
    Make the loss depend on the weights, and give the optimizer the parameters of the model that runs. Call
    `zero_grad` before `backward`, not after it.
no_results:
  kind: failure
  cause: >-
    `harness report --expect` found no results for an expected job.
  remedy: >-
    Read that job's own log. It may have been cancelled, or have failed before the harness started.
thread_raised:
  kind: warning
  cause: >-
    A thread of the script, other than the one that trains, died of an exception.
  remedy: >-
    Fix the exception. That thread's work, such as logging or saving, is no longer done.
rank_waits:
  kind: unverified
  cause: >-
    A rank was still waiting when the others reached the step limit. It might have been released later, or never.
  remedy: >-
    If it is meant to wait until the others finish, raise `--steps` so that they do.
short_epochs_failed:
  kind: unverified
  cause: >-
    The script crashed with shortened datasets, and its own epochs are too long to tell whether only the shortening
    causes that.
  remedy: >-
    Fix the crash, or run a whole epoch with `--steps`. If the shortening is the cause, add `--set
    checks.liveness.short_epochs=false`.
failed_in_parallel:
  kind: unverified
  cause: >-
    A run failed beside other runs of the script, but not alone. The script fails at random, or needs a fixed port
    or file to itself.
  remedy: >-
    To make one run at a time, set `HARNESS_PARALLEL_RUNS=1`.
no_runs:
  kind: skipped
  cause: >-
    No other check started a rank.
  remedy: >-
    Add a check that applies to this job.
whole_run_failed:
  kind: unverified
  cause: >-
    The script crashed when the harness skipped ahead to its intervals or its end, and the real steps are too many to
    tell whether only the skipping causes that.
  remedy: >-
    Give the script shorter intervals and fewer steps, so that it gets there by itself. If you know that the skipping is
    the cause, set `checks.liveness.whole_run` to false.
no_progress:
  kind: warning
  cause: >-
    Under `harness monitor`, the job has made no progress for a long time, but a rank is still at work or could not be
    watched.
  remedy: >-
    Look at the line that the finding names, for a loop that never ends. Start the monitor on every node.
undecided:
  kind: unverified
  cause: >-
    `harness diagnose` saw a rank run while others waited, or saw only ranks that wait for another node or a busy
    GPU.
  remedy: >-
    Look again with a longer `--duration`. On several nodes, run it on each and merge the results with `harness
    report`.
no_permission:
  kind: unverified
  cause: >-
    The system does not let `harness diagnose` read the job's processes.
  remedy: >-
    Run it as root, or with the capability SYS_PTRACE in a container. For your own processes,
    `kernel.yama.ptrace_scope=0` is enough.
no_stack:
  kind: unverified
  cause: >-
    py-spy is not installed, or could not read a rank's stack.
  remedy: >-
    Run `pip install --upgrade py-spy`.
judged_elsewhere:
  kind: skipped
  cause: >-
    This node's monitor sent what it saw to the monitor beside rank 0.
  remedy: >-
    Read that node's results.
