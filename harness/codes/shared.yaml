# Codes that can follow the name of several checks, or of any.
run_incomplete:
  kind: unverified
  cause: >-
    A rank crashed or hung before the check could be decided.
  remedy: >-
    Fix the failure that `liveness` reports.
extra_run_failed:
  kind: unverified
  cause: >-
    An extra run on which the verdict depends crashed, or ended too early. The message says what it was to show.
  remedy: >-
    Read that run's output in the log. Often the script must also run with `WORLD_SIZE=1`.
no_steps:
  kind: unverified
  cause: >-
    A rank took no optimizer step, or GradScaler skipped every step. The harness sees only steps of
    `torch.optim.Optimizer` and its subclasses.
  remedy: >-
    Give the script arguments that make it train. If GradScaler skipped the steps, look for a NaN in the loss, or
    lower `init_scale`.
no_gradients:
  kind: unverified
  cause: >-
    Every gradient was zero or NaN in every step that the check could use.
  remedy: >-
    Give the optimizer the model's parameters. Do not call `zero_grad` between `backward` and the step.
no_communication:
  kind: unverified
  cause: >-
    The ranks joined no process group, or issued no collective while they trained. Each trained a copy of its own.
  remedy: >-
    Call `init_process_group`, and wrap the model in DistributedDataParallel. Give each rank its own data.
model_parallel:
  kind: unverified
  cause: >-
    The ranks seem to hold parts of one model. `replicas`, `parity` and `data` cannot tell which ranks belong
    together.
  remedy: >-
    Set `model_parallel_size` to the number of consecutive ranks that hold one model.
one_rank:
  kind: skipped
  cause: >-
    The job has a single rank, and the check needs several.
  remedy: >-
    Use a world size of 2 or more.
missing_cases:
  kind: unverified
  cause: >-
    A rank or node ended without reporting all the results of a backend or hardware check.
  remedy: >-
    Read its log, and run the check again.
not_recorded:
  kind: unverified
  cause: >-
    The ranks sent no record of a kind that the check needs.
  remedy: >-
    Read the ranks' logs. If you wrote the check, declare its recorder.
interrupted:
  kind: unverified
  cause: >-
    A signal, such as Ctrl-C, stopped the harness before the check was decided.
  remedy: >-
    Run the command again.
other_world_size:
  kind: unverified
  cause: >-
    The script asks `init_process_group` for another world size than the run has.
  remedy: >-
    Let it read `WORLD_SIZE` and `RANK`, or pass `{world_size}` in its arguments.
fixed_world_size:
  kind: unverified
  cause: >-
    The script starts a fixed number of ranks itself, and this run needs another number.
  remedy: >-
    Let it start `torch.cuda.device_count()` ranks, or pass `{world_size}` in its arguments.
own_processes:
  kind: unverified
  cause: >-
    The script starts its own ranks in a way that the harness cannot follow.
  remedy: >-
    Start all ranks in order, on one node, from a parent that is not a rank. Or let the script run as one rank when
    `RANK` is set.
parent_is_rank:
  kind: unverified
  cause: >-
    The script trains in the process that starts its other processes. The harness usually adapts to that without
    reporting it.
  remedy: >-
    Train only in the started processes. Or let the script run as one rank when `RANK` is set.
rank_not_started:
  kind: unverified
  cause: >-
    The script starts its own ranks, and did not start one of them within the timeout.
  remedy: >-
    If it needs that long, raise `timeout`.
needs_cuda:
  kind: unverified
  cause: >-
    The script needs a real GPU, and the job ran on the CPU.
  remedy: >-
    Run it on GPUs, with `--set backend=nccl`.
needs_nccl:
  kind: unverified
  cause: >-
    The workload makes a call that gloo lacks, or cannot run on GPUs that its ranks share.
  remedy: >-
    Give each rank a GPU, and add `--set backend=nccl`. If only the sharing failed, try `--set device=cpu`. For a
    built-in halo exchange, try `--set workload.halo=all_gather`.
cuda_graphs:
  kind: unverified
  cause: >-
    The script captures a CUDA graph, whose replays the harness cannot see.
  remedy: >-
    Switch CUDA graphs off for the check.
unknown_sharding:
  kind: unverified
  cause: >-
    The harness cannot tell where this version of DeepSpeed keeps its shards.
  remedy: >-
    Try ZeRO stage 0, 1 or 2.
write_refused:
  kind: unverified
  cause: >-
    The harness could not redirect one of the script's writes, and refused it. That is no fault of the script.
  remedy: >-
    Give the script a relative path, or a new folder that you name with `--allow-write`. Or allow user namespaces,
    so that an overlay can take such writes.
not_protected:
  kind: unverified
  cause: >-
    The system offers neither an overlay nor Landlock, or a rank could not set them up.
  remedy: >-
    To run with less protection, set `HARNESS_PROTECTION` to `landlock` or `none`.
request_held_back:
  kind: unverified
  cause: >-
    The script failed after the harness had answered a request in place of the service.
  remedy: >-
    If the request is harmless, add `--allow-host HOST`.
connection_refused:
  kind: unverified
  cause: >-
    The script failed after the harness had refused a connection that it cannot examine.
  remedy: >-
    If the connection is harmless, add `--allow-host HOST`.
no_shared_files:
  kind: unverified
  cause: >-
    Each node has its own scratch space, so one could not read another's checkpoint.
  remedy: >-
    Use the local launcher. Or, except for `resume`, allow a new shared folder with `--allow-write PATH`.
unable:
  kind: unverified
  cause: >-
    A rank could not do the harness's part, and gave no more exact reason.
  remedy: >-
    Read the message and the rank's log.
no_torch:
  kind: unverified
  cause: >-
    The process that imports torch did not start.
  remedy: >-
    Run `harness doctor`, and look at the scenario's `env`.
no_gpu:
  kind: unverified
  cause: >-
    The job needs a GPU and torch sees none, or asking torch for the GPUs crashed or hung.
  remedy: >-
    Run `harness doctor`. To run on the CPU, add `--set backend=gloo --set device=cpu`.
shared_gpus:
  kind: skipped
  cause: >-
    The ranks shared a GPU and talked over sockets, so their speed says nothing of a real job.
  remedy: >-
    Run it with a GPU for each rank.
too_few_gpus:
  kind: unverified
  cause: >-
    A node has fewer GPUs than ranks, and NCCL could not share them. It shares them only on one node, if no check
    judges speed or hardware, and if a trial works.
  remedy: >-
    Run fewer ranks, or use a machine with more GPUs. With `--set backend=gloo --set device=cuda`, the ranks share
    the GPUs.
no_nccl:
  kind: unverified
  cause: >-
    The job asks for NCCL, and this build of torch has none.
  remedy: >-
    Install a CUDA build of torch.
unfit_world_size:
  kind: unverified
  cause: >-
    `world_size: auto` gave a size that another key of the scenario does not suit.
  remedy: >-
    Change the key that the message names, or set `ranks_per_node`.
not_enough_memory:
  kind: unverified
  cause: >-
    The tensors of a backend or hardware check would not fit in the free memory.
  remedy: >-
    Lower the check's `sizes`, `size` or `memory`, or run fewer ranks on a node.
no_scratch_space:
  kind: unverified
  cause: >-
    The scratch disk is full or does not suit the script's writes, or not all steps fit in the recording of
    `parity`.
  remedy: >-
    Point `TMPDIR` at a local disk with more room. For `parity`, you can also raise `max_scratch`, or ask for fewer
    steps.
too_few_descriptors:
  kind: unverified
  cause: >-
    The limit on open files is too low for this many ranks.
  remedy: >-
    Raise it with the `ulimit -n` command that the message gives.
needs_docker:
  kind: unverified
  cause: >-
    The job names an image or injects a node fault, and both need containers.
  remedy: >-
    Add `--launcher docker`.
no_engine:
  kind: unverified
  cause: >-
    No Docker engine answers, or you may not use its socket.
  remedy: >-
    Start an engine, or point `DOCKER_HOST` at one. For permission, join the group `docker` and log in again, or use
    a rootless engine.
no_image:
  kind: unverified
  cause: >-
    The Docker engine does not have the job's image.
  remedy: >-
    Build or pull it with the command that the message gives.
unfit_image:
  kind: unverified
  cause: >-
    The image cannot be a node, for example because it lacks `python3` or the harness's dependencies.
  remedy: >-
    In the harness's repository, run `docker build --build-arg BASE_IMAGE=IMAGE --tag NAME .`, and use the new
    image.
no_gpu_runtime:
  kind: unverified
  cause: >-
    The Docker engine cannot give the containers their GPUs.
  remedy: >-
    Install the NVIDIA Container Toolkit on a machine with enough GPUs. Or add `--set backend=gloo --set
    device=cpu`.
engine_refused:
  kind: unverified
  cause: >-
    The Docker engine did not start a container, for the reason that the message quotes.
  remedy: >-
    Use an engine on this machine, since it mounts your files. Run `harness doctor`.
no_port:
  kind: unverified
  cause: >-
    Node 0 cannot listen on its port.
  remedy: >-
    Set `MASTER_PORT` to a free port, on every node.
no_store:
  kind: unverified
  cause: >-
    Node 0 cannot use torchrun's store, through which the nodes find each other.
  remedy: >-
    Run `harness doctor`.
node_missing:
  kind: unverified
  cause: >-
    A node did not join in time, or node 0 hung up before anything ran.
  remedy: >-
    Read that node's output, and check that the nodes can connect to node 0. Give each launch its own `MASTER_PORT`,
    and each node its own rank. For a slow start, raise `HARNESS_JOIN_SECONDS`.
nodes_differ:
  kind: unverified
  cause: >-
    The nodes were started with different files, packages or commands.
  remedy: >-
    Make them the same on every node.
too_few_nodes:
  kind: unverified
  cause: >-
    The job needs more nodes than were started.
  remedy: >-
    Start more nodes, or lower `nodes`.
node_lost:
  kind: unverified
  cause: >-
    A node was lost before the job's ranks started, or this node lost node 0, which judges. A loss during a run
    fails `liveness`.
  remedy: >-
    Read the lost node's own output.
missing_torch_name:
  kind: error
  cause: >-
    This version of torch lacks a private name that the check relies on.
  remedy: >-
    Use a version of torch that the harness is tested with, or upgrade the harness.
harness_error:
  kind: error
  cause: >-
    The harness could not go on, as on a full disk, or it has a bug.
  remedy: >-
    Fix what the message names. If it is a bug, report it with the traceback from the finding or the rank's log.
wrong_value:
  kind: failure
  cause: >-
    A collective gave a rank a wrong value.
  remedy: >-
    The hint says what the failing cases share, such as a dtype or a size. Avoid those cases, or try another version
    of torch. Run `compute` and `links` to test the hardware. For a trap, change the call as the hint says.
refused:
  kind: failure
  cause: >-
    The backend raised an error for a call that it should support.
  remedy: >-
    Read the error in the message. Avoid that call, or try another version of torch.
still_running:
  kind: unverified
  cause: >-
    `harness monitor` wrote these results while the job was running, and had found nothing so far.
  remedy: >-
    Wait for the job's end.
not_watched:
  kind: unverified
  cause: >-
    `harness monitor` could not see all that the check needs. The message says what was missing.
  remedy: >-
    Start the monitor on every node, and keep `PYTHONPATH` in the ranks. `harness check` examines a script in more
    depth.
